//! The way of a callout: to the service or, detached, to the application, and back.

use std::time::Duration;

use weir_core::{
    http::{Answer, Headers},
    idempotency::{OUTCOME_HEADER, VIA_UPSTREAM},
};

use super::{
    history::CallId,
    router::{Fate, NOT_CONNECTED, RESET, TIMED_OUT},
    service::Store,
    world::{LostReplica, WorkerId, World},
};
use crate::host::{
    abi::{Callout, CalloutId, ContextId},
    callout::ReplySize,
};

#[derive(Clone, Copy)]
struct InFlight {
    worker: WorkerId,
    id: CalloutId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trouble {
    NotConnected,
    Lost,
    /// It reaches the service long after the filter has given up.
    Late,
    LateReply,
    LostReply,
    Reset,
    ServerError,
    Truncated,
    Garbled,
    Store(Store),
}

const TROUBLES: [Trouble; 10] = [
    Trouble::Lost,
    Trouble::Late,
    Trouble::LateReply,
    Trouble::LostReply,
    Trouble::Reset,
    Trouble::ServerError,
    Trouble::Truncated,
    Trouble::Garbled,
    Trouble::Store(Store::FailsBeforeApplying),
    Trouble::Store(Store::FailsAfterApplying),
];

impl World {
    pub fn send_callout(
        &mut self,
        worker: WorkerId,
        root: ContextId,
        id: CalloutId,
        callout: Callout,
    ) {
        self.workers[worker].callouts.insert(id, root);
        let in_flight = InFlight { worker, id };
        let timed_out = Answer::new(504, Headers::default(), b"upstream request timeout".into());
        self.reply_after(in_flight, callout.timeout, Some(timed_out), |_| {});
        match &*callout.cluster {
            "weir" => self.ask_service(in_flight, callout),
            _ => self.send_detached(in_flight, callout),
        }
    }

    fn ask_service(&mut self, in_flight: InFlight, Callout { headers, body, .. }: Callout) {
        let path = headers.text(":path").unwrap().to_owned();
        // The load balancer takes the two replicas in turn.
        self.workers[in_flight.worker].batches_sent += 1;
        let is_second = self.workers[in_flight.worker].batches_sent.is_multiple_of(2);
        let trouble = match self.lost_replica.filter(|_| is_second) {
            _ if self.now.get() < self.silent_until => Some(Trouble::Lost),
            Some(LostReplica::Frozen) => Some(Trouble::Lost),
            Some(LostReplica::Killed) => Some(Trouble::NotConnected),
            None => self.rng.choice(TROUBLES).filter(|_| self.chance(self.scenario.faults.service)),
        };
        self.note(format_args!("worker {} sends {path}: {trouble:?}", in_flight.worker));
        if trouble.is_some() {
            self.history.cut_off.insert(self.workers[in_flight.worker].host.process.id);
        }
        let [there, back] = [Trouble::Late, Trouble::LateReply].map(|late| {
            if trouble == Some(late) { self.millis(200..7000) } else { self.latency() }
        });
        let store = match trouble {
            Some(Trouble::Lost) => return,
            Some(Trouble::NotConnected) => {
                let refused =
                    Answer::new(503, Headers::default(), b"remote connection failure".into());
                return self.reply_after(in_flight, there, Some(refused), |_| {});
            }
            Some(Trouble::Store(store)) => store,
            _ => Store::Answers,
        };
        self.after(there, move |world| {
            world.note(format_args!("the service takes worker {}'s {path}", in_flight.worker));
            let body = world.service.answer(&path, &body, store, (world.now.get(), &world.history));
            let mut reply = Answer::new(200, Headers::default(), body);
            match trouble {
                Some(Trouble::LostReply) => return,
                Some(Trouble::ServerError) => reply.status = 500,
                Some(Trouble::Truncated) => {
                    reply.body.truncate(world.rng.usize(..reply.body.len()));
                }
                // The first frame's kind, where its length is one byte.
                Some(Trouble::Garbled) => reply.body[3] = 0x7f,
                _ => {}
            }
            let reply = (trouble != Some(Trouble::Reset)).then_some(reply);
            world.reply_after(in_flight, back, reply, |_| {});
        });
    }

    /// The detach listener reports how its router fared.
    fn send_detached(&mut self, in_flight: InFlight, Callout { headers, body, .. }: Callout) {
        let (call, fate): (CallId, _) =
            (headers.number("x-request-id").unwrap(), self.choose_fate());
        self.note(format_args!("call {call} is detached: {fate:?}"));
        self.history.calls[call].may_have_been_sent = true;
        let reply = move |world: &mut Self, answer: Option<Answer>, details: &str| {
            let answer = answer.map(|mut answer| {
                answer.headers.add(OUTCOME_HEADER, format!("1 {details} -"));
                answer
            });
            let delay = world.latency();
            world.reply_after(in_flight, delay, answer, move |world| {
                world.history.calls[call].may_have_been_sent = fate != Fate::NotConnected;
                world.history.calls[call].answer_reached_filter = fate == Fate::Answered;
            });
        };
        let error = |status| Some(Answer::new(status, Headers::default(), b"error".into()));
        if fate == Fate::NotConnected {
            return reply(self, error(503), NOT_CONNECTED);
        }
        self.run_later(call, body, move |world, answer| match fate {
            Fate::Reset => reply(world, error(503), RESET),
            Fate::TimedOut if world.rng.bool() => reply(world, error(504), TIMED_OUT),
            Fate::TimedOut => {}
            Fate::CutShort => reply(world, None, ""),
            Fate::Answered | Fate::NotConnected => reply(world, Some(answer), VIA_UPSTREAM),
        });
    }

    /// Only the first reply to a callout is delivered, and `then` runs only for that. `None` is a reset.
    fn reply_after(
        &mut self,
        InFlight { worker, id }: InFlight,
        delay: Duration,
        reply: Option<Answer>,
        then: impl FnOnce(&mut Self) + 'static,
    ) {
        self.on_worker(worker, delay, move |world| {
            let Some(root) = world.workers[worker].callouts.remove(&id) else { return };
            let status = reply.as_ref().map(|reply| reply.status);
            world.note(format_args!("worker {worker} gets {status:?} for callout {id}"));
            then(world);
            let size = reply.as_ref().map_or_default(|reply| ReplySize {
                headers: reply.headers.iter().len() + 1,
                body_bytes: reply.body.len(),
                trailers: 0,
            });
            let host = world.workers[worker].host.clone();
            host.state.borrow_mut().callout_reply = reply;
            world.call_root(worker, root, |root| {
                root.finish_callout(id, size);
                host.state.borrow_mut().callout_reply = None;
            });
        });
    }
}
