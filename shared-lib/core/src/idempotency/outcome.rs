//! Decides, from what Envoy reports, whether the application ran a request.

use super::Outcome;
use crate::{
    config::IdempotencyRule,
    http::{Answer, UPSTREAM_TIME_HEADER},
};

/// On the answer to a detached request: Envoy's attempt count and response code details.
pub const OUTCOME_HEADER: &str = "x-weir-outcome";

/// Envoy's response code details for the application's own answer.
pub const VIA_UPSTREAM: &str = "via_upstream";

/// Envoy's response code details, or parts of them, for failures before a byte was sent.
const BEFORE_SENDING: [&str; 7] = [
    "connection_failure",
    "connection_timeout",
    "{overflow",
    "reason:_overflow",
    "no_healthy_upstream",
    "route_not_found",
    "cluster_not_found",
];

/// How a forwarded request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// The response is the application's own.
    Answered {
        retried: bool,
    },
    NeverSent,
    /// It was sent, and Envoy timed out or was reset.
    Lost,
}

impl Delivery {
    /// `attempts` is `None` where Envoy did not say.
    pub fn of(details: &str, attempts: Option<u64>) -> Self {
        let retried = attempts.is_some_and(|count| count > 1);
        if details == VIA_UPSTREAM {
            Self::Answered { retried }
        } else if attempts == Some(0)
            || !retried && BEFORE_SENDING.iter().any(|mark| details.contains(mark))
        {
            Self::NeverSent
        } else {
            Self::Lost
        }
    }

    /// For the reply to a callout, where Envoy's own errors look like any other response. This
    /// takes [`OUTCOME_HEADER`] off the answer.
    pub fn of_detached(answer: &mut Answer) -> Self {
        let reported = answer.headers.text(OUTCOME_HEADER).and_then(|text| text.split_once(' '));
        let delivery = match reported {
            Some((attempts, details)) => Self::of(details, attempts.parse().ok()),
            None if !(502..=504).contains(&answer.status) => Self::Answered { retried: false },
            // It came over the connection, from the application or from a proxy before it.
            None if answer.headers.has(UPSTREAM_TIME_HEADER) => Self::Lost,
            // The callout's own error, which gives its reason only in words.
            None => Self::of(&String::from_utf8_lossy(&answer.body).replace(' ', "_"), None),
        };
        answer.headers.remove(OUTCOME_HEADER);
        delivery
    }

    /// What to tell the store; `None` leaves the claim to become unknown. `whole` says that the
    /// answer is complete and may be replayed.
    pub fn outcome(self, rule: &IdempotencyRule, answer: &Answer, whole: bool) -> Option<Outcome> {
        let declined = || match answer.grpc_status() {
            Some(code) => answer.body.is_empty() && rule.release_on_grpc.contains(&code),
            None => rule.release_on.contains(&answer.status),
        };
        match self {
            Self::Lost => None,
            Self::NeverSent => Some(Outcome::Release),
            Self::Answered { retried: false } if declined() => Some(Outcome::Release),
            Self::Answered { .. } => {
                let storable = whole && answer.body.len() <= rule.max_answer.0;
                Some(Outcome::Complete(storable.then(|| answer.encode())))
            }
        }
    }
}
