//! The host of one worker's VM. It panics at any call that Envoy would refuse, ignore or crash at.
//!
//! As in Envoy, a call that makes something happen only queues an [`Effect`], which takes place
//! after the callback has returned.

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use fastrand::Rng;
use weir_core::{
    http::{Answer, Headers},
    time::{Instant, WallTime, micros},
};

use super::history::Time;
use crate::host::abi::{
    Buffer, Callout, CalloutId, ContextId, Host, LocalReply, Map, Message, MetricId, MetricKind,
    QueueId, Result, Side, Status, Transport, Versioned,
};

/// What the workers of one Envoy share.
pub struct Process {
    pub id: usize,
    pub now: Rc<Cell<Time>>,
    /// How far its two clocks are ahead of the simulation's.
    pub uptime: Duration,
    pub date: Cell<Duration>,
    /// The clusters that have no healthy host.
    pub unreachable: RefCell<BTreeSet<&'static str>>,
    pub rng: RefCell<Rng>,
    pub shared_data: RefCell<BTreeMap<String, (Vec<u8>, u32)>>,
    pub counters: RefCell<Vec<(String, i64)>>,
}

pub enum Effect {
    Resume(ContextId),
    Close(ContextId),
    Reply(ContextId, Answer),
    Callout { root: ContextId, id: CalloutId, callout: Callout },
    Wake(ContextId),
    Tick(ContextId, Duration),
    Done(ContextId),
}

/// What Envoy holds of a request or a response, and has not yet passed on.
#[derive(Default)]
pub struct Held {
    pub headers: Option<Headers>,
    pub body: Option<Vec<u8>>,
    pub trailers: Option<Headers>,
}

#[derive(Default)]
pub struct StreamContext {
    pub root: ContextId,
    /// The request's and the response's.
    pub held: [Held; 2],
    /// By their paths, with dots.
    pub properties: BTreeMap<String, Vec<u8>>,
    pub is_resumed: bool,
    /// An old Envoy has put this callback's chunk where only a resume sends it on.
    pub has_stranded_chunk: bool,
    /// A local reply has been sent, or the client has a response's headers.
    pub is_answered: bool,
}

#[derive(Default)]
pub struct State {
    pub in_callback_of: ContextId,
    pub effective: ContextId,
    pub roots: BTreeSet<ContextId>,
    pub streams: BTreeMap<ContextId, StreamContext>,
    pub callout_reply: Option<Answer>,
    pub effects: Vec<Effect>,
    /// A local reply makes the running callback stop with no buffering, whatever it returns.
    pub stops_next_iteration: bool,
    /// The properties that outlast an internal redirect.
    pub declared: BTreeSet<String>,
    /// Each queue's name, and the root that registered it last.
    queues: Vec<(String, ContextId)>,
    last_callout: CalloutId,
}

pub struct SimulatedHost {
    pub process: Rc<Process>,
    pub state: RefCell<State>,
}

impl SimulatedHost {
    fn stream(&self) -> RefMut<'_, StreamContext> {
        RefMut::map(self.state.borrow_mut(), |state| {
            state.streams.get_mut(&state.effective).expect("misuse: a stream's call, on no stream")
        })
    }

    fn held(&self, side: Side) -> RefMut<'_, Held> {
        let stream = self.stream();
        assert!(side == Side::Response || !stream.is_resumed, "misuse: the request is released");
        RefMut::map(stream, |stream| &mut stream.held[side as usize])
    }

    fn headers(&self, side: Side) -> RefMut<'_, Headers> {
        RefMut::map(self.held(side), |held| {
            held.headers.as_mut().expect("misuse: headers touched after their release")
        })
    }

    fn held_bytes(&self, buffer: Buffer) -> RefMut<'_, Vec<u8>> {
        let (Buffer::Body(Message::Stream(side)) | Buffer::Data(side)) = buffer else {
            panic!("misuse: a write to a callout's reply")
        };
        RefMut::map(self.held(side), |held| held.body.as_mut().expect("misuse: no bytes are here"))
    }

    fn root(&self) -> ContextId {
        let state = self.state.borrow();
        state.streams.get(&state.effective).map_or(state.effective, |stream| stream.root)
    }

    fn callout_reply(&self) -> Answer {
        self.state.borrow().callout_reply.clone().expect("misuse: no callout's reply is here")
    }

    fn defer(&self, effect: Effect) -> Result<()> {
        self.state.borrow_mut().effects.push(effect);
        Ok(())
    }

    /// The effective stream. A stream's callback may act on no other.
    fn target(&self) -> ContextId {
        let State { effective, in_callback_of, roots, .. } = &*self.state.borrow();
        let may = in_callback_of == effective || roots.contains(in_callback_of);
        assert!(may, "misuse: one stream's callback acts on another");
        *effective
    }
}

