//! Who is calling, which operation they mean, and whether a repeat is the same request.

use std::borrow::Cow;

use super::{
    Canonical,
    body::sort_fields,
    credential::{Credential, Evidence, tag_parts},
};
use crate::{
    config::{IdempotencyRule, KeySource, Name, Percent, Policy, TagSource},
    digest::{Digest, Hasher},
    fit::Fit,
    http::{
        Request,
        encoding::{self, Decoded},
        form_fields,
        names::METHOD_OVERRIDES,
        sort_by_name, split_at,
    },
    refusal::{Reason, Refusal},
    tags::{Proxy, Tags, describe},
};

const KEY_HEADERS: [&str; 2] = ["idempotency-key", "x-idempotency-key"];
const MAX_KEY_BYTES: usize = 255;
const MAX_NOTE_PATH_BYTES: usize = 256;

/// With the same path and body, requests that differ in one of these ask for different things.
const MEANINGFUL_HEADERS: [&str; 18] = [
    "ce-id",
    "ce-source",
    "ce-subject",
    "ce-type",
    "content-language",
    "content-range",
    "destination",
    "if-match",
    "if-none-match",
    "if-unmodified-since",
    "overwrite",
    "soapaction",
    "stripe-account",
    "stripe-context",
    "upload-offset",
    "x-amz-target",
    "x-github-event",
    "x-shopify-topic",
];

/// The first rule that matches. Where the request's spelling leaves in doubt which that is, a rule
/// that guards every request goes before one that lets some pass.
pub fn rule_for<'c>(
    config: &'c Policy,
    request: &Request,
    tags: &Tags,
) -> Option<&'c IdempotencyRule> {
    let covers =
        |rule: &&IdempotencyRule| request.is_write() || rule.matches.names_method(request.method());
    let mut lenient = None;
    for rule in config.idempotency.iter().filter(covers) {
        let is_strict = rule.required && rule.enforce == Percent::default();
        match rule.matches.fit(request, tags) {
            Fit::No => {}
            _ if is_strict => return Some(rule),
            Fit::Maybe => lenient = lenient.or(Some(rule)),
            Fit::Surely => return lenient.or(Some(rule)),
        }
    }
    lenient
}

/// The owner of a space of keys.
pub struct Caller {
    pub digest: Digest,
    credential: Credential,
    /// The request and who made it, with no secret.
    description: String,
}

impl Caller {
    pub fn of(
        config: &Policy,
        rule: &IdempotencyRule,
        request: &Request,
        tags: &Tags,
        proxy: &impl Proxy,
    ) -> Result<Self, Refusal> {
        let find = |name: &Name| {
            let missing =
                || format!("The request does not say who is calling: it has no `{name}`.");
            let tag = tags.get(name).ok_or_else(|| Reason::MissingTag.because(missing()))?;
            tag.check().map(|()| tag)
        };
        let caller = &rule.caller.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        let identities = caller.iter().flat_map(|tag| tag_parts(tag));
        let (method, path) = (request.method(), shown_path(request, tags));
        let labels = describe(caller.iter().map(|tag| tag.label()));
        Ok(Self {
            digest: caller_digest(&config.namespace, identities),
            credential: Evidence { config, rule, request, tags, caller, proxy }.credential(),
            description: format!("{method} {path} by {labels}"),
        })
    }
}

fn caller_digest(namespace: &str, identities: impl Iterator<Item = impl AsRef<[u8]>>) -> Digest {
    Hasher::new("caller").part(namespace).list(identities).finish()
}

fn keys_of(caller: Digest) -> Hasher {
    Hasher::new("key").part(caller.0)
}

fn add_written_key(scoped: Hasher, text: &str) -> Hasher {
    scoped.part("header").part(text)
}

/// The key of a request that had `text` in its header. `caller` has the name, the issuer and the
/// value of each of the rule's `caller` tags, sorted by name.
pub fn written_key<'t>(
    namespace: &str,
    caller: impl Iterator<Item = [&'t str; 3]>,
    text: &str,
) -> Digest {
    add_written_key(keys_of(caller_digest(namespace, caller.flatten())), text).finish()
}

/// Without `;params`, where Java puts session ids, and with a secret tag's segment masked.
fn shown_path(request: &Request, tags: &Tags) -> String {
    let secret =
        tags.iter().filter(|tag| tag.rule.is_secret).find_map(|tag| match &tag.rule.source {
            TagSource::Path { pattern, place } => Some((tag.label().value, pattern, *place)),
            _ => None,
        });
    let path = match secret {
        None => split_at(request.raw_path(), b';').0.to_vec(),
        Some((mask, pattern, place)) => {
            let mut segments = pattern.respell(&request.path).unwrap_or_default();
            segments.iter_mut().skip(place).take(1).for_each(|secret| *secret = mask.as_bytes());
            [b"/", &segments.join(&b'/')[..]].concat()
        }
    };
    path.get(..MAX_NOTE_PATH_BYTES).unwrap_or(&path).escape_ascii().to_string()
}

/// The key in the request's headers, without quotes. `None` if there is none, or if the rule takes
/// its key from the body.
pub fn header_key(rule: &IdempotencyRule, request: &Request) -> Result<Option<String>, Refusal> {
    let names = match &rule.key {
        None => &KEY_HEADERS[..],
        Some(KeySource::Header(name)) => &[&**name],
        Some(KeySource::Fields(_) | KeySource::Body) => &[],
    };
    let mut keys = names.iter().flat_map(|name| request.headers.all(name)).map(unquote);
    let Some(first) = keys.next() else { return Ok(None) };
    let malformed = |detail: &str| Reason::MalformedKey.because(detail);
    if keys.any(|other| other != first) {
        return Err(malformed("The request has two different idempotency keys."));
    }
    let key = first.filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len()));
    key.map(Some).ok_or_else(|| {
        malformed("An idempotency key is 1 to 255 printable ASCII characters, quoted or not.")
    })
}

