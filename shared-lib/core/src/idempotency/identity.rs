//! Who is calling, which operation they mean, and whether a repeat is the same request.

use super::Canonical;
use crate::{
    config::{IdempotencyRule, KeySource},
    digest::{Digest, Hasher},
    http::{Request, form_fields},
    refusal::{Reason, Refusal},
    tags::{Proxy, Tags, describe},
};

const KEY_HEADERS: [&str; 2] = ["idempotency-key", "x-idempotency-key"];
const MAX_KEY_BYTES: usize = 255;
const MAX_NOTE_PATH_BYTES: usize = 256;

/// The owner of a space of keys.
pub struct Caller {
    pub digest: Digest,
    /// What else a replay needs, where the caller's tags prove nothing.
    credential: Option<Vec<Vec<u8>>>,
    description: String,
}

impl Caller {
    pub fn of(
        namespace: &str,
        rule: &IdempotencyRule,
        request: &Request,
        tags: &Tags,
        proxy: &impl Proxy,
    ) -> Result<Self, Refusal> {
        let find = |name: &crate::config::Name| {
            let missing =
                || format!("The request does not say who is calling: it has no `{name}`.");
            tags.get(name).ok_or_else(|| Reason::MissingTag.because(missing()))
        };
        let caller = rule.caller.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        let identities = caller.iter().flat_map(|tag| {
            let [issuer, value] = tag.identity();
            [tag.name.as_bytes(), issuer, value]
        });
        let verified = caller.iter().all(|tag| tag.rule.source.is_verified());
        let credential = || {
            let authorization = request.headers.all("authorization").map(Vec::from);
            authorization.chain([Vec::new()]).chain(proxy.principal()).collect()
        };
        Ok(Self {
            digest: Hasher::new("caller").part(namespace).list(identities).finish(),
            credential: (!verified).then(credential),
            description: describe(caller.iter().map(|tag| tag.label())),
        })
    }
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
        let canonical = Canonical::of(request, body, &rule.ignore, fields);
        let written_key = header_key(rule, request)?;

        let scoped = Hasher::new("key").part(caller.digest.0);
        let path = request.path.literal();
        let key = match (&rule.key, &written_key) {
            (_, Some(text)) => scoped.part("header").part(text),
            (Some(KeySource::Body), _) => canonical.add_to(scoped.part("body").list(path)),
            (Some(KeySource::Fields(_)), _) => {
                let values = fields.iter().zip(&canonical.fields).map(|(pointer, value)| {
                    let missing = || format!("The request body has no value at `{pointer}`.");
                    value.as_ref().ok_or_else(|| Reason::MissingKey.because(missing()))
                });
                scoped.part("fields").list(path).list(values.collect::<Result<Vec<_>, _>>()?)
            }
            _ => return Err(Self::missing_header(rule)),
        };
        let key = key.finish();
        let credential = |parts: &Vec<Vec<u8>>| Hasher::new("credential").part(key.0).list(parts);
        Ok(Self {
            key,
            fingerprint: fingerprint(request, &canonical),
            credential: caller.credential.as_ref().map(|parts| credential(parts).finish()),
            note: note(caller, request, written_key.as_deref()),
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

fn fingerprint(request: &Request, body: &Canonical) -> Digest {
    let mut query: Vec<_> = form_fields(request.raw_query()).collect();
    query.sort_by(|a, b| a.0.cmp(&b.0));
    let head = Hasher::new("fingerprint")
        .part(request.method())
        .part(request.host())
        .list(request.path.literal())
        .list(query.iter().flat_map(|(name, value)| [name, value]));
    body.add_to(head).finish()
}

fn note(caller: &Caller, request: &Request, written_key: Option<&str>) -> String {
    let path = request.raw_path();
    let path = path.get(..MAX_NOTE_PATH_BYTES).unwrap_or(path).escape_ascii();
    let note = format!("{} {path} by {}", request.method(), caller.description);
    match written_key {
        Some(key) => format!("{note} with key {key}"),
        None => note,
    }
}
