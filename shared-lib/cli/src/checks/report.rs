//! What the checks have found.

use anyhow::{Result, ensure};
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

    /// For a command that writes configuration: prints the warnings, and fails on any problem.
    pub fn refuse_problems(&self) -> Result<()> {
        let at = |level| self.0.iter().filter(move |it| it.level == level).map(|it| &*it.finding);
        let problems = Vec::from_iter(at(Level::Problem));
        ensure!(problems.is_empty(), "{}", problems.join("\n"));
        at(Level::Warning).for_each(|finding| eprintln!("warning: {finding}"));
        Ok(())
    }
}

/// The result of one check: `None` if all is well.
pub type Fault = Option<(Level, String)>;
