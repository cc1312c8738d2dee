//! From the CONNECT until the broker has accepted it.
//!
//! Until then a client's id and name are only claims. So nothing is spent under them, and all of
//! its packets wait but those of an AUTH exchange.

use std::pin::pin;

use futures_util::future::{Either, select};
use weir_core::{
    limits::{Algorithm, Charge, Quota, Selection},
    mqtt::{Handshake, Kind, Malformed, Session},
    refusal::Refusal,
    tags::Tags,
};

use super::{
    early::{EarlySends, charge_by_address},
    ending::Ending,
    packets::Packets,
};
use crate::guards::limits::{Held, Limiter};

/// A connection that the broker has accepted, and that has yet to be charged under its own name.
pub struct Accepted<'g> {
    claimed: Selection<'g>,
    slots: Option<Held>,
    _under_way: Option<Held>,
}

impl Accepted<'_> {
    /// Gives the connection's slots.
    pub async fn charge(self, limiter: &Limiter) -> Result<[Option<Held>; 2], Refusal> {
        let decision = limiter.charge(self.claimed, &Tags::default()).await?;
        decision.refusal.map_or(Ok([self.slots, decision.held]), Err)
    }
}

pub async fn run<'g>(
    packets: &mut Packets<'g, '_>,
    read_tags: impl FnOnce() -> Tags<'g>,
) -> Result<Accepted<'g>, Ending> {
    let (config, timers) = (&packets.guards.config, &packets.guards.runtime.timers);
    let timeout = config.mqtt.connect_timeout.duration();
    let first = timers.timeout(timeout, packets.connection.next_packet()).await;
    let packet = first.map_err(|_| Ending::ConnectTimeout)??;
    let Kind::Connect(connect) = &packet.kind else { return Err(Malformed::NotMqtt.into()) };
    packets.tags = read_tags();
    packets.tags.forget_packet();
    packets.tags.add_client(config, connect);
    let mut unclaimed = packets.select(&packet).await?;
    let mut claimed = unclaimed.clone();
    claimed.retain(|limit| config.rests_on_claim(limit));
    claimed.label(&packets.tags);
    unclaimed.retain(|limit| !config.rests_on_claim(limit));

    let unanswered = unanswered_limits(packets, &claimed);
    packets.guards.limiter.look(unanswered.clone(), &packets.tags).await?;
    let _under_way = take_turn(packets, &claimed).await?;
    let slots = packets.charge(unclaimed).await?;
    let mut early = EarlySends::new(connect);
    if packets.upgrade.is_some() {
        early.hold_for_first_publishes(packets).await?;
    }
    packets.admit(&packet)?;

    // With a time of its own, so that no client can have Weir give up while the broker accepts it.
    let handshake = timers.timeout(timeout, until_answered(packets, &mut early)).await;
    let handshake = handshake.unwrap_or(Err(Ending::ConnectTimeout));
    early.end(packets, matches!(handshake, Ok(Handshake::Accepted))).await;
    if handshake.is_err() {
        packets.charge(unanswered).await.ok();
    }
    if handshake? == Handshake::Rejected {
        return Err(Ending::Rejected);
    }
    Ok(Accepted { claimed, slots, _under_way })
}

/// The broker may have accepted a CONNECT whose answer never came. The client's own limits cannot be
/// charged for that, so each address has a copy of them.
fn unanswered_limits<'c>(packets: &Packets, claimed: &Selection) -> Selection<'c> {
    let is_rate = |it: &&Charge| {
        it.enforced && !it.is_slot() && !matches!(it.quota.algorithm(), Algorithm::Calendar(..))
    };
    let copy = |it: &Charge| {
        charge_by_address("mqtt-unanswered", it.quota, ("key", &it.key), &packets.tags)
    };
    Selection::of(claimed.charges.iter().filter(is_rate).filter_map(copy).collect())
}

/// A CONNECT that is over its limit must not take over the client's session. So one address has no
/// more of them under way than the limit has room for.
async fn take_turn<'g>(
    packets: &Packets<'g, '_>,
    claimed: &Selection<'g>,
) -> Result<Option<Held>, Ending> {
    let look = || packets.guards.limiter.look(claimed.clone(), &packets.tags);
    let tightest = claimed.charges.iter().zip(look().await?).min_by_key(|(_, room)| *room);
    let slot = tightest.filter(|(_, room)| *room < u64::MAX).and_then(|(charge, room)| {
        let quota = Quota::concurrent(room).ok()?;
        charge_by_address("mqtt-connects", quota, ("key", &charge.key), &packets.tags)
    });
    let Some(slot) = slot else { return Ok(None) };
    let turn = packets.charge(Selection::of(vec![slot])).await?;
    look().await?;
    Ok(turn)
}

async fn until_answered(
    packets: &mut Packets<'_, '_>,
    early: &mut EarlySends<'_>,
) -> Result<Handshake, Ending> {
    let connection = packets.connection;
    let answered =
        |session: &Session| Some(session.handshake()).filter(|it| *it != Handshake::Pending);
    loop {
        let (handshake, next) =
            (pin!(connection.until_broker(answered)), pin!(connection.next_packet()));
        let next = match packets.meanwhile(select(handshake, next)).await {
            Either::Left((handshake, _)) => return Ok(handshake?),
            Either::Right((next, _)) => next?,
        };
        if next.kind != Kind::Auth {
            connection.flush_early().await?;
        }
        match next.kind {
            Kind::Auth => packets.admit(&next)?,
            _ if connection.session().has_output() => early.decide(packets, &next).await?,
            _ => return Ok(packets.meanwhile(connection.until_broker(answered)).await?),
        }
    }
}
