//! Charges each of a connection's packets, in turn, and admits or refuses it.

use std::{pin::pin, time::Duration};

use futures_util::future::{Either, select};
use weir_core::{
    http::Request,
    limits::{self, Algorithm, Selection, Work},
    mqtt::Packet,
    refusal::{Reason, Refusal},
    tags::Tags,
    time::Instant,
};

use super::{advance::Advance, ending::Ending};
use crate::{
    flow::guards::Guards, guards::limits::Held, host::clock, runtime::yield_now, stream::Connection,
};

/// How long an admitted packet may wait for those behind it, so that they go on together.
const MAX_BUNCHING: Duration = Duration::from_millis(5);

/// One read can bring a hundred thousand packets, and other connections must not wait for them all.
const PACKETS_PER_TURN: u32 = 64;
/// A client that has this many refused between two pauses is held back by the next.
const REFUSALS_PER_PAUSE: u32 = 512;
const PAUSE: Duration = Duration::from_millis(5);
/// Sending on reads what has come meanwhile, so past this a pause would only let more pile up.
const MAX_BACKLOG_TO_PAUSE: usize = 1 << 20;
/// A client that is publishing sends no pings, so the broker would think one that is refused dead.
const KEEP_ALIVE_EVERY: Duration = Duration::from_millis(400);

pub struct Packets<'g, 'c> {
    pub guards: &'g Guards,
    pub connection: &'c Connection,
    pub upgrade: Option<&'c Request>,
    pub tags: Tags<'g>,
    /// For a WebSocket's first publishes.
    pub advance: Option<Box<Advance>>,
    /// When the oldest packet that has not gone on was admitted.
    oldest_admitted: Instant,
    refusals: u32,
    last_prompt: Instant,
}

impl<'g, 'c> Packets<'g, 'c> {
    pub fn new(
        guards: &'g Guards,
        connection: &'c Connection,
        upgrade: Option<&'c Request>,
    ) -> Self {
        Self {
            guards,
            connection,
            upgrade,
            tags: Tags::default(),
            advance: None,
            oldest_admitted: Instant::default(),
            refusals: 0,
            last_prompt: Instant::default(),
        }
    }

    /// For a connection that the broker has accepted.
    pub async fn run(&mut self) -> Ending {
        let (mut turn_began, mut in_turn) = (clock::now(), 0);
        loop {
            let resting = self.guards.runtime.rest();
            let connection = self.connection;
            let packet = match self.meanwhile(connection.next_packet()).await {
                Ok(packet) => packet,
                Err(interruption) => return interruption.into(),
            };
            drop(resting);
            // The clock is read once in each callback.
            in_turn = if turn_began == clock::now() { in_turn + 1 } else { 1 };
            turn_began = clock::now();
            let step = async {
                self.decide(packet).await?;
                if in_turn % PACKETS_PER_TURN == 0 { self.make_way().await } else { Ok(()) }
            };
            if let Err(ending) = Box::pin(step).await {
                return ending;
            }
        }
    }

    /// Waits for something, and gives the advance back when its term ends.
    pub async fn meanwhile<T>(&mut self, awaited: impl Future<Output = T>) -> T {
        let mut awaited = pin!(awaited);
        let left = self.advance.as_ref().map(|advance| advance.ends.since(clock::now()));
        if let Some(left) = left.filter(|left| !left.is_zero())
            && let Ok(output) =
                Box::pin(self.guards.runtime.timers.timeout(left, &mut awaited)).await
        {
            return output;
        }
        self.advance = None;
        awaited.await
    }

    async fn make_way(&mut self) -> Result<(), Ending> {
        let (connection, timers) = (self.connection, &self.guards.runtime.timers);
        if clock::now() >= self.oldest_admitted + MAX_BUNCHING {
            connection.flush_early().await?;
        }
        if self.refusals >= REFUSALS_PER_PAUSE && connection.held_bytes() < MAX_BACKLOG_TO_PAUSE {
            self.refusals = 0;
            timers.sleep(PAUSE).await;
        }
        yield_now().await;
        Ok(())
    }

