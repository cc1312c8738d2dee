//! From the CONNECT until the broker has accepted it.
//!
//! Until then a client's id and name are only claims. So nothing is spent under them, and all of
//! its packets wait but those of an AUTH exchange.

use std::pin::pin;

use futures_util::future::{Either, select};
use weir_core::{
    SECOND,
    limits::{Charge, Quota, Selection, counter_key},
    mqtt::{Connect, Handshake, Kind, Malformed, Packet, Session},
    tags::Tags,
};

use super::{ending::Ending, packets::Packets};
use crate::guards::limits::Held;

/// How often a minute one address may hold one client's tokens and then fail to be accepted.
const MAX_FAILED_EARLY_SENDS: u32 = 5;
const EARLY_SENDS: &str = "mqtt-early-sends";

/// Gives the connection's slots.
pub async fn run<'g>(
    packets: &mut Packets<'g, '_>,
    read_tags: impl FnOnce() -> Tags<'g>,
) -> Result<[Option<Held>; 2], Ending> {
    let (config, connection) = (&packets.guards.config, packets.connection);
    let packet = connection.next_packet().await?;
    let Kind::Connect(connect) = &packet.kind else { return Err(Malformed::NotMqtt.into()) };
    packets.tags = read_tags();
    packets.tags.forget_packet();
    packets.tags.add_client(config, connect);
    let connect_limits = async |packets: &mut Packets<'g, '_>, rest_on_claim: bool| {
        let mut selection = packets.select(&packet).await?;
        selection.retain(|limit| config.rests_on_claim(limit) == rest_on_claim);
        Ok::<_, Ending>(selection)
    };

    // A CONNECT that is over its limit must not take over the client's session.
    let claimed = connect_limits(packets, true).await?;
    packets.guards.limiter.look(claimed, &packets.tags).await?;
    let unclaimed = connect_limits(packets, false).await?;
    let unclaimed = packets.charge(unclaimed).await?;
    packets.admit(&packet)?;

    let mut early = EarlySends::default();
    let answered =
        |session: &Session| Some(session.handshake()).filter(|it| *it != Handshake::Pending);
    let handshake = loop {
        let next =
            match select(pin!(connection.until_broker(answered)), pin!(connection.next_packet()))
                .await
            {
                Either::Left((handshake, _)) => break handshake?,
                Either::Right((next, _)) => next?,
            };
        if next.kind != Kind::Auth {
            connection.flush_early().await?;
        }
        match next.kind {
            Kind::Auth => packets.admit(&next)?,
            _ if connection.session().has_output() => early.decide(packets, connect, &next).await?,
            _ => break connection.until_broker(answered).await?,
        }
    };
    if handshake == Handshake::Rejected {
        return Err(Ending::Rejected);
    }
    early.confirm();
    let claimed = connect_limits(packets, true).await?;
    Ok([unclaimed, packets.charge(claimed).await?])
}

/// The packets of a client that has hung up before its CONNECT went on.
///
/// Envoy can then send to the broker only once, so they cannot wait for the CONNACK. Their tokens
/// are held, and are given back unless the broker accepts the client.
#[derive(Default)]
struct EarlySends {
    /// Each with its charges' costs.
    held: Vec<(Held, Vec<u32>)>,
    /// Counts unless the client is accepted, so that a stranger cannot keep its tokens held.
    failure: Option<Held>,
    is_refused: bool,
}

impl EarlySends {
    async fn decide(
        &mut self,
        packets: &mut Packets<'_, '_>,
        connect: &Connect,
        packet: &Packet,
    ) -> Result<(), Ending> {
        let mut selection = packets.select(packet).await?;
        if selection.charges.is_empty() && selection.refusals.is_empty() {
            return packets.admit(packet);
        }
        if self.failure.is_none() && !self.is_refused {
            let failure = packets.charge(failure_limit(connect, &packets.tags)).await;
            (self.is_refused, self.failure) = (failure.is_err(), failure.ok().flatten());
        }
        selection
            .charges
            .iter_mut()
            .for_each(|charge| (charge.settles, charge.delay, charge.ban) = (true, 0, 0));
        if !self.is_refused
            && let Ok(held) = packets.charge(selection).await
        {
            self.held.extend(held.map(|held| {
                let mut costs = Vec::new();
                held.for_each(|charge| costs.push(std::mem::take(&mut charge.cost)));
                (held, costs)
            }));
            return packets.admit(packet);
        }
        self.is_refused = true;
        packets.connection.session().discard(packet);
        Ok(())
    }

    fn confirm(self) {
        self.failure.inspect(|failure| failure.for_each(|charge| charge.cost = 0));
        for (held, costs) in self.held {
            let mut costs = costs.into_iter();
            held.for_each(|charge| charge.cost = costs.next().unwrap_or_default());
        }
    }
}

fn failure_limit<'c>(connect: &Connect, tags: &Tags) -> Selection<'c> {
    let address = tags.get("address").map(|tag| tag.counted()).unwrap_or_default();
    let key = counter_key(
        EARLY_SENDS,
        [("address", address), ("client", [&connect.username[..], &connect.client_id])],
    );
    let limit =
        EARLY_SENDS.parse().ok().zip(Quota::window(MAX_FAILED_EARLY_SENDS, 60 * SECOND).ok());
    let charge = limit.map(|(name, quota)| Charge {
        settles: true,
        ..Charge::plain(name, key.short(), quota, 1)
    });
    Selection::of(charge.into_iter().collect())
}
