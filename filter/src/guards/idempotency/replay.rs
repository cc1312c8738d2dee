//! Gives a duplicate the first answer, and keeps recent answers at hand for retry storms.

use std::{cell::RefCell, rc::Rc, time::Duration};

use weir_core::{
    config::{Name, Policy},
    digest::Digest,
    http::{Answer, encoding, grpc},
    idempotency::{Claim, Decision, REPLAYED_HEADER},
    lru::Lru,
    refusal::Refusal,
    time::Instant,
};

use super::{
    body::{self, Shape},
    identify::Keyed,
};
use crate::{
    host::{abi::Side, clock},
    runtime::Runtime,
    stream::{Exchange, RouteHeaders, Verdict, Watch},
};

const REMEMBER_FOR: Duration = Duration::from_secs(5);

/// A key, a fingerprint and a credential. A request that differs in any goes to the store.
type ReplayKey = (Digest, Digest, Option<Digest>);

fn replay_key(claim: &Claim) -> ReplayKey {
    (claim.key, claim.fingerprint, claim.credential)
}

#[derive(Clone)]
struct Recent {
    answer: Rc<[u8]>,
    expiry: Instant,
}

pub struct Replays {
    runtime: Rc<Runtime>,
    /// The namespace to name to the service's gRPC mirror, if Envoy has a route to that.
    mirror: Option<Name>,
    /// Only answers that the store has replayed enter, so keys that are used once take no room.
    recent: RefCell<Lru<ReplayKey, Recent>>,
}

impl Replays {
    pub fn new(runtime: Rc<Runtime>, config: &Policy) -> Self {
        let mirror = config.grpc_replay.then(|| config.namespace.clone());
        Self { runtime, mirror, recent: Lru::new(config.memory.replays.0).into() }
    }

    pub fn recall(&self, claim: &Claim) -> Option<Rc<[u8]>> {
        let Recent { answer, expiry } = self.recent.borrow_mut().get(&replay_key(claim))?.clone();
        (expiry > clock::now()).then_some(answer)
    }

    pub fn remember(&self, claim: &Claim, answer: &[u8], expires_in: Duration) {
        let expiry = clock::now() + expires_in.min(REMEMBER_FOR);
        self.recent.borrow_mut().insert(
            replay_key(claim),
            Recent { answer: answer.into(), expiry },
            answer.len(),
        );
    }

    pub async fn send(
        &self,
        exchange: &mut Exchange<'_>,
        keyed: &Keyed,
        stored: &[u8],
    ) -> Result<(), Refusal> {
        let already_ran = || Decision::NotStored.refusal(keyed.claim.key);
        if keyed.shape == Shape::Stream && !body::proves_unary(&self.runtime, exchange.stream).await
        {
            return Err(already_ran());
        }
        let readable = |answer| encoding::readable(answer, &exchange.request.headers);
        let mut answer = Answer::decode(stored).ok().and_then(readable).ok_or_else(already_ran)?;
        answer.headers.set(REPLAYED_HEADER, "true");

        if exchange.request.is_grpc() {
            if !answer.body.is_empty() || answer.status != 200 {
                let namespace = self.mirror.as_ref().filter(|_| exchange.stream.body().started);
                let namespace = namespace.ok_or_else(already_ran)?;
                Box::pin(self.send_by_mirror(exchange, namespace, &answer, already_ran())).await;
                return Ok(());
            }
            // A local reply has no trailers, but a gRPC answer with no message may put them first.
            answer.headers.append(&answer.trailers);
        }
        exchange.answer(Verdict::Replayed, answer, RouteHeaders::Included);
        Ok(())
    }

    /// Turns the request into a call to the service, which sends the answer back as real gRPC. If
    /// Envoy routes it to the application after all, it names no method there and runs nothing.
    async fn send_by_mirror(
        &self,
        exchange: &mut Exchange<'_>,
        namespace: &str,
        answer: &Answer,
        already_ran: Refusal,
    ) {
        let (stream, body) = (exchange.stream, answer.encode());
        let token = self.runtime.service.as_ref().and_then(|service| service.token.as_deref());
        let headers = exchange.headers_mut();
        headers.retain(|name| {
            name.starts_with(':') || matches!(name, "content-type" | "te" | "x-forwarded-proto")
        });
        headers.set(":path", grpc::MIRROR_PATH);
        headers.add(grpc::MIRROR_NAMESPACE, namespace);
        headers.add(grpc::MIRROR_PROOF, grpc::mirror_proof(token.unwrap_or_default(), &body));
        let Some(http) = stream.held() else { return };
        http.set_headers(Side::Request, headers);
        http.set_body(Side::Request, &body);
        exchange.log(Verdict::Replayed);
        stream.watch(Watch::Answer(0));
        stream.forward();

        if stream.status().await.is_some() && !stream.head().headers.has(REPLAYED_HEADER) {
            let path = grpc::MIRROR_PATH;
            let message = format_args!("cannot replay gRPC: {path} does not reach the service");
            self.runtime.warn("mirror", message);
            stream.replace_response(|http| {
                http.reply_grpc(grpc::Code::AlreadyExists, &already_ran.detail);
            });
        }
    }
}