impl Host for SimulatedHost {
    fn set_effective_context(&self, context: ContextId) -> Result<()> {
        let mut state = self.state.borrow_mut();
        if !state.roots.contains(&context) && !state.streams.contains_key(&context) {
            return Err(Status::BAD_ARGUMENT);
        }
        state.effective = context;
        Ok(())
    }

    fn done(&self) -> Result<()> {
        let context = self.state.borrow().effective;
        self.defer(Effect::Done(context))
    }

    fn set_tick_period(&self, period: Duration) -> Result<()> {
        self.defer(Effect::Tick(self.root(), period))
    }

    fn call_foreign_function(&self, name: &str, arguments: &[u8]) -> Result<()> {
        let ("declare_property", [0x0a, _, property @ .., 0x28, 1]) = (name, arguments) else {
            return Err(Status::NOT_FOUND);
        };
        self.state.borrow_mut().declared.insert(String::from_utf8(property.into()).unwrap());
        Ok(())
    }

    fn monotonic_time(&self) -> Result<Instant> {
        Ok(Instant::from_micros(micros(self.process.uptime + self.process.now.get())))
    }

    fn wall_time(&self) -> Result<WallTime> {
        Ok(WallTime::after_epoch(self.process.date.get() + self.process.now.get()))
    }

    fn random(&self) -> Result<u128> {
        Ok(self.process.rng.borrow_mut().u128(..))
    }

    fn environment(&self) -> Result<Vec<u8>> {
        Ok(b"WEIR_DETACH=listener\0WEIR_TOKEN=secret\0".into())
    }

    fn map(&self, map: Map) -> Result<Headers> {
        Ok(match map {
            Map::Headers(Message::Stream(side)) => self.headers(side).clone(),
            Map::Trailers(Message::Stream(side)) => {
                self.held(side).trailers.clone().expect("misuse: no trailers are here")
            }
            Map::Headers(Message::CalloutReply) => head(&self.callout_reply()),
            Map::Trailers(Message::CalloutReply) => self.callout_reply().trailers,
        })
    }

    fn set_headers(&self, side: Side, headers: &Headers) -> Result<()> {
        *self.headers(side) = headers.clone();
        Ok(())
    }

