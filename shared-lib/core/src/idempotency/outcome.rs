//! Decides, from what Envoy reports, whether the application ran a request.

use super::Outcome;
use crate::{
    config::IdempotencyRule,
    http::{Answer, Headers, UPSTREAM_TIME_HEADER, grpc},
};

/// On the answer to a detached request: Envoy's attempt count, its response code details and, after
/// an internal redirect, one more word.
pub const OUTCOME_HEADER: &str = "x-weir-outcome";
/// The same from the backend's sidecar, which overwrites any copy that the application relays.
pub const REPORT_HEADER: &str = "x-weir-report";
/// Asks that sidecar to report, and not to retry.
pub const REPORT_REQUEST_HEADER: &str = "x-weir-report-wanted";

/// Envoy's response code details for the application's own answer.
pub const VIA_UPSTREAM: &str = "via_upstream";

/// Envoy's response code details, or parts of them, for failures before a byte was sent.
const BEFORE_SENDING: [&str; 8] = [
    "direct_response",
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
    /// The response is the application's own. With `retried`, an earlier attempt may have run.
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

    /// For a request that Envoy redirected internally, after a first answer that may have run it.
    #[must_use]
    pub fn after_another(self) -> Self {
        match self {
            Self::Answered { .. } => Self::Answered { retried: true },
            Self::NeverSent | Self::Lost => Self::Lost,
        }
    }

    /// For the reply to a callout, where Envoy's own errors look like any other response. This
    /// takes [`OUTCOME_HEADER`] off the answer.
    pub fn of_detached(answer: &mut Answer) -> Self {
        let delivery = match Report::read(&answer.headers, OUTCOME_HEADER) {
            Some(report) => report.delivery(),
            None if answer.headers.has(UPSTREAM_TIME_HEADER) => Self::Answered { retried: false },
            // The callout's own error, which gives its reason only in words.
            None => Self::of(&String::from_utf8_lossy(&answer.body).replace(' ', "_"), None),
        };
        answer.headers.remove(OUTCOME_HEADER);
        delivery
    }

    /// Takes [`REPORT_HEADER`] off an answer, and believes it if the rule says to.
    #[must_use]
    pub fn with_report(self, rule: &IdempotencyRule, answer: &mut Answer) -> Self {
        if !rule.backend_reports {
            return self;
        }
        // With no attempt, one of the sidecar's filters answered, perhaps for the application.
        let report =
            Report::read(&answer.headers, REPORT_HEADER).filter(|it| it.attempts != Some(0));
        let delivery = match (self, report) {
            (Self::Answered { retried: false }, Some(report)) => report.delivery(),
            (Self::Answered { retried: true }, Some(report)) => report.delivery().after_another(),
            _ => self,
        };
        answer.headers.remove(REPORT_HEADER);
        delivery
    }

    /// Whether the application is done with the request once this answer has ended. 202 says that
    /// it is not, and after a retry an earlier attempt may still be at work.
    pub fn ends_the_work(self, answer: &Answer) -> bool {
        matches!(self, Self::Answered { retried: false })
            && is_final(answer)
            && answer.status != 202
    }

    /// What to tell the store. `storable` says that the answer is complete and may be replayed.
    pub fn outcome(self, rule: &IdempotencyRule, answer: &Answer, storable: bool) -> Outcome {
        let declined = || match answer.grpc_status() {
            Some(code) => answer.body.is_empty() && rule.release_on_grpc.contains(&code),
            None => asks_to_resend(answer.status) || rule.release_on.contains(&answer.status),
        };
        match self {
            Self::Lost => Outcome::Unknown,
            Self::NeverSent => Outcome::Release,
            Self::Answered { retried: false } if declined() => Outcome::Release,
            Self::Answered { .. } if !is_final(answer) => Outcome::Unknown,
            Self::Answered { .. } => {
                let storable = storable && answer.body.len() <= rule.max_answer.0;
                Outcome::Complete(storable.then(|| answer.encode()))
            }
        }
    }
}

/// A redirect that keeps the method: the client is to send the same request elsewhere.
pub fn asks_to_resend(status: u16) -> bool {
    matches!(status, 307 | 308)
}

/// Other statuses may come from a proxy on the way, while the application is still at work.
fn is_final(answer: &Answer) -> bool {
    const INCONCLUSIVE: [u16; 2] =
        [grpc::Code::Unavailable as u16, grpc::Code::DeadlineExceeded as u16];
    !matches!(answer.status, 502..=504)
        && answer.grpc_status().is_none_or(|code| !INCONCLUSIVE.contains(&code))
}

/// What an Envoy wrote about a request that it routed.
struct Report<'h> {
    attempts: Option<u64>,
    details: &'h str,
    redirected: bool,
}

impl<'h> Report<'h> {
    fn read(headers: &'h Headers, name: &str) -> Option<Self> {
        let mut words = headers.get(name)?.split(|&byte| byte == b' ');
        let mut text = || str::from_utf8(words.next()?).ok();
        let (attempts, details) = (text()?.parse().ok(), text()?);
        Some(Self { attempts, details, redirected: words.any(|word| word.len() > 1) })
    }

    fn delivery(&self) -> Delivery {
        let last = Delivery::of(self.details, self.attempts);
        if self.redirected { last.after_another() } else { last }
    }
}
