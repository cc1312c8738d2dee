//! What a retry must repeat before it may see the first request's answer.

use serde_json::Value;

use crate::{
    config::{ConnectionFact, IdempotencyRule, KeySource, Policy, TagSource},
    http::{Request, form_fields, names, split_at, split_unquoted},
    tags::{Proxy, Tag, Tags, metadata::JWT_NAMESPACE},
};

const CERTIFICATE_HEADER: &str = "x-forwarded-client-cert";

/// JWT claims that differ between two tokens of one user, or that all of an issuer's tokens share.
const IMPERSONAL_JWT_CLAIMS: [&str; 14] = [
    "at_hash",
    "aud",
    "auth_time",
    "c_hash",
    "exp",
    "iat",
    "iss",
    "jti",
    "nbf",
    "nonce",
    "orig_iat",
    "origin_jti",
    "session_state",
    "sid",
];

type Parts = Vec<Vec<u8>>;

pub struct Credential {
    /// To be hashed. `None` where the caller's own tags prove enough.
    pub parts: Option<Parts>,
    /// Nothing in the request tells its sender from others behind the same address or gateway.
    pub is_anonymous: bool,
}

/// Something in the request, besides `Authorization` and a JWT, that may say who sent it.
#[derive(PartialEq)]
struct Other {
    kind: &'static str,
    name: Vec<u8>,
    value: Vec<u8>,
}

impl Other {
    /// Everybody behind a gateway has its certificate, and may have a CDN's header or a consent
    /// cookie. A retry must repeat those too, but they do not tell users apart.
    fn names_a_user(&self) -> bool {
        const RANDOM_FROM_BYTES: usize = 24;
        let name = String::from_utf8_lossy(&self.name).to_ascii_lowercase();
        let name_suggests_user = names::is_credential(&name) || names::is_identity(&name);
        match self.kind {
            "certificate" => false,
            "header" => name_suggests_user,
            "cookie" => {
                !name.contains("consent")
                    && (name_suggests_user || self.value.len() >= RANDOM_FROM_BYTES)
            }
            _ => true,
        }
    }
}

/// Where credentials are looked for.
pub struct Evidence<'a, P> {
    pub config: &'a Policy,
    pub rule: &'a IdempotencyRule,
    pub request: &'a Request,
    pub tags: &'a Tags<'a>,
    pub caller: &'a [&'a Tag<'a>],
    pub proxy: &'a P,
}

