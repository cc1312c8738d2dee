//! What is known of one MQTT connection's buffers in Envoy, and how they are read and replaced.

use std::task::Waker;

use weir_core::mqtt::{Link, Malformed};

use crate::{
    host::{
        abi::{ContextId, Side, Transport},
        context,
        http::Http,
        pipe::Pipe,
        undocumented,
    },
    runtime::Reservation,
};

/// What one connection may hold of packets that wait, of aliases and of refusals.
const MAX_HELD_BYTES: usize = 4 << 20;
/// Less than this is not worth counting against the budget of all connections.
const UNCOUNTED_BYTES: usize = 16 << 10;

/// Why a connection gives no more packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// Envoy no longer has it.
    Closed,
    BrokerClosed,
    Malformed(Malformed),
    Flooding,
    /// Envoy refused a call.
    Failed,
}

impl From<Malformed> for Interruption {
    fn from(error: Malformed) -> Self {
        Self::Malformed(error)
    }
}

/// Whether Envoy's buffer of the client's bytes can be read and replaced now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    None,
    InCallback,
    Paused,
}

pub(super) struct State {
    pub id: ContextId,
    pub transport: Transport,
    pub link: Link,
    pub access: Access,
    /// How many bytes Envoy's buffer holds, and how many of those have been read.
    pub buffered: usize,
    pub read: usize,
    /// How many bytes the client has sent.
    pub received: u64,
    /// The client's last chunk was paused, so the next is added to the buffer that Envoy keeps.
    pub is_buffering: bool,
    /// The client has written since the last flush.
    pub is_unflushed: bool,
    /// An older Envoy sends the next chunk on only at a resume; see `Resumed`. That resume comes
    /// in the chunk's own callback, since the client may be gone before the root context runs.
    pub needs_resume: bool,
    /// Envoy sends its buffer on only when this callback has ended, so until then it must stay.
    pub resumed_in: Option<u64>,
    pub client_has_ended: bool,
    pub interruption: Option<Interruption>,
    pub reservation: Reservation,
    /// The task, if it waits for something that the broker may send.
    pub waker: Option<Waker>,
    pub watches_broker: bool,
}

impl State {
    pub fn pipe(&self) -> Result<Pipe, Interruption> {
        let is_open = self.interruption != Some(Interruption::Closed);
        is_open.then(|| Pipe::of(self.id, self.transport)).flatten().ok_or(Interruption::Closed)
    }

    pub fn is_being_resumed(&self) -> bool {
        self.resumed_in == Some(context::callback_number())
    }

    pub fn is_ending(&self) -> bool {
        self.client_has_ended || self.link.has_closed()
    }

    /// Takes note of a chunk from the client. The router may have a copy of what it has sent at the
    /// start of the buffer, which is then passed over; see `Resumed`.
    pub fn take_in(&mut self, buffered: usize) {
        let grown = buffered.saturating_sub(self.buffered) as u64;
        let may_have_copy = self.is_buffering && self.transport == Transport::Http;
        let received = may_have_copy.then(|| Http::of(self.id)?.received_bytes()).flatten();
        let new = received.map_or(grown, |all| grown.min(all.saturating_sub(self.received)));
        self.read += (grown - new) as usize;
        (self.buffered, self.received) = (buffered, self.received + new);
    }

    /// For the end of a callback that holds the client's bytes back.
    pub fn pause(&mut self) {
        // Once this chunk has joined the router's copy, nothing tells where it begins.
        if !self.is_buffering
            && self.transport == Transport::Http
            && let Err(failure) = self.read_on()
        {
            self.interruption.get_or_insert(failure);
            self.waker.iter().for_each(Waker::wake_by_ref);
        }
        (self.access, self.needs_resume) = (Access::Paused, false);
    }

    /// Reads what is new in Envoy's buffer, and says whether there was any.
    pub fn read_on(&mut self) -> Result<bool, Interruption> {
        if self.access == Access::None || self.read == self.buffered {
            return Ok(false);
        }
        let bytes = self.pipe()?.read(Side::Request, self.read, self.buffered - self.read);
        self.read = self.buffered;
        self.link.receive(bytes.ok_or(Interruption::Failed)?)?;
        self.count_memory().map(|()| true)
    }

    fn count_memory(&mut self) -> Result<(), Interruption> {
        let bytes = self.link.heap_bytes();
        self.reservation.clear();
        let fits =
            bytes <= UNCOUNTED_BYTES || bytes <= MAX_HELD_BYTES && self.reservation.grow(bytes);
        fits.ok_or(Interruption::Flooding)
    }

    /// For when no packet waits.
    pub fn flush_all(&mut self, waker: &Waker) -> Result<(), Interruption> {
        match self.access {
            Access::InCallback if self.needs_resume && self.client_has_ended => waker.wake_by_ref(),
            Access::Paused if self.is_unflushed && self.is_being_resumed() => waker.wake_by_ref(),
            Access::InCallback | Access::Paused if self.is_unflushed => {
                self.flush()?;
                self.is_unflushed = false;
            }
            _ => {}
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<(), Interruption> {
        let pipe = self.pipe()?;
        pipe.write(Side::Request, &self.link.take_output()).ok_or(Interruption::Failed)?;
        (self.buffered, self.read) = (0, 0);
        if self.access == Access::Paused || self.needs_resume {
            pipe.resume().ok_or(Interruption::Failed)?;
            self.resumed_in = Some(context::callback_number());
        }
        // Only a network filter that has paused keeps its buffer.
        if self.access == Access::InCallback || self.transport == Transport::Http {
            let is_old =
                || Http::of(self.id).is_none_or(|it| undocumented::loses_chunk_after_resume(&it));
            self.needs_resume = self.access == Access::Paused && is_old();
            self.access = Access::None;
        }
        self.count_memory()
    }

    pub fn relay_from_broker(&mut self, length: usize, has_ended: bool) {
        let mut relay = || {
            if length > 0 && !self.link.skip_from_broker(length) {
                let pipe = self.pipe()?;
                let bytes = pipe.read(Side::Response, 0, length).ok_or(Interruption::Failed)?;
                let relayed = self.link.relay_from_broker(&bytes)?;
                if relayed != bytes {
                    pipe.write(Side::Response, &relayed).ok_or(Interruption::Failed)?;
                }
            }
            if has_ended { Err(Interruption::BrokerClosed) } else { Ok(()) }
        };
        let failure = relay().err();
        self.interruption = self.interruption.or(failure);
        if self.watches_broker || self.interruption.is_some() {
            self.waker.iter().for_each(Waker::wake_by_ref);
        }
    }
}
