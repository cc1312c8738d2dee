//! Which versions of Envoy can hold a request.

use crate::checks::{Level, Report};

/// The first minor version with `allow_on_headers_stop_iteration`.
const MIN_MINOR: u32 = 36;

pub fn check(version: &str, report: &mut Report) {
    let number = version.split('/').nth(1).unwrap_or(version);
    let minor = number.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
    let (level, finding) = match minor {
        Some(MIN_MINOR..) => (Level::Ok, format!("Envoy {number}")),
        Some(_) => (
            Level::Problem,
            format!("Envoy {number} cannot hold a request; use 1.{MIN_MINOR} or later"),
        ),
        None => (Level::Warning, format!("unknown Envoy version {version:?}")),
    };
    report.add(level, "version", finding);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_that_lacks_the_flag_is_named() {
        for (number, expected) in [
            ("1.35.12", "Envoy 1.35.12 cannot hold a request; use 1.36 or later"),
            ("1.36.0", "Envoy 1.36.0"),
            ("1.40.0-dev", "Envoy 1.40.0-dev"),
        ] {
            let mut report = Report::default();
            check(&format!("0a1b2c/{number}/Clean/RELEASE/BoringSSL"), &mut report);
            assert_eq!(report.0[0].finding, expected);
            assert_eq!(report.0[0].level == Level::Problem, expected.contains("use"));
        }
    }
}
