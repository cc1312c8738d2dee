//! Points out settings that are valid but probably not what was meant.

use super::{IdempotencyRule, Issuer, Limit, Name, Policy, TagRule, TagSource};

impl Policy {
    /// One sentence for each finding, starting with its path.
    pub fn advice(&self) -> Vec<String> {
        let mut advice = Vec::new();
        for (index, limit) in self.limits.iter().enumerate() {
            advice.extend(self.on_limit(limit).map(|text| format!("limits[{index}]{text}")));
        }
        for (index, rule) in self.idempotency.iter().enumerate() {
            let findings = self.on_idempotency(rule).into_iter();
            advice.extend(findings.map(|text| format!("idempotency[{index}]{text}")));
        }
        for (index, rule) in self.lookups.iter().enumerate() {
            if rule.caches() && !rule.is_public() {
                advice.push(format!(
                    "lookups[{index}]: this caches nothing but answers that the application marks \
                     `public` or `s-maxage`; if they are the same for everybody, set \
                     `\"public\": true`"
                ));
            }
        }
        advice
    }

    fn on_limit(&self, limit: &Limit) -> impl Iterator<Item = String> {
        let counted =
            limit.per.iter().filter(|tag| self.is_forgeable(tag) && !self.names_target(tag));
        let counted = counted.map(|tag| {
            format!(
                ".per: a client can forge `{tag}`, to get a fresh quota or to spend another's; \
                 take it from a JWT claim or the mTLS peer"
            )
        });
        let exempting = if limit.replaces.is_empty() {
            limit.matches.excepted_tag_names()
        } else {
            limit.matches.tag_names()
        };
        let from_any_issuer = |tag: &&Name| {
            let source = self.tags.get(*tag).map(|rule| &rule.source);
            matches!(source, Some(TagSource::Jwt { issuer: Issuer::Unstated, .. }))
        };
        let unstated = exempting.into_iter().filter(from_any_issuer).map(|tag| {
            format!(".match: any trusted issuer's `{tag}` earns this exemption; give the tag an `issuer`")
        });
        let excepted = limit.matches.excepted_tag_names().into_iter();
        counted.chain(unstated).chain(
            excepted
                .filter(|tag| self.is_forgeable(tag))
                .map(|tag| format!(".match.except: a client can forge `{tag}` to exempt itself")),
        )
    }

    fn on_idempotency(&self, rule: &IdempotencyRule) -> Vec<String> {
        let mut advice = Vec::new();
        let caller = || rule.caller.iter().filter_map(|name| Some((name, self.tags.get(name)?)));
        for (name, tag) in caller() {
            if matches!(&tag.source, TagSource::Header(header) if &**header == "cookie") {
                advice.push(format!(
                    ".caller: `{name}` changes with any cookie, and a retry is then another \
                     caller's request; use a `cookie` tag"
                ));
            } else if !tag.is_secret && self.is_forgeable(name) {
                advice.push(format!(
                    ".caller: a client can forge `{name}` and use up another's keys, so only the \
                     credential guards a replay; take it from a JWT claim or a secret"
                ));
            }
        }
        if rule.credential.is_none() && caller().all(|(_, tag)| tag.source.is_shared()) {
            advice.push(
                ".caller: anybody behind the same address or gateway can pose as this caller; \
                 add a tag that names the user, or say in `credential` what proves one"
                    .to_owned(),
            );
        }
        if self.service.is_none() {
            advice.push(
                ": with no `service`, keys cannot be claimed, so keyed requests get 503 wherever \
                 the rule is enforced"
                    .to_owned(),
            );
        } else if rule.detach.is_none() {
            advice.push(
                ": without `detach`, a client that hangs up leaves its key's outcome unknown"
                    .to_owned(),
            );
        }
        advice
    }

    /// A limit on guesses at an account, or on publishes to a site, is meant to go by these.
    fn names_target(&self, tag: &Name) -> bool {
        let source = self.tags.get(tag).map(|rule| &rule.source);
        matches!(source, Some(TagSource::Body { .. } | TagSource::Topic(_)))
    }

    fn is_forgeable(&self, tag: &Name) -> bool {
        match self.tags.get(tag).map(|TagRule { source, .. }| source) {
            Some(TagSource::Jwt { .. } | TagSource::Metadata(_) | TagSource::Connection(_))
            | None => false,
            // The broker checks the one, and the other says what is asked for and not who asks.
            Some(TagSource::Mqtt(_) | TagSource::Request(_)) => false,
            Some(TagSource::Registry(_)) => {
                self.registry.as_ref().is_some_and(|registry| self.is_forgeable(registry.tag()))
            }
            Some(_) => true,
        }
    }
}
