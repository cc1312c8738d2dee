//! Which versions of Envoy can hold a request and give it back whole.

use super::{Level, Report};

/// For each minor version, the first patch that drops no chunk of a body that is resumed halfway.
/// The oldest is also the first with `allow_on_headers_stop_iteration`.
const FIRST_SOUND: [(u32, u32); 4] = [(36, 10), (37, 6), (38, 4), (39, 1)];

pub fn check(version: &str, report: &mut Report) {
    let number = version.split('/').nth(1).unwrap_or(version);
    let parts: Vec<u32> = number.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    let [1, minor, patch] = parts[..] else {
        return report.add(Level::Warning, "version", format!("unknown Envoy version {version:?}"));
    };
    let (oldest, its_patch) = FIRST_SOUND[0];
    let (level, finding) = match FIRST_SOUND.iter().find(|(own, _)| *own == minor) {
        Some((_, sound)) if patch < *sound => (
            Level::Problem,
            format!(" can drop part of a request body; use 1.{minor}.{sound} or later"),
        ),
        None if minor < oldest => {
            (Level::Problem, format!(" cannot hold a request; use 1.{oldest}.{its_patch} or later"))
        }
        _ => (Level::Ok, String::new()),
    };
    report.add(level, "version", format!("Envoy {number}{finding}"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_that_drop_body_chunks_or_lack_the_flag_are_named() {
        for (number, expected) in [
            ("1.35.12", "Envoy 1.35.12 cannot hold a request; use 1.36.10 or later"),
            ("1.36.9", "Envoy 1.36.9 can drop part of a request body; use 1.36.10 or later"),
            ("1.38.3-dev", "Envoy 1.38.3-dev can drop part of a request body; use 1.38.4 or later"),
            ("1.36.10", "Envoy 1.36.10"),
            ("1.40.0", "Envoy 1.40.0"),
        ] {
            let mut report = Report::default();
            check(&format!("0a1b2c/{number}/Clean/RELEASE/BoringSSL"), &mut report);
            assert_eq!(report.0[0].finding, expected);
            assert_eq!(report.0[0].level == Level::Problem, expected.contains("use"));
        }
    }
}
