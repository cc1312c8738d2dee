//! Tells a client what its limits decided.

use super::{Charge, Verdict, Wait};
use crate::{
    Micros, SECOND,
    config::LimitHeaders,
    http::Headers,
    refusal::{Reason, Refusal},
};

/// Whether a request passes: no enforced limit refuses it.
pub fn admits(charges: &[Charge], verdicts: &[Option<Verdict>]) -> bool {
    !enforced(charges, verdicts).any(|(_, verdict)| verdict.refuses())
}

/// The enforced limits that gave a verdict, by name.
fn enforced<'a>(
    charges: &'a [Charge],
    verdicts: &'a [Option<Verdict>],
) -> impl Iterator<Item = (&'a str, Verdict)> + Clone {
    let pairs = charges.iter().zip(verdicts).filter(|(charge, _)| charge.enforced);
    pairs.filter_map(|(charge, verdict)| Some((&*charge.limit, (*verdict)?)))
}

/// Names every limit that refused, and gives the longest wait.
pub fn refusal(charges: &[Charge], verdicts: &[Option<Verdict>]) -> Option<Refusal> {
    let refusing = enforced(charges, verdicts).filter(|(_, verdict)| verdict.refuses());
    let (_, worst) = refusing.clone().max_by_key(|(_, verdict)| verdict.wait.micros())?;
    let limits: Vec<String> = refusing.map(|(name, _)| name.to_owned()).collect();
    let (reason, detail, wait) = match worst.wait {
        Wait::Forever if worst.size == 0 => (Reason::LimitExceeded, "Blocked by: ", worst.span),
        Wait::Forever => {
            (Reason::CostTooHigh, "This request costs more than is ever allowed by: ", worst.span)
        }
        wait => (Reason::LimitExceeded, "Limit exceeded: ", wait.micros()),
    };
    let refusal = reason.because([detail, &limits.join(", "), "."].concat());
    Some(Refusal { retry_after: Some(wait), limits, ..refusal })
}

pub fn headers(style: LimitHeaders, charges: &[Charge], verdicts: &[Option<Verdict>]) -> Headers {
    let mut headers = Headers::default();
    let limits = enforced(charges, verdicts);
    match style {
        LimitHeaders::None => {}
        LimitHeaders::Ietf => {
            let (policies, states): (Vec<_>, Vec<_>) = limits
                .map(|(name, verdict)| {
                    let (window, reset) = (seconds(verdict.span), seconds(reset(&verdict)));
                    let (size, remaining) = (verdict.size, verdict.remaining);
                    let [unit, reset] = match window {
                        0 if size > 0 => ["qu=\"concurrent-requests\"".to_owned(), String::new()],
                        _ => [format!("w={window}"), format!(";t={reset}")],
                    };
                    (
                        format!("\"{name}\";q={size};{unit}"),
                        format!("\"{name}\";r={remaining}{reset}"),
                    )
                })
                .unzip();
            if !policies.is_empty() {
                headers.add("ratelimit-policy", policies.join(", "));
                headers.add("ratelimit", states.join(", "));
            }
        }
        LimitHeaders::XRatelimit => {
            let tightness =
                |verdict: &Verdict| (verdict.wait.micros(), u64::MAX - verdict.remaining);
            if let Some(verdict) = limits.map(|(_, verdict)| verdict).max_by_key(tightness) {
                headers.add("x-ratelimit-limit", verdict.size.to_string());
                headers.add("x-ratelimit-remaining", verdict.remaining.to_string());
                headers.add("x-ratelimit-reset", seconds(reset(&verdict)).to_string());
            }
        }
    }
    headers
}

/// On a refusal this agrees with `Retry-After`.
fn reset(verdict: &Verdict) -> Micros {
    if let Wait::For(wait) | Wait::Held(wait) = verdict.wait { wait } else { verdict.reset }
}

fn seconds(span: Micros) -> u64 {
    span.div_ceil(SECOND)
}

/// The charges that took their tokens.
pub fn taken<'a>(
    charges: &'a [Charge],
    verdicts: &'a [Option<Verdict>],
) -> impl Iterator<Item = (&'a Charge, Verdict)> {
    let is_admitted = admits(charges, verdicts);
    let decided =
        charges.iter().zip(verdicts).filter_map(|(charge, verdict)| Some((charge, (*verdict)?)));
    decided.filter(move |(_, verdict)| is_admitted && !verdict.refuses())
}