/// Reads a structured-field string (RFC 8941), or takes an unquoted value as it is.
fn unquote(value: &[u8]) -> Option<String> {
    let text = str::from_utf8(value.trim_ascii()).ok();
    let text = text.filter(|text| text.bytes().all(|byte| (b' '..=b'~').contains(&byte)))?;
    let Some(quoted) = text.strip_prefix('"') else { return Some(text.to_owned()) };
    let (mut letters, mut key) = (quoted.chars(), String::new());
    loop {
        match letters.next()? {
            '"' => return letters.next().is_none().then_some(key),
            '\\' => key.push(letters.next().filter(|letter| matches!(letter, '"' | '\\'))?),
            letter => key.push(letter),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Names the operation, within the namespace and the caller.
    pub key: Digest,
    /// Says whether a repeat is the same request.
    pub fingerprint: Digest,
    /// Says whether a repeat may see the answer.
    pub credential: Option<Digest>,
    /// Whether the answer may be stored. Not if a stranger could send the very same request.
    pub is_replayable: bool,
    /// The key as the client wrote it, if it came in a header.
    pub written_key: Option<String>,
    /// What an operator needs to find the request again.
    pub note: String,
}

impl Identity {
    /// A refusal for [`Reason::MissingKey`] means that the request has no key.
    pub fn of(
        rule: &IdempotencyRule,
        caller: &Caller,
        request: &Request,
        body: &[u8],
    ) -> Result<Self, Refusal> {
        let fields = match &rule.key {
            Some(KeySource::Fields(fields)) => fields.as_slice(),
            _ => &[],
        };
        let body = decoded(rule, request, body)?;
        let canonical = Canonical::of(request, &body, &rule.ignore, fields);
        let written_key = header_key(rule, request)?;

        let scoped = keys_of(caller.digest);
        let path = || {
            let respelled = rule.matches.paths().iter().find_map(|own| own.respell(&request.path));
            let resolved =
                || request.path.readings().take(1).flatten().map(Vec::as_slice).collect();
            respelled.unwrap_or_else(resolved)
        };
        let key = match (&rule.key, &written_key) {
            (_, Some(text)) => add_written_key(scoped, text),
            (Some(KeySource::Body), _) => {
                add_headers(canonical.add_to(scoped.part("body").list(path())), rule, request)
            }
            (Some(KeySource::Fields(_)), _) => {
                let values = fields.iter().zip(&canonical.fields).map(|(pointer, value)| {
                    let missing = || format!("The request body has no value at `{pointer}`.");
                    value.as_ref().ok_or_else(|| Reason::MissingKey.because(missing()))
                });
                scoped.part("fields").list(path()).list(values.collect::<Result<Vec<_>, _>>()?)
            }
            _ => return Err(Self::missing_header(rule)),
        };
        let key = key.finish();
        let credential = |parts: &Vec<Vec<u8>>| Hasher::new("credential").part(key.0).list(parts);
        let Credential { parts, is_anonymous } = &caller.credential;
        Ok(Self {
            key,
            fingerprint: add_headers(fingerprint(request, &canonical), rule, request).finish(),
            credential: parts.as_ref().map(|parts| credential(parts).finish()),
            is_replayable: written_key.is_some() || !is_anonymous,
            note: match &written_key {
                Some(key) => format!("{} with key {key}", caller.description),
                None => caller.description.clone(),
            },
            written_key,
        })
    }

    pub fn missing_header(rule: &IdempotencyRule) -> Refusal {
        let name = match &rule.key {
            Some(KeySource::Header(name)) => name,
            _ => "Idempotency-Key",
        };
        Reason::MissingKey.because(format!("This request needs an {name} header."))
    }
}

/// gzip writes the time into its header, so the same body compressed twice differs.
fn decoded<'b>(
    rule: &IdempotencyRule,
    request: &Request,
    body: &'b [u8],
) -> Result<Cow<'b, [u8]>, Refusal> {
    match encoding::decode(&request.headers, body, rule.max_body.0) {
        Decoded::Bytes(bytes) => Ok(bytes.into()),
        Decoded::Undecoded => Ok(body.into()),
        Decoded::TooLarge => Err(rule.body_too_large()),
    }
}

fn fingerprint(request: &Request, body: &Canonical) -> Hasher {
    let mut query: Vec<_> = form_fields(request.raw_query()).collect();
    sort_fields(&mut query);
    let head = Hasher::new("fingerprint")
        .part(request.method())
        .part(request.host())
        .list(request.path.literal())
        .list(query.iter().flat_map(|(name, value)| [name, value]));
    body.add_to(head)
}

/// Adds nothing to a request that has none of them, so that stored keys stay the same.
fn add_headers(hasher: Hasher, rule: &IdempotencyRule, request: &Request) -> Hasher {
    let mut meaningful: Vec<_> = (request.headers.iter())
        .filter(|(name, _)| {
            MEANINGFUL_HEADERS.contains(name)
                || METHOD_OVERRIDES.contains(name)
                || rule.headers.iter().any(|own| **own == **name)
        })
        .collect();
    sort_by_name(&mut meaningful);
    meaningful.into_iter().fold(hasher, |hasher, (name, value)| hasher.part(name).part(value))
}
