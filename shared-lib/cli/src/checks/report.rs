//! What the checks have found.

use std::collections::HashSet;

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

    /// A sidecar has the same filter in many chains.
    pub fn drop_repeats(&mut self) {
        let mut seen = HashSet::new();
        self.0.retain(|found| seen.insert(found.finding.clone()));
    }

    /// Makes a problem of each warning whose check had nothing to say before.
    pub fn escalate_since(&mut self, before: &Self) {
        let is_new = |found: &&mut Finding| before.0.iter().all(|old| old.check != found.check);
        let warnings = self.0.iter_mut().filter(|found| found.level == Level::Warning);
        warnings.filter(is_new).for_each(|found| found.level = Level::Problem);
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
