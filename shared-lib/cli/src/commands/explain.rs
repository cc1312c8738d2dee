//! `weir explain`.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use weir_core::{
    config::{ConnectionFact, CostSource, Policy, Protocol},
    http::{Headers, Request},
    idempotency::{Caller, Identity, rule_for},
    limits::{self, Work},
    lookups,
    mqtt::{Connect, Demand, PacketType, Version},
    tags::{Proxy, Tags, describe, metadata::JWT_NAMESPACE, registry::Device},
};

use crate::{
    files::{pair, read_config},
    output::{Output, format_duration},
};

#[derive(clap::Args)]
pub struct Args {
    /// The filter JSON.
    file: PathBuf,
    /// A path with its query, or a whole URL. For an MQTT packet, that of its WebSocket.
    #[arg(default_value = "/")]
    target: String,
    /// Explain an MQTT PUBLISH to this topic, with --data as its payload.
    #[arg(long, value_name = "TOPIC", group = "packet")]
    publish: Option<String>,
    /// Explain an MQTT SUBSCRIBE.
    #[arg(long, value_name = "FILTER", group = "packet")]
    subscribe: Option<String>,
    /// Explain an MQTT CONNECT.
    #[arg(long, group = "packet")]
    connect: bool,
    #[arg(long, requires = "packet", value_name = "ID")]
    client_id: Option<String>,
    #[arg(long, requires = "packet", value_name = "NAME")]
    username: Option<String>,
    /// Default: GET, or POST with --data.
    #[arg(long, short = 'X')]
    method: Option<String>,
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    headers: Vec<String>,
    /// The body, or `@FILE`.
    #[arg(long, short)]
    data: Option<String>,
    /// The claims of a verified JWT, with `iss`, as a JSON object.
    #[arg(long = "claims", value_name = "JSON", value_parser = object)]
    jwt_claims: Option<Map<String, Value>>,
    /// Envoy's dynamic metadata, as a JSON object with a member for each namespace.
    #[arg(long, value_name = "JSON", value_parser = object)]
    metadata: Option<Map<String, Value>>,
    /// The client's address.
    #[arg(long, default_value = "127.0.0.1")]
    address: String,
    /// The mTLS peer's URI SAN.
    #[arg(long)]
    peer: Option<String>,
    /// The Envoy route's name.
    #[arg(long)]
    route: Option<String>,
    /// What the registry would say, with `device` for the id. May be repeated.
    #[arg(long, value_name = "GROUP=VALUE", value_parser = pair)]
    registry: Vec<(String, String)>,
}

fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

/// What Envoy would know of the sample request.
struct Sample<'a> {
    args: &'a Args,
    metadata: Value,
}

impl<'a> Sample<'a> {
    fn new(args: &'a Args, config: &Policy) -> Self {
        let mut metadata = Value::Object(args.metadata.clone().unwrap_or_default());
        if let Some(jwt_claims) = &args.jwt_claims {
            metadata[JWT_NAMESPACE] = json!({ &config.jwt_payload: jwt_claims });
        }
        Self { args, metadata }
    }
}

impl Proxy for Sample<'_> {
    fn metadata(&self, path: &[&str]) -> Option<Value> {
        path.iter().try_fold(&self.metadata, |value, step| value.get(step)).cloned()
    }

    fn connection(&self, fact: ConnectionFact) -> Option<Vec<u8>> {
        let known = match fact {
            ConnectionFact::Address => Some(&self.args.address),
            ConnectionFact::Peer => self.args.peer.as_ref(),
            ConnectionFact::Route => self.args.route.as_ref(),
        };
        known.map(|text| text.clone().into())
    }
}

pub fn run(args: &Args, output: Output) -> Result<()> {
    let (config, _) = read_config(&args.file)?;
    let (request, body) = (request(args)?, body(args)?);
    let sample = Sample::new(args, &config);
    let mut tags = Tags::read(&config, &request, &sample);
    let (is_http, demand) = (config.protocol == Protocol::Http, demand(args, &body));
    ensure!(
        is_http || demand.is_some(),
        "expected --publish, --subscribe or --connect for an MQTT filter"
    );
    if let Some(demand) = demand {
        let [client_id, username] =
            [&args.client_id, &args.username].map(|it| it.clone().unwrap_or_default().into());
        tags.add_client(&config, &Connect { version: Version::V5, client_id, username });
        demand.topic.inspect(|topic| tags.add_topic(&config, topic));
    } else {
        tags.add_body(&config, &request, Ok(&body));
    }
    if let Some(question) = tags.registry_question(&config).filter(|_| !args.registry.is_empty()) {
        let mut groups = BTreeMap::from_iter(args.registry.iter().cloned());
        let id = groups.remove("device").unwrap_or_else(|| question.id().to_owned());
        let online = groups.remove("presence").as_deref() == Some("online");
        tags.add_device(&config, &Device { id, tags: groups, online });
    }

    tags.add_fallback_address(&config, &sample);

    let shown =
        |name: &weir_native::Name| (name.to_string(), tags.get(name).map(|tag| tag.label().value));
    let shown = BTreeMap::from_iter(config.tags.keys().map(shown));
    if let Some(demand) = demand {
        let limits =
            explain_limits(&config, Work::Packet(demand, is_http.then_some(&request)), &tags);
        return output.fields(&json!({ "tags": shown, "limits": limits }));
    }
    let lookup = lookups::rule_for(&config, &request, &tags).map(|rule| {
        let id =
            lookups::id_in_head(rule, &request).or_else(|| lookups::id_in_message(rule, &body));
        json!({ "rule": &*rule.name, "id": id, "bloom": rule.bloom.as_deref() })
    });
    output.fields(&json!({
        "tags": shown,
        "limits": explain_limits(&config, Work::Request(&request), &tags),
        "idempotency": explain_key(&sample, &config, &request, &tags, &body),
        "lookup": lookup,
    }))
}

