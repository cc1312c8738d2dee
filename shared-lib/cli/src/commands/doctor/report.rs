//! What doctor has found.

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// It may be deliberate.
    Warning,
    Problem,
}

#[derive(Serialize)]
pub struct Finding {
    pub level: Level,
    /// The same word every time, for scripts.
    check: &'static str,
    pub finding: String,
}

#[derive(Default)]
pub struct Report(pub Vec<Finding>);

impl Report {
    pub fn add(&mut self, level: Level, check: &'static str, finding: impl Into<String>) {
        self.0.push(Finding { level, check, finding: finding.into() });
    }
}

/// The result of one check: `None` if all is well.
pub type Fault = Option<(Level, String)>;
