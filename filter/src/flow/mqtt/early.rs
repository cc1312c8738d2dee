//! Holds a client's tokens before the broker has accepted it, where its packets could not wait.
//!
//! Envoy can send to the broker only once for a TCP client that has hung up, and not at all for a
//! WebSocket's. The tokens are given back unless the broker accepts the client.

use weir_core::{
    SECOND,
    limits::{Charge, Quota, Selection, counter_key},
    mqtt::{Connect, Kind, Packet},
    tags::Tags,
};

use super::{advance::Advance, ending::Ending, packets::Packets};
use crate::{runtime::yield_now, stream::Interruption};

/// How often a minute one address may hold one client's tokens and then fail to be accepted.
const MAX_FAILURES: u32 = 5;
const MAX_PACKETS: u32 = 4096;
/// What a WebSocket's first publish is expected to be within.
const USUAL_PUBLISH_BYTES: usize = 1024;

pub struct EarlySends<'p> {
    connect: &'p Connect,
    sent: Vec<Advance>,
    /// Whether this address may still hold this client's tokens, once that has been asked.
    is_trusted: Option<bool>,
    is_refused: bool,
    count: u32,
}

impl<'p> EarlySends<'p> {
    pub fn new(connect: &'p Connect) -> Self {
        Self { connect, sent: Vec::new(), is_trusted: None, is_refused: false, count: 0 }
    }

    /// So that a client may publish once and close its socket, with no trip in between.
    pub async fn hold_for_first_publish(
        &mut self,
        packets: &mut Packets<'_, '_>,
    ) -> Result<(), Ending> {
        let to_any_topic =
            Kind::Publish { topic: "#".to_owned(), qos: 0, is_resent: false, id: 0, alias: None };
        let mut selection =
            packets.select(&Packet { length: USUAL_PUBLISH_BYTES, kind: to_any_topic }).await?;
        let config = &packets.guards.config;
        selection.refusals.clear();
        selection.retain(|limit| !config.counts_by_topic(limit));
        packets.advance = self.hold(packets, selection).await.map(Box::new);
        Ok(())
    }

    pub async fn decide(
        &mut self,
        packets: &mut Packets<'_, '_>,
        packet: &Packet,
    ) -> Result<(), Ending> {
        self.count += 1;
        if self.count > MAX_PACKETS {
            return Err(Interruption::Flooding.into());
        }
        yield_now().await;
        let selection = packets.select(packet).await?;
        if selection.charges.is_empty() && selection.refusals.is_empty() {
            return packets.admit(packet);
        }
        packets.advance = None;
        if !self.is_refused
            && let Some(advance) = self.hold(packets, selection).await
        {
            self.sent.push(advance);
            return packets.admit(packet);
        }
        self.is_refused = true;
        packets.connection.session().discard(packet);
        Ok(())
    }

    async fn hold<'g>(
        &mut self,
        packets: &Packets<'g, '_>,
        mut selection: Selection<'g>,
    ) -> Option<Advance> {
        selection.charges.first()?;
        if self.is_trusted.is_none() {
            let failures = failure_limit(self.connect, &packets.tags);
            self.is_trusted =
                Some(packets.guards.limiter.look(failures, &packets.tags).await.is_ok());
        }
        self.is_trusted.filter(|&is_trusted| is_trusted)?;
        Advance::prepare(&mut selection);
        packets.charge(selection).await.ok()?.map(Advance::new)
    }

    pub async fn end(self, packets: &mut Packets<'_, '_>, is_accepted: bool) {
        if is_accepted {
            return self.sent.into_iter().for_each(Advance::spend_all);
        }
        drop((self.sent, packets.advance.take()));
        if self.is_trusted == Some(true) {
            packets.charge(failure_limit(self.connect, &packets.tags)).await.ok();
        }
    }
}

/// One count for the client id and one for the username, since a limit may go by either.
fn failure_limit<'c>(connect: &Connect, tags: &Tags) -> Selection<'c> {
    let names = [("client", &connect.client_id), ("username", &connect.username)];
    let charges =
        names.into_iter().filter(|(_, name)| !name.is_empty()).filter_map(|(tag, name)| {
            let quota = Quota::window(MAX_FAILURES, 60 * SECOND).ok()?;
            charge_by_address("mqtt-early-sends", quota, (tag, name), tags)
        });
    Selection::of(charges.collect())
}

/// For a limit of Weir's own, on what one address does under a name that it claims.
pub fn charge_by_address(
    limit: &str,
    quota: Quota,
    (tag, claim): (&str, &[u8]),
    tags: &Tags,
) -> Option<Charge> {
    let address = tags.get("address").map(|tag| tag.counted()).unwrap_or_default();
    let key = counter_key(limit, [("address", address), (tag, [&[][..], claim])]);
    Some(Charge::plain(limit.parse().ok()?, key.short(), quota, 1))
}