impl<P: Proxy> Evidence<'_, P> {
    pub fn credential(&self) -> Credential {
        let is_verified = self.caller_is(|source| source.is_jwt() || is_peer(source));
        let by_token = is_verified && !self.caller_is(is_peer);
        if let Some(parts) = self.named_tags().or_else(|| by_token.then(|| self.subject())) {
            return Credential {
                parts: Some(parts).filter(|it| !it.is_empty()),
                is_anonymous: false,
            };
        }

        // Stored credentials end after the issuer and subject, so all else is added only if present.
        let mut parts: Parts = self.request.headers.all("authorization").map(Vec::from).collect();
        parts.push(Vec::new());
        self.add_tokens(&mut parts);
        let others = self.others(parts.len() > 1);
        let names_a_user = parts.len() > 1 || others.iter().any(Other::names_a_user);
        parts.extend(others.into_iter().flat_map(|it| [it.kind.into(), it.name, it.value]));
        let found_none = parts.len() == 1;
        Credential {
            is_anonymous: !names_a_user && self.caller_is(TagSource::is_shared),
            parts: (!(found_none && is_verified)).then_some(parts),
        }
    }

    fn caller_is(&self, holds: impl Fn(&TagSource) -> bool) -> bool {
        self.caller.iter().all(|tag| holds(&tag.rule.source))
    }

    fn caller_has(&self, holds: impl Fn(&TagSource) -> bool) -> bool {
        !self.caller_is(|source| !holds(source))
    }

    /// `None` unless the rule names tags and the request has one value for each: a user who logs in some
    /// other way must not pass for all others who do.
    fn named_tags(&self) -> Option<Parts> {
        let tags = self
            .rule
            .credential
            .as_ref()?
            .iter()
            .map(|name| self.tags.get(name).filter(|tag| tag.check().is_ok()));
        Some(tags.collect::<Option<Vec<_>>>()?.into_iter().flat_map(tag_parts).collect())
    }

    /// What the verified token says of its user beyond the caller's tags. It survives a refresh.
    fn subject(&self) -> Parts {
        let in_caller = |name: &str| {
            self.caller_has(
                |it| matches!(it, TagSource::Jwt { jwt_claim, .. } if jwt_claim == &[name]),
            )
        };
        if in_caller("sub") {
            return Parts::new();
        }
        let jwt_claims = self.proxy.metadata(&[JWT_NAMESPACE, &self.config.jwt_payload]);
        personal_jwt_claims(&jwt_claims.unwrap_or_default(), in_caller)
    }

    /// Envoy removes a token that it verified, so its JWT claims may be all that is left of it.
    fn add_tokens(&self, parts: &mut Parts) {
        let Some(Value::Object(tokens)) = self.proxy.metadata(&[JWT_NAMESPACE]) else { return };
        for jwt_claims in tokens.values() {
            let jwt_claim = |name| jwt_claims.get(name).and_then(Value::as_str).map(Vec::from);
            parts.extend(["iss", "sub"].map(|name| jwt_claim(name).unwrap_or_default()));
            if jwt_claim("sub").is_none() {
                parts.extend(personal_jwt_claims(jwt_claims, |_| false));
            }
        }
    }

    fn others(&self, has_token: bool) -> Vec<Other> {
        let mut found = Vec::new();
        let mut add = |kind, name: &[u8], value: &[u8]| {
            found.push(Other { kind, name: name.into(), value: value.into() });
        };
        // A filter that removes a token tells the application of its user in a header of any name.
        let first_added = self.request.first_header_from_filters();
        for (place, (name, value)) in self.request.headers.iter().enumerate() {
            if self.binds_header(name, !has_token && place >= first_added) {
                add("header", name.as_bytes(), value);
            }
        }
        self.request.cookies().for_each(|(name, value)| add("cookie", name, value));
        for (name, value) in form_fields(self.request.raw_query()) {
            let text = String::from_utf8_lossy(&name);
            let in_caller =
                self.caller_has(|it| matches!(it, TagSource::Query(own) if *own == text));
            if !in_caller && names::is_credential(&text.to_ascii_lowercase()) {
                add("parameter", &name, &value);
            }
        }
        let in_caller = |tag: &Tag| self.caller.iter().any(|own| own.name == tag.name);
        // The application is told a forwarded tag, and may take it for the user.
        let is_forwarded = |tag: &Tag| {
            tag.rule.forward.is_some() && matches!(tag.rule.source, TagSource::Metadata(_))
        };
        for tag in self
            .tags
            .iter()
            .filter(|tag| (tag.rule.is_secret || is_forwarded(tag)) && !in_caller(tag))
        {
            add("tag", tag.name.as_bytes(), &tag.identity().join(&0));
        }
        // An authorisation filter may have removed the log-in, and left only whose it was.
        let metadata = self.proxy.metadata(&[]).unwrap_or_default();
        for (namespace, fields) in members(&metadata).filter(|(name, _)| *name != JWT_NAMESPACE) {
            for (name, value) in members(fields).filter(|(name, _)| names_a_caller(name)) {
                add(
                    "metadata",
                    [namespace, ":", name].concat().as_bytes(),
                    value.to_string().as_bytes(),
                );
            }
        }
        let certificate = self.proxy.certificate();
        let forwarded = self.request.headers.members(CERTIFICATE_HEADER).map(forwarded_identity);
        let own = certificate.clone().filter(|_| self.caller_has(is_peer));
        for identity in certificate.into_iter().chain(forwarded) {
            if Some(&identity) != own.as_ref() {
                add("certificate", &identity, &[]);
            }
        }

        found.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
        found.dedup();
        found
    }

    /// Where the caller's tags name no user, any header that is not known to be harmless may.
    fn binds_header(&self, name: &str, may_replace_token: bool) -> bool {
        let is_this_header =
            |source: &TagSource| matches!(source, TagSource::Header(own) if **own == *name);
        let is_forwarded = |tag: &Tag| tag.rule.forward.as_deref() == Some(name);
        let bound_otherwise = || {
            matches!(name, "authorization" | "cookie" | CERTIFICATE_HEADER)
                || name.contains("idempoten")
                || matches!(&self.rule.key, Some(KeySource::Header(key)) if **key == *name)
                || self.caller_has(is_this_header)
                || self.tags.iter().any(is_forwarded)
        };
        let may_name_a_user = || {
            may_replace_token || names::is_identity(name) || self.caller_is(TagSource::is_shared)
        };
        !bound_otherwise()
            && (names::is_credential(name)
                || !names::is_routine(name) && !names::is_per_attempt(name) && may_name_a_user())
    }
}

fn members(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    object.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value))
}

fn names_a_caller(field: &str) -> bool {
    let field = field.to_ascii_lowercase();
    names::is_identity(&field) && !names::is_per_attempt(&field)
}

fn is_peer(source: &TagSource) -> bool {
    matches!(source, TagSource::Connection(ConnectionFact::Peer))
}

pub(super) fn tag_parts(tag: &Tag) -> [Vec<u8>; 3] {
    let [issuer, value] = tag.identity();
    [tag.name.as_bytes(), issuer, value].map(Vec::from)
}

/// The subject or, in a token that has none, every JWT claim that may stand for one.
fn personal_jwt_claims(jwt_claims: &Value, is_known: impl Fn(&str) -> bool) -> Parts {
    let has_subject = jwt_claims.get("sub").is_some();
    let is_personal = |name: &str| {
        if has_subject {
            name == "sub"
        } else {
            !IMPERSONAL_JWT_CLAIMS.contains(&name) && !is_known(name)
        }
    };
    let personal =
        jwt_claims.as_object().into_iter().flatten().filter(|(name, _)| is_personal(name));
    personal.flat_map(|(name, value)| [name.clone().into(), value.to_string().into()]).collect()
}

/// Of one element of `x-forwarded-client-cert`. Its hash changes when the certificate is renewed,
/// so it counts only where there is no name.
fn forwarded_identity(element: &[u8]) -> Vec<u8> {
    let field = |wanted: &&str| {
        let mut fields = split_unquoted(element, b';').map(|field| split_at(field, b'='));
        fields.find(|(name, value)| {
            name.eq_ignore_ascii_case(wanted.as_bytes()) && !matches!(*value, b"" | b"\"\"")
        })
    };
    ["uri", "subject", "dns", "hash"].iter().find_map(field).map_or(element, |(_, it)| it).to_vec()
}
