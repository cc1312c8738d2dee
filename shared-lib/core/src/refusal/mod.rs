//! Every answer that Weir gives in the application's place, as HTTP and as gRPC.

pub(crate) mod template;

use serde::Serialize;
use strum::VariantArray;

use crate::{
    Micros, SECOND,
    digest::Digest,
    http::{Answer, Headers, grpc},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Reason {
    LimitExceeded,
    CostTooHigh,
    MissingTag,
    MalformedTag,
    MissingKey,
    MalformedKey,
    BodyTooLarge,
    BodyTimeout,
    OtherPayload,
    OtherCredential,
    StillRunning,
    OutcomeUnknown,
    AnswerNotStored,
    NotFound,
    Overloaded,
    Unavailable,
    NoAnswer,
    ReservedPath,
}

impl Reason {
    /// The name in problem types, metrics and logs; the HTTP status; the gRPC status; the title.
    const fn facts(self) -> (&'static str, u16, grpc::Code, &'static str) {
        use grpc::Code::*;
        match self {
            Self::LimitExceeded => ("limit_exceeded", 429, ResourceExhausted, "Too many requests"),
            Self::CostTooHigh => ("cost_too_high", 429, ResourceExhausted, "Cost too high"),
            Self::MissingTag => ("missing_tag", 400, InvalidArgument, "Unidentified request"),
            Self::MalformedTag => ("malformed_tag", 400, InvalidArgument, "Unclear request"),
            Self::MissingKey => ("missing_key", 400, InvalidArgument, "Idempotency key missing"),
            Self::MalformedKey => ("malformed_key", 400, InvalidArgument, "Malformed key"),
            Self::BodyTooLarge => ("body_too_large", 413, ResourceExhausted, "Body too large"),
            Self::BodyTimeout => ("body_timeout", 408, DeadlineExceeded, "Body too slow"),
            Self::OtherPayload => ("other_payload", 422, InvalidArgument, "Key already used"),
            Self::OtherCredential => ("other_credential", 403, PermissionDenied, "Not your key"),
            Self::StillRunning => ("still_running", 409, Aborted, "Request still running"),
            Self::OutcomeUnknown => ("outcome_unknown", 409, FailedPrecondition, "Outcome unknown"),
            Self::AnswerNotStored => ("answer_not_stored", 409, AlreadyExists, "Already done"),
            Self::NotFound => ("not_found", 404, NotFound, "Not found"),
            Self::Overloaded => ("overloaded", 503, Unavailable, "Overloaded"),
            Self::Unavailable => ("unavailable", 503, Unavailable, "Service unavailable"),
            Self::NoAnswer => ("no_answer", 502, Unavailable, "No answer from the application"),
            Self::ReservedPath => ("reserved_path", 403, PermissionDenied, "Reserved path"),
        }
    }

    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    pub fn is_name(name: &str) -> bool {
        Self::VARIANTS.iter().any(|reason| reason.name() == name)
    }

    pub fn because(self, detail: impl Into<String>) -> Refusal {
        let retry = matches!(self, Self::StillRunning | Self::Overloaded | Self::Unavailable);
        Refusal {
            reason: self,
            detail: detail.into(),
            retry_after: retry.then_some(SECOND),
            limits: Vec::new(),
            key: None,
        }
    }
}

impl From<&Reason> for &'static str {
    fn from(reason: &Reason) -> Self {
        reason.name()
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    pub reason: Reason,
    pub detail: String,
    pub retry_after: Option<Micros>,
    /// The limits that refused.
    pub limits: Vec<String>,
    /// The key to quote to an operator.
    pub key: Option<Digest>,
}

/// RFC 9457.
#[derive(Serialize)]
struct Problem<'a> {
    r#type: String,
    title: &'a str,
    status: u16,
    detail: &'a str,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    limits: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
}

impl Refusal {
    fn retry_seconds(&self) -> Option<u64> {
        self.retry_after.map(|wait| wait.div_ceil(SECOND).max(1))
    }

    pub fn answer(&self, as_grpc: bool) -> Answer {
        let (name, status, code, title) = self.reason.facts();
        let mut answer = if as_grpc {
            grpc::status(code, &format!("{name}: {}", self.detail))
        } else {
            let problem = Problem {
                r#type: ["urn:weir:", name].concat(),
                title,
                status,
                detail: &self.detail,
                limits: &self.limits,
                key: self.key.map(|key| key.to_string()),
            };
            let headers = Headers::from_iter([("content-type", "application/problem+json")]);
            Answer::new(status, headers, serde_json::to_vec(&problem).unwrap_or_default())
        };
        if let Some(seconds) = self.retry_seconds() {
            answer.headers.add("retry-after", seconds.to_string());
        }
        if status == 429 {
            // Without it, a calling Envoy that retries on 429 would retry without waiting.
            answer.headers.add("x-envoy-ratelimited", "true");
        }
        answer
    }
}
