//! The filters that match topics.

use std::str::FromStr;

use crate::fit::Fit;

/// A filter such as `sites/+/#`, in which `{name}` is a `+` with a name.
#[derive(Clone, Debug)]
pub struct TopicFilter {
    /// `None` is any one level.
    levels: Vec<Option<String>>,
    is_open_ended: bool,
    parameters: Vec<usize>,
}

/// Without a prefix that only tells the broker how to deliver.
fn levels(topic: &str) -> impl Iterator<Item = &str> {
    let prefix = match topic.split_once('/') {
        Some(("$share" | "$delayed", _)) => 2,
        Some(("$queue" | "$exclusive", _)) => 1,
        _ => 0,
    };
    topic.split('/').skip(prefix)
}

impl TopicFilter {
    /// Of a topic, or of a subscription's filter. One that covers other topics too only may fit.
    pub fn fit(&self, topic: &str) -> Fit {
        // To some brokers a prefix is part of the topic.
        let has_prefix = topic.starts_with('$') && levels(topic).count() < topic.split('/').count();
        let (mut given, mut fit) =
            (levels(topic), if has_prefix { Fit::Maybe } else { Fit::Surely });
        for wanted in &self.levels {
            match (wanted, given.next()) {
                (_, None) => return Fit::No,
                (_, Some("#")) => return Fit::Maybe,
                (Some(_), Some("+")) => fit = Fit::Maybe,
                (Some(wanted), Some(level)) if wanted != level => return Fit::No,
                _ => {}
            }
        }
        match given.next().filter(|_| !self.is_open_ended) {
            None => fit,
            Some("#") => Fit::Maybe,
            Some(_) => Fit::No,
        }
    }

    pub fn parameter_count(&self) -> usize {
        self.parameters.len()
    }

    /// The level in the place of the first parameter.
    pub fn parameter<'t>(&self, topic: &'t str) -> Option<&'t str> {
        levels(topic).nth(*self.parameters.first()?).filter(|_| self.fit(topic).is_possible())
    }
}

impl FromStr for TopicFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut pieces = Vec::from_iter(levels(text));
        let is_open_ended = pieces.pop_if(|last| *last == "#").is_some();
        let mut filter = Self { levels: Vec::new(), is_open_ended, parameters: Vec::new() };
        for piece in pieces {
            let is_named = piece.len() > 2 && piece.starts_with('{') && piece.ends_with('}');
            let is_any = is_named || piece == "+";
            if text.is_empty() || !is_any && piece.contains(['+', '#', '*', '{', '}']) {
                return Err(format!(
                    "expected a topic filter, with `+` and `{{name}}` as whole levels and `#` only \
                     last, found {text:?}"
                ));
            }
            filter.parameters.extend(is_named.then_some(filter.levels.len()));
            filter.levels.push((!is_any).then(|| piece.to_owned()));
        }
        Ok(filter)
    }
}

#[cfg(test)]
mod tests {
    use super::{Fit::*, TopicFilter};

    #[test]
    fn a_subscription_that_covers_more_only_may_fit() {
        let filter: TopicFilter = "sites/{site}/temp/#".parse().unwrap();
        for (topic, fit) in [
            ("sites/a/temp", Surely),
            ("sites//temp/1/2", Surely),
            ("$share/group/sites/+/temp/#", Maybe),
            ("$delayed/10/sites/a/temp", Maybe),
            ("sites/a/+", Maybe),
            ("#", Maybe),
            ("sites/a", No),
            ("/sites/a/temp", No),
            ("+/a/door/#", No),
        ] {
            assert_eq!(filter.fit(topic), fit, "{topic}");
        }
        assert_eq!(filter.parameter("$queue/sites/a/temp"), Some("a"));
        assert!(["", "a/#/b", "a+", "a/*"].iter().all(|it| it.parse::<TopicFilter>().is_err()));
    }
}
