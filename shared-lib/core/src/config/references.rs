//! Checks that names exist and that settings fit together, and builds the [`Policy`].
//!
//! The larger functions are `#[inline]` so that they are optimised for size: see `filter/cold`.

use super::{
    ConfigError, ConnectionFact, IdSource, IdempotencyRule, Issuer, KeySource, Limit, LookupRule,
    Match, Name, NotFound, Policy, Protocol, RequestFact, Size, TagRule, TagSource, file,
    limit_checks, scalars::sort_names,
};
use crate::{SECOND, http::Pattern};

fn built_in_tag(name: &str) -> Option<TagSource> {
    Some(match name {
        "address" => TagSource::Connection(ConnectionFact::Address),
        "peer" => TagSource::Connection(ConnectionFact::Peer),
        "route" => TagSource::Connection(ConnectionFact::Route),
        "method" => TagSource::Request(RequestFact::Method),
        "path" => TagSource::Request(RequestFact::Path),
        _ => return None,
    })
}

/// Checks the config, and declares the built-in tags that it uses.
#[inline]
pub(super) fn resolve(mut config: file::Config) -> Result<Policy, ConfigError> {
    let written_lookups = std::mem::take(&mut config.lookups);
    config.limits.iter_mut().for_each(|limit| limit_checks::complete(limit, config.protocol));
    let mut checker = Checker { config: &config, built_in: Vec::new() };
    unique("limits", config.limits.iter().map(|it| (&it.name, &it.matches)).collect())?;
    unique("idempotency", config.idempotency.iter().map(|it| (&it.name, &it.matches)).collect())?;
    unique("lookups", written_lookups.iter().map(|it| (&it.name, &it.matches)).collect())?;
    let has_http_rules = !config.idempotency.is_empty() || !written_lookups.is_empty();
    let is_http = config.protocol == Protocol::Http;
    require(is_http || !has_http_rules, "protocol", "", "\"http\" for idempotency and lookups")?;
    checker.top_level()?;
    for (index, limit) in config.limits.iter().enumerate() {
        checker.limit(&format!("limits[{index}]"), limit)?;
    }
    for (index, rule) in config.idempotency.iter().enumerate() {
        checker.idempotency(&format!("idempotency[{index}]"), rule)?;
    }
    let mut lookups = Vec::new();
    for (index, rule) in written_lookups.into_iter().enumerate() {
        lookups.push(checker.lookup(&format!("lookups[{index}]"), rule)?);
    }
    for (name, source) in checker.built_in {
        config.tags.insert(name, TagRule::plain(source));
    }
    for rule in &mut config.idempotency {
        sort_names(&mut rule.caller);
        rule.credential.iter_mut().for_each(sort_names);
    }
    Ok(Policy {
        namespace: config.namespace,
        protocol: config.protocol,
        mqtt: config.mqtt,
        refusals: config.refusals,
        service: config.service,
        tags: config.tags,
        jwt_payload: config.jwt_payload,
        ipv6_prefix: config.ipv6_prefix,
        registry: config.registry,
        limits: config.limits,
        shard_by: config.shard_by,
        shards: config.shards,
        on_outage: config.on_outage,
        outage_share: config.outage_share,
        leases: config.leases,
        limit_headers: config.limit_headers,
        idempotency: config.idempotency,
        grpc_replay: config.grpc_replay,
        lookups,
        memory: config.memory,
    })
}

struct Checker<'a> {
    config: &'a file::Config,
    built_in: Vec<(Name, TagSource)>,
}

type Checked = Result<(), ConfigError>;

#[inline(never)]
fn require(holds: bool, at: &str, field: &str, expected: &str) -> Checked {
    if holds { Ok(()) } else { Err(error(at, field, expected)) }
}

fn error(at: &str, field: &str, expected: &str) -> ConfigError {
    ConfigError { path: [at, field].concat(), message: format!("expected {expected}") }
}

/// The index of the path segment that holds this parameter.
fn segment_of(parameter: &str, at: &str, matches: &Match) -> Result<usize, ConfigError> {
    let place_in = |pattern: &Pattern| {
        pattern.parameters().find_map(|(index, name)| (name == parameter).then_some(index))
    };
    let mut places = matches.paths().iter().map(place_in);
    places.next().flatten().filter(|&first| places.all(|it| it == Some(first))).ok_or_else(|| {
        let expected = format!(
            "a path with the parameter {{{parameter}}}, in the same place in each, or another `from`"
        );
        error(at, ".match.path", &expected)
    })
}

