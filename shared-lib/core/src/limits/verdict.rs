//! What limits say of a request.

use serde::{Deserialize, Serialize};

use crate::Micros;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wait {
    None,
    For(Micros),
    /// The cost is above the limit's whole size.
    Forever,
    /// There is room only if tokens that others hold come back, which may be at any moment. If they
    /// are all spent now, there is room after this long.
    Held(Micros),
}

/// One limit's decision on one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub wait: Wait,
    /// Tokens left after this request.
    pub remaining: u64,
    /// The time until all tokens that were spent are back.
    pub reset: Micros,
    /// The limit in force, which an override may have changed: `size` tokens over `span`.
    pub size: u64,
    pub span: Micros,
}

/// One for each charge. `None` for a limit that was not asked, because a sharded one had refused.
pub type Verdicts = Vec<Option<Verdict>>;

/// The decision of all of a request's limits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ruling {
    pub verdicts: Verdicts,
    /// How long an admitted request must wait before it goes on.
    pub turn: Micros,
    /// How many more such requests the asker may admit by itself.
    pub lease: u32,
}

impl From<Verdicts> for Ruling {
    fn from(verdicts: Verdicts) -> Self {
        Self { verdicts, ..Self::default() }
    }
}

impl Wait {
    pub fn micros(self) -> Micros {
        match self {
            Self::None => 0,
            Self::For(wait) | Self::Held(wait) => wait,
            Self::Forever => Micros::MAX,
        }
    }
}

impl Verdict {
    /// With its times that much shorter. `None` once all that it tells of is over.
    pub fn after(self, age: Micros) -> Option<Self> {
        let wait = match self.wait {
            Wait::For(wait) if wait > age => Wait::For(wait - age),
            Wait::Forever => Wait::Forever,
            _ => Wait::None,
        };
        let verdict = Self { wait, reset: self.reset.saturating_sub(age), ..self };
        (verdict.reset > 0 || verdict.refuses()).then_some(verdict)
    }

    /// Whatever becomes of the tokens that others hold.
    pub fn refuses_for_certain(&self) -> bool {
        matches!(self.wait, Wait::For(_) | Wait::Forever)
    }

    pub fn refuses(&self) -> bool {
        self.wait != Wait::None
    }
}
