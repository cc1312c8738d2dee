//! Gives a duplicate the first answer, and keeps recent answers at hand for retry storms.

use std::rc::Rc;

use weir_core::{
    Micros, SECOND,
    digest::Digest,
    http::{Answer, Headers, encoding, grpc},
    idempotency::{Claim, Decision, REPLAYED_HEADER},
    lru::Lru,
    refusal::Refusal,
};

use super::{
    Keyed,
    body::{self, Shape},
};
use crate::{
    exchange::Exchange,
    host::{self, http::Side},
    stream::{RouteHeaders, Watch},
};

const KEPT_FOR: Micros = 5 * SECOND;

/// Only answers that the store has replayed enter, so keys that are used once take no room.
pub struct Replays(Lru<ReplayKey, (Rc<[u8]>, Micros)>);

/// A key, a fingerprint and a credential. A request that differs in any goes to the store.
type ReplayKey = (Digest, Digest, Option<Digest>);

fn replay_key(claim: &Claim) -> ReplayKey {
    (claim.key, claim.fingerprint, claim.credential)
}

impl Replays {
    pub fn new(budget: usize) -> Self {
        Self(Lru::new(budget))
    }

    pub fn find(&mut self, claim: &Claim) -> Option<Rc<[u8]>> {
        let (answer, until) = self.0.get(&replay_key(claim))?;
        (*until > host::now()).then(|| answer.clone())
    }

    pub fn keep(&mut self, claim: &Claim, answer: &[u8], expires_in: Micros) {
        let until = host::now() + expires_in.min(KEPT_FOR);
        self.0.insert(replay_key(claim), (answer.into(), until), answer.len());
    }
}

pub async fn send(
    exchange: &mut Exchange<'_>,
    keyed: &Keyed,
    stored: &[u8],
) -> Result<(), Refusal> {
    let already_ran = || Decision::NotStored.refusal(keyed.claim.key);
    let is_unary = keyed.shape == Shape::Whole || body::proves_unary(exchange).await;
    let answer = Answer::decode(stored).ok().filter(|_| is_unary);
    let answer = answer.and_then(|answer| encoding::readable(answer, &exchange.request.headers));
    let mut answer = answer.ok_or_else(already_ran)?;
    answer.headers.set(REPLAYED_HEADER, "true");
    if !exchange.request.is_grpc() || answer.body.is_empty() && answer.status == 200 {
        // A local reply has no trailers, but a gRPC answer with no message may put them first.
        if exchange.request.is_grpc() {
            answer.headers.append(&answer.trailers);
        }
        exchange.answer("replayed", answer, RouteHeaders::Included);
    } else if exchange.config.grpc_replay && exchange.stream.body().started {
        mirror(exchange, &answer, &already_ran()).await;
    } else {
        return Err(already_ran());
    }
    Ok(())
}

/// Turns the request into a call to the service, which sends the answer back as real gRPC. Should
/// Envoy route it to the application after all, it names no method there and runs nothing.
async fn mirror(exchange: &mut Exchange<'_>, answer: &Answer, already_ran: &Refusal) {
    let (stream, body) = (exchange.stream, answer.encode());
    let proof = grpc::mirror_proof(exchange.worker.token.as_deref().unwrap_or_default(), &body);
    let namespace = exchange.config.namespace.to_string();
    let headers = exchange.headers_mut();
    headers.retain(|name| {
        name.starts_with(':') || matches!(name, "content-type" | "te" | "x-forwarded-proto")
    });
    headers.set(":path", grpc::MIRROR_PATH);
    headers.append(&Headers::from_iter([
        (grpc::MIRROR_NAMESPACE, namespace),
        (grpc::MIRROR_PROOF, proof),
    ]));
    let Some(http) = stream.held() else { return };
    http.set_headers(Side::Request, headers);
    http.set_body(Side::Request, &body);
    exchange.log_verdict("replayed");
    stream.watch(Watch::Answer(0));
    stream.forward();

    if stream.status().await.is_some() && !stream.head().headers.has(REPLAYED_HEADER) {
        let path = grpc::MIRROR_PATH;
        exchange
            .worker
            .warn("mirror", || format!("cannot replay gRPC: {path} does not reach the service"));
        stream.replace_response(|http| http.reply_already_exists(&already_ran.detail));
    }
}