/// Its length is that of a PUBLISH of QoS 0 with a short payload.
fn demand<'a>(args: &'a Args, payload: &[u8]) -> Option<Demand<'a>> {
    let (packet, topic) = match (&args.publish, &args.subscribe) {
        (Some(topic), _) => (PacketType::Publish, Some(&**topic)),
        (_, Some(filter)) => (PacketType::Subscribe, Some(&**filter)),
        _ => args.connect.then_some((PacketType::Connect, None))?,
    };
    Some(Demand { packet, topic, bytes: (4 + topic.map_or(0, str::len) + payload.len()) as u32 })
}

fn explain_limits<'c>(config: &'c Policy, work: Work, tags: &Tags<'c>) -> Vec<Value> {
    let mut selection = limits::select(config, work, tags);
    selection.label(tags);
    let charged = selection.charges.iter().map(|charge| {
        let mut shown = json!({
            "rule": charge.limit, "per": describe(&charge.subject), "quota": charge.quota.to_string(),
            "cost": charge.cost, "enforced": charge.enforced,
        });
        for (name, span) in [("ban", charge.ban), ("delay", charge.delay)].into_iter().filter(|(_, span)| *span > 0) {
            shown[name] = format_duration(span).into();
        }
        if let Some(settle) = config.settle_of(charge) {
            let statuses = settle.statuses.iter().map(|it| if it.len() > 1 { format!("{}xx", it.start() / 100) } else { it.start().to_string() });
            shown["settle"] = match &settle.cost {
                Some(CostSource::Header(name)) => json!({ "header": **name }),
                Some(CostSource::Json(pointer)) => json!({ "json": pointer.to_string() }),
                None => json!({}),
            };
            if !settle.statuses.is_empty() {
                shown["settle"]["statuses"] = statuses.collect();
            }
        }
        shown
    });
    let refused = selection.refusals.iter().map(|(limit, refusal, enforced)| {
        json!({ "rule": &*limit.name, "refused": refusal.detail, "enforced": enforced })
    });
    charged.chain(refused).collect()
}

fn explain_key(
    sample: &Sample,
    config: &Policy,
    request: &Request,
    tags: &Tags,
    body: &[u8],
) -> Option<Value> {
    let rule = rule_for(config, request, tags)?;
    let caller = Caller::of(config, rule, request, tags, sample);
    Some(match caller.and_then(|caller| Identity::of(rule, &caller, request, body)) {
        Ok(Identity { key, fingerprint, .. }) => {
            json!({ "rule": &*rule.name, "key": key.to_string(), "fingerprint": fingerprint.to_string() })
        }
        Err(refusal) => json!({ "rule": &*rule.name, refusal.reason.name(): refusal.detail }),
    })
}

fn request(args: &Args) -> Result<Request> {
    let target: http::Uri = args.target.parse().context("expected a path or a URL")?;
    let method = args.method.as_deref().unwrap_or(if args.data.is_some() { "POST" } else { "GET" });
    let mut headers = Headers::from_iter([
        (":method", method),
        (":authority", target.authority().map_or("localhost", |authority| authority.as_str())),
        (":path", target.path_and_query().map_or("/", |path| path.as_str())),
    ]);
    for header in &args.headers {
        let (name, value) = header.split_once(':').context("-H: expected NAME: VALUE")?;
        match name.trim().to_ascii_lowercase() {
            name if name == "host" => headers.set(":authority", value.trim()),
            name => headers.add(name, value.trim()),
        }
    }
    Ok(Request::new(headers, args.data.is_some()))
}

fn body(args: &Args) -> Result<Vec<u8>> {
    let data = args.data.as_deref().unwrap_or_default();
    match data.strip_prefix('@') {
        Some(path) => std::fs::read(path).with_context(|| format!("cannot read {path}")),
        None => Ok(data.into()),
    }
}