/// A limit on requests and one on MQTT packets may have one name, and then share their counts.
#[inline]
fn unique(list: &str, rules: Vec<(&Name, &Match)>) -> Checked {
    rules.iter().enumerate().try_for_each(|(index, (name, matches))| {
        let expected = format!("a name of its own, found `{name}` again");
        let is_same = |(other, its): &(&Name, &Match)| {
            other == name && its.mqtt.is_some() == matches.mqtt.is_some()
        };
        require(!rules.iter().take(index).any(is_same), list, &format!("[{index}].name"), &expected)
    })
}

fn body_size(size: Size, at: &str, field: &str) -> Checked {
    require(size.0 <= Size::MAX_BODY.0, at, field, "at most \"16MB\"")
}

impl Checker<'_> {
    #[inline]
    fn top_level(&mut self) -> Checked {
        let config = self.config;
        self.tags("shard_by", "", &config.shard_by)?;
        require(config.outage_share.of(1) > 0, "outage_share", "", "more than \"0%\"")?;
        require((1..=128).contains(&config.ipv6_prefix), "ipv6_prefix", "", "1 to 128")?;
        if let Some(service) = &config.service {
            require(!service.cluster.is_empty(), "service", ".cluster", "a cluster's name")?;
            let short = service.timeout.micros() <= 60 * SECOND;
            require(short, "service", ".timeout", "at most \"1m\"")?;
        }
        let is_short = config.mqtt.max_wait.micros() <= 60 * SECOND;
        require(is_short, "mqtt", ".max_wait", "at most \"1m\"")?;
        let has_registry = config.registry.is_some() || !config.mqtt.presence;
        require(has_registry, "mqtt", ".presence", "a top-level `registry` to report to")?;
        for origin in &config.refusals.allow_origins {
            let host = origin.split_once("://").map(|(_, host)| host);
            let is_origin = host.is_some_and(|host| !host.contains(['/', '*'])) || origin == "*";
            let expected = "\"*\", or origins such as \"https://app.example\" with no path";
            require(is_origin, "refusals", ".allow_origins", expected)?;
        }
        let from_registry = |rule: &TagRule| matches!(rule.source, TagSource::Registry(_));
        if let Some(registry) = &config.registry {
            self.needs_service("registry")?;
            self.tags("registry", "", [registry.tag()])?;
            let circular = config.tags.get(registry.tag()).is_some_and(from_registry);
            require(!circular, "registry", "", "a tag that is not itself from the registry")?;
            let source = config.tags.get(registry.tag()).map(|rule| &rule.source);
            let unstated = matches!(source, Some(TagSource::Jwt { issuer: Issuer::Unstated, .. }));
            let expected = "`issuer` beside `jwt`, or another issuer's client of the same id \
                            would get this one's device; with \"*\", ids are ISSUER#VALUE";
            require(!unstated, "tags.", registry.tag(), expected)?;
        }
        for (name, rule) in &config.tags {
            let at = format!("tags.{name}");
            let found = config.registry.is_some() || !from_registry(rule);
            require(found, &at, "", "a top-level `registry`, such as {\"client\": TAG}")?;
            let expected = "another name: `address` is the client's address";
            require(rule.source.is_address() || &**name != "address", &at, "", expected)?;
            let is_known = from_registry(rule)
                || rule.source.is_mqtt()
                || matches!(rule.source, TagSource::Connection(_) | TagSource::Metadata(_));
            let is_http = config.protocol == Protocol::Http;
            require(is_http || is_known, &at, "", "a source that an MQTT connection has")?;
            let can_forward = is_http && !rule.source.is_mqtt();
            require(can_forward || rule.forward.is_none(), &at, ".forward", "none on MQTT")?;
        }
        Ok(())
    }

    #[inline]
    fn limit(&mut self, at: &str, limit: &Limit) -> Checked {
        self.matches(at, &limit.matches)?;
        self.tags(at, ".per", &limit.per)?;
        self.tags(at, ".cost.tag", limit.cost.tag())?;
        if let Some((field, expected)) = limit_checks::fault(limit, self.config) {
            return Err(error(at, field, expected));
        }

        for name in &limit.replaces {
            let known = self.config.limits.iter().any(|other| other.name == *name);
            require(known, at, ".replaces", &format!("the name of a limit, found `{name}`"))?;
        }
        require(!self.replaces_itself(limit), at, ".replaces", "no circle of replacements")
    }

    #[inline]
    fn replaces_itself(&self, limit: &Limit) -> bool {
        let (mut reached, mut next) = (Vec::new(), Vec::from_iter(&limit.replaces));
        while let Some(name) = next.pop() {
            if !reached.contains(&name) {
                reached.push(name);
                let named = self.config.limits.iter().filter(|other| other.name == *name);
                next.extend(named.flat_map(|other| &other.replaces));
            }
        }
        reached.contains(&&limit.name)
    }

    #[inline]
    fn idempotency(&mut self, at: &str, rule: &IdempotencyRule) -> Checked {
        self.http_matches(at, &rule.matches)?;
        self.tags(at, ".caller", &rule.caller)?;
        require(!rule.caller.is_empty(), at, ".caller", "at least one tag")?;
        self.tags(at, ".credential", rule.credential.iter().flatten())?;
        if let Some(KeySource::Fields(fields)) = &rule.key {
            require(!fields.is_empty(), at, ".key.fields", "at least one field")?;
        }
        let statuses = rule.release_on.iter().all(|status| (300..600).contains(status));
        require(statuses, at, ".release_on", "HTTP statuses from 300 to 599")?;
        let codes = rule.release_on_grpc.iter().all(|code| (1..=16).contains(code));
        require(codes, at, ".release_on_grpc", "gRPC statuses from 1 to 16")?;
        if let Some(detach) = &rule.detach {
            let short = detach.timeout.micros() <= 3600 * SECOND;
            require(short, at, ".detach.timeout", "at most \"1h\"")?;
        }
        body_size(rule.max_body, at, ".max_body")?;
        body_size(rule.max_answer, at, ".max_answer")
    }

    #[inline]
    fn lookup(&mut self, at: &str, rule: file::LookupRule) -> Result<LookupRule, ConfigError> {
        self.needs_service(at)?;
        self.http_matches(at, &rule.matches)?;
        let from = match rule.from {
            file::IdSource::Path(name) => IdSource::Path(segment_of(&name, at, &rule.matches)?),
            file::IdSource::Query(name) => IdSource::Query(name),
            file::IdSource::Header(name) => IdSource::Header(name),
            file::IdSource::Protobuf(field) => IdSource::Protobuf(field),
        };
        let accept_stale_404 = rule.accept_stale_404;
        let rule = LookupRule {
            public: rule.public || rule.cache.as_ref().is_some_and(|cache| cache.public),
            name: rule.name,
            matches: rule.matches,
            id: rule.id,
            from,
            bloom: rule.bloom,
            cache_missing: rule.cache_missing,
            cache: rule.cache,
            not_found: rule.not_found,
            enforce: rule.enforce,
        };
        let useful = rule.bloom.is_some() || rule.caches();
        require(useful, at, "", "at least one of `bloom`, `cache_missing` and `cache`")?;
        let safe = rule.bloom.is_some() || rule.cache_missing.is_none() || accept_stale_404;
        let expected = "`bloom` beside it, or `\"accept_stale_404\": true`, since without a table \
                        behind it a new row may get 404";
        require(safe, at, ".cache_missing", expected)?;
        if let Some(NotFound { content_type, .. }) = &rule.not_found {
            let printable = content_type.bytes().all(|byte| (b' '..=b'~').contains(&byte));
            require(printable, at, ".not_found.content_type", "a media type")?;
        }
        if let Some(cache) = &rule.cache {
            body_size(cache.max_answer, at, ".cache.max_answer")?;
        }
        Ok(rule)
    }

    fn needs_service(&self, at: &str) -> Checked {
        require(self.config.service.is_some(), at, "", "a top-level `service`")
    }

    fn http_matches(&mut self, at: &str, matches: &Match) -> Checked {
        require(matches.mqtt.is_none(), at, ".match.mqtt", "that only in a limit")?;
        self.matches(at, matches)
    }

    #[inline]
    fn matches(&mut self, at: &str, matches: &Match) -> Checked {
        let is_address = |name: &Name| match self.config.tags.get(name) {
            Some(rule) => rule.source.is_address(),
            None => &**name == "address",
        };
        if let Some(text) = matches.non_address(&is_address) {
            let expected = format!("an address or a range of addresses, found {text:?}");
            require(false, at, ".match", &expected)?;
        }
        self.tags(at, ".match", matches.tag_names())
    }

    fn tags<'n>(
        &mut self,
        at: &str,
        field: &str,
        names: impl IntoIterator<Item = &'n Name>,
    ) -> Checked {
        for name in names.into_iter().filter(|name| !self.config.tags.contains_key(*name)) {
            let built_in = built_in_tag(name).map(|source| (name.clone(), source));
            let expected = format!("a tag that is declared in `tags`, found `{name}`");
            require(built_in.is_some(), at, field, &expected)?;
            self.built_in.extend(built_in);
        }
        Ok(())
    }
}
