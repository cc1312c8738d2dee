//! How well a request fits a condition, given that applications read requests in different ways.

use std::ops::Not;

/// Three-valued logic: `min` is "and", and `max` is "or". A guard applies unless the fit is `No`.
/// An exemption applies only if it is `Surely`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    No,
    /// Some applications would say yes, and others no.
    Maybe,
    Surely,
}

impl Fit {
    pub fn of(surely: bool, maybe: impl FnOnce() -> bool) -> Self {
        if surely {
            Self::Surely
        } else if maybe() {
            Self::Maybe
        } else {
            Self::No
        }
    }

    #[must_use]
    pub fn and(self, other: impl FnOnce() -> Self) -> Self {
        if self == Self::No { self } else { self.min(other()) }
    }

    pub fn all(mut fits: impl Iterator<Item = Self>) -> Self {
        let and = |so_far: Self, fit: Self| Some(so_far.min(fit)).filter(|fit| fit.is_possible());
        fits.try_fold(Self::Surely, and).unwrap_or(Self::No)
    }

    pub fn any(fits: impl Iterator<Item = Self>) -> Self {
        fits.max().unwrap_or(Self::No)
    }

    /// Of several readings of one request, any of which the application may take.
    pub fn agreed(fits: impl Iterator<Item = Self>) -> Self {
        fits.reduce(|a, b| if a == b { a } else { Self::Maybe }).unwrap_or(Self::No)
    }

    pub fn is_possible(self) -> bool {
        self != Self::No
    }
}

impl From<bool> for Fit {
    fn from(surely: bool) -> Self {
        Self::of(surely, || false)
    }
}

impl Not for Fit {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::No => Self::Surely,
            Self::Maybe => Self::Maybe,
            Self::Surely => Self::No,
        }
    }
}
