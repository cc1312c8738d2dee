//! Points out settings that are valid but probably not what was meant.

use super::{Config, Name, TagSource};

impl Config {
    /// One sentence for each finding, starting with its path.
    pub fn advice(&self) -> Vec<String> {
        let mut advice = Vec::new();
        for (index, limit) in self.limits.iter().enumerate() {
            for tag in limit.per.iter().filter(|tag| self.is_forgeable(tag)) {
                advice.push(format!(
                    "limits[{index}].per: a client can forge `{tag}`, to get a fresh quota or to \
                     spend another's; take it from a JWT claim or the mTLS peer"
                ));
            }
            let excepted = limit.matches.excepted_tag_names();
            for tag in excepted.into_iter().filter(|tag| self.is_forgeable(tag)) {
                advice.push(format!(
                    "limits[{index}].match.except: a client can forge `{tag}` to exempt itself"
                ));
            }
        }
        for (index, rule) in self.idempotency.iter().enumerate() {
            if self.service.is_none() {
                advice.push(format!(
                    "idempotency[{index}]: with no `service`, keys cannot be claimed, so keyed \
                     requests get 503 wherever the rule is enforced"
                ));
            } else if rule.detach.is_none() {
                advice.push(format!(
                    "idempotency[{index}]: without `detach`, a client that hangs up leaves its \
                     key's outcome unknown"
                ));
            }
        }
        advice
    }

    fn is_forgeable(&self, tag: &Name) -> bool {
        match self.tags.get(tag).map(|rule| &rule.source) {
            Some(TagSource::Jwt { .. } | TagSource::Connection(_)) | None => false,
            Some(TagSource::Registry(_)) => {
                self.registry.as_ref().is_some_and(|registry| self.is_forgeable(registry.tag()))
            }
            Some(_) => true,
        }
    }
}
