//! Holds a client's tokens before the broker has accepted it, where its packets could not wait.
//!
//! Envoy can send to the broker only once for a TCP client that has hung up, and not at all for a
//! WebSocket's. The tokens are given back unless the broker accepts the client.

use weir_core::{
    SECOND,
    config::{Limit, MqttFact},
    limits::{Charge, Quota, Selection, counter_key},
    mqtt::{Connect, Kind, Packet},
    tags::Tags,
};

use super::{advance::Advance, ending::Ending, packets::Packets};
use crate::{runtime::yield_now, stream::Interruption};

/// How often a minute one address may hold one client's tokens and then fail to be accepted.
const MAX_FAILURES: u32 = 5;
const MAX_PACKETS: u32 = 4096;
/// How many publishes a WebSocket's tokens are held for, and what each is expected to be within.
const MAX_FIRST_PUBLISHES: u64 = 32;
const USUAL_PUBLISH_BYTES: usize = 1024;
/// Of a limit that other clients share, at most this fraction of what is left is held.
const SHARED_FRACTION: u64 = 8;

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

    /// So that a client may publish and close its socket, with no trip in between.
    pub async fn hold_for_first_publishes(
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
        let Ok(rooms) = packets.guards.limiter.look(selection.clone(), &packets.tags).await else {
            return Ok(());
        };
        let share = |(limit, room): (&Limit, &u64)| {
            if config.rests_on_claim(limit) { *room } else { room / SHARED_FRACTION }
        };
        let count = selection.limits().zip(&rooms).map(share).fold(MAX_FIRST_PUBLISHES, u64::min);
        packets.advance = self.hold(packets, selection, count.max(1) as u32).await.map(Box::new);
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
        if selection.is_empty() {
            return packets.admit(packet);
        }
        packets.advance = None;
        if !self.is_refused
            && let Some(advance) = self.hold(packets, selection, 1).await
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
        count: u32,
    ) -> Option<Advance> {
        selection.charges.first()?;
        if self.is_trusted.is_none() {
            let failures = failure_limit(self.connect, packets);
            self.is_trusted =
                Some(packets.guards.limiter.look(failures, &packets.tags).await.is_ok());
        }
        self.is_trusted.filter(|&is_trusted| is_trusted)?;
        Advance::prepare(&mut selection, count);
        packets.charge(selection).await.ok()?.map(Advance::new)
    }

    pub async fn end(self, packets: &mut Packets<'_, '_>, is_accepted: bool) {
        if is_accepted {
            return self.sent.into_iter().for_each(Advance::spend_all);
        }
        drop((self.sent, packets.advance.take()));
        if self.is_trusted == Some(true) {
            packets.charge(failure_limit(self.connect, packets)).await.ok();
        }
    }
}

/// One count for the client id and, if a limit goes by it, one for the username.
fn failure_limit<'c>(connect: &Connect, Packets { guards, tags, .. }: &Packets) -> Selection<'c> {
    let config = &guards.config;
    let mut claims = config.limits.iter().flat_map(|limit| config.claims_of(limit));
    let username =
        claims.any(|it| it == MqttFact::Username).then_some(("username", &connect.username));
    let names = [("client", &connect.client_id)].into_iter().chain(username);
    let charges = names.filter(|(_, name)| !name.is_empty()).filter_map(|(tag, name)| {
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
    let address = tags.get("address").map_or_default(|tag| tag.counted());
    let key = counter_key(limit, [("address", address), (tag, [&[][..], claim])]);
    Some(Charge::plain(limit.parse().ok()?, key.short(), quota, 1))
}