    fn header(&self, side: Side, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.headers(side).get(name).map(Vec::from))
    }

    fn set_header(&self, side: Side, name: &str, value: Option<&[u8]>) -> Result<()> {
        self.headers(side).remove(name);
        value.map_or(Ok(()), |value| self.add_header(side, name, value))
    }

    fn add_header(&self, side: Side, name: &str, value: &[u8]) -> Result<()> {
        self.headers(side).add(name, value);
        Ok(())
    }

    fn buffer(&self, buffer: Buffer, start: usize, length: usize) -> Result<Vec<u8>> {
        let bytes = match buffer {
            Buffer::Body(Message::CalloutReply) => self.callout_reply().body,
            _ => self.held_bytes(buffer).clone(),
        };
        Ok(bytes.get(start..start + length).expect("misuse: a read past the buffer").into())
    }

    fn set_buffer(&self, buffer: Buffer, bytes: &[u8]) -> Result<()> {
        *self.held_bytes(buffer) = bytes.into();
        Ok(())
    }

    fn property(&self, path: &[&str]) -> Option<Vec<u8>> {
        self.stream().properties.get(&path.join(".")).cloned()
    }

    fn set_property(&self, name: &str, value: &[u8]) -> Result<()> {
        self.stream().properties.insert(name.into(), value.into());
        Ok(())
    }

    fn resume_client(&self, _: Transport) -> Result<()> {
        let (id, in_callback_of) = (self.target(), self.state.borrow().in_callback_of);
        if id == in_callback_of {
            let was_stranded = std::mem::take(&mut self.stream().has_stranded_chunk);
            assert!(was_stranded, "misuse: a stream is resumed from its own callback");
            return Ok(());
        }
        let was_resumed = std::mem::replace(&mut self.stream().is_resumed, true);
        assert!(!was_resumed, "misuse: a stream is resumed twice");
        self.defer(Effect::Resume(id))
    }

    fn close(&self, _: Transport) -> Result<()> {
        let (id, in_callback_of) = (self.target(), self.state.borrow().in_callback_of);
        assert_ne!(id, in_callback_of, "misuse: a close in a callback loses what that wrote");
        self.defer(Effect::Close(id))
    }

    fn send_local_reply(&self, reply: &LocalReply) -> Result<()> {
        self.state.borrow_mut().stops_next_iteration = true;
        if self.root() == self.state.borrow().effective {
            return Ok(());
        }
        let was_answered = std::mem::replace(&mut self.stream().is_answered, true);
        assert!(!was_answered, "misuse: a second reply on one stream");
        assert!(reply.grpc_status.is_none(), "no client speaks gRPC");
        let answer = Answer::new(reply.status, reply.headers.clone(), reply.body.into());
        self.defer(Effect::Reply(self.target(), answer))
    }

    fn start_callout(&self, callout: &Callout) -> Result<CalloutId> {
        let (root, mut state) = (self.root(), self.state.borrow_mut());
        assert_eq!(state.in_callback_of, root, "misuse: a stream's callout can lose its reply");
        if self.process.unreachable.borrow().contains(&*callout.cluster) {
            return Err(Status::BAD_ARGUMENT);
        }
        state.last_callout += 1;
        let id = state.last_callout;
        state.effects.push(Effect::Callout { root, id, callout: callout.clone() });
        Ok(id)
    }

    fn shared_data(&self, key: &str) -> Result<Option<Versioned>> {
        let stored = self.process.shared_data.borrow().get(key).cloned();
        Ok(stored.map(|(value, version)| Versioned { value, version }))
    }

    fn set_shared_data(&self, key: &str, value: &[u8], version: Option<u32>) -> Result<()> {
        let mut shared_data = self.process.shared_data.borrow_mut();
        let mut current = shared_data.get(key).map(|(_, version)| *version);
        // Now and then another worker has just written the same value.
        if self.process.rng.borrow_mut().u8(..) < 16 {
            current = current.map(|version| version + 1);
        }
        if version.zip(current).is_some_and(|(expected, current)| expected != current) {
            return Err(Status::CAS_MISMATCH);
        }
        shared_data.insert(key.into(), (value.into(), current.unwrap_or(0) + 1));
        Ok(())
    }

    fn register_queue(&self, name: &str) -> Result<QueueId> {
        let (root, queues) = (self.root(), &mut self.state.borrow_mut().queues);
        let place = queues.iter().position(|(other, _)| other == name).unwrap_or(queues.len());
        queues.splice(place..queues.len().min(place + 1), [(name.to_owned(), root)]);
        Ok(place as QueueId)
    }

    fn enqueue(&self, queue: QueueId) -> Result<()> {
        let root = self.state.borrow().queues[queue as usize].1;
        self.defer(Effect::Wake(root))
    }

    fn dequeue(&self, _: QueueId) -> Result<()> {
        Ok(())
    }

    fn define_metric(&self, _: MetricKind, name: &str) -> Result<MetricId> {
        let mut counters = self.process.counters.borrow_mut();
        counters.push((name.into(), 0));
        Ok(counters.len() as MetricId - 1)
    }

    fn add_to_metric(&self, counter: MetricId, amount: i64) -> Result<()> {
        self.process.counters.borrow_mut()[counter as usize].1 += amount;
        Ok(())
    }
}

/// An answer's headers as Envoy shows them, with its status.
pub fn head(answer: &Answer) -> Headers {
    let mut headers = Headers::from_iter([(":status", answer.status.to_string())]);
    headers.append(&answer.headers);
    headers
}