    async fn decide(&mut self, packet: Packet) -> Result<(), Ending> {
        let (connection, max_wait) = (self.connection, self.guards.config.mqtt.max_wait.micros());
        let (can_refuse, flush_at) =
            (connection.session().can_refuse(&packet), self.oldest_admitted + MAX_BUNCHING);
        let (timers, limits) = (&self.guards.runtime.timers, &self.guards.config.limits);
        let charged = async {
            let mut selection = self.select(&packet).await?;
            let is_paid = |advance: &mut Advance| {
                selection.refusals.is_empty() && advance.spend(&selection.charges)
            };
            if selection.is_empty() || self.advance.as_deref_mut().is_some_and(is_paid) {
                return Ok(None);
            }
            self.advance = None;
            for charge in &mut selection.charges {
                let has_turns = !matches!(charge.quota.algorithm(), Algorithm::Calendar(..));
                charge.delay = match can_refuse {
                    // What was admitted before it could not go on meanwhile.
                    _ if connection.is_ending() => 0,
                    false if has_turns => charge.delay.max(max_wait),
                    _ => charge.delay,
                };
            }
            self.charge(selection).await
        };
        let flushed = async {
            if connection.session().has_output() {
                timers.sleep(flush_at.since(clock::now())).await;
                connection.flush_early().await?;
            }
            // Some clients ping to learn that what they sent has arrived, which a mere trip must not spoil.
            let may_wait_long = !can_refuse || limits.iter().any(|limit| limit.delay > 0);
            connection.pass_replies(may_wait_long).await
        };
        let verdict = match select(pin!(charged), pin!(flushed)).await {
            Either::Left((verdict, _)) => verdict,
            Either::Right((Err(interruption), _)) => return Err(interruption.into()),
        };
        match verdict {
            Ok(_) => self.admit(&packet),
            Err(refusal) if can_refuse => {
                let is_over_limit =
                    matches!(refusal.reason, Reason::LimitExceeded | Reason::CostTooHigh);
                self.refusals = self.refusals.saturating_add(1);
                self.note_output();
                if clock::now() >= self.last_prompt + KEEP_ALIVE_EVERY {
                    self.last_prompt = clock::now();
                    connection.session().prompt_broker();
                }
                Ok(connection.session().refuse(&packet, is_over_limit)?)
            }
            Err(refusal) => Err(refusal.into()),
        }
    }

    pub fn admit(&mut self, packet: &Packet) -> Result<(), Ending> {
        self.note_output();
        Ok(self.connection.session().admit(packet)?)
    }

    fn note_output(&mut self) {
        if !self.connection.session().has_output() {
            self.oldest_admitted = clock::now();
        }
    }

    pub async fn select(&mut self, packet: &Packet) -> Result<Selection<'g>, Refusal> {
        let (Guards { config, tagger, .. }, tags) = (self.guards, &mut self.tags);
        let is_limited = |packet| config.limits.iter().any(|limit| limit.matches.is_about(packet));
        let mut all: Option<Selection> = None;
        for demand in packet.demands().filter(|demand| is_limited(demand.packet)) {
            all.iter_mut().for_each(|all| all.label(tags));
            tags.forget_packet();
            demand.topic.inspect(|topic| tags.add_topic(config, topic));
            tagger.add_device(config, tags).await?;
            let own = limits::select(config, Work::Packet(demand, self.upgrade), tags);
            match &mut all {
                Some(all) => all.merge(own),
                None => all = Some(own),
            }
        }
        Ok(all.unwrap_or_default())
    }

    pub async fn charge(&self, selection: Selection<'g>) -> Result<Option<Held>, Refusal> {
        let decision = self.guards.limiter.charge(selection, &self.tags).await?;
        decision.refusal.map_or(Ok(decision.held), Err)
    }
}
