//! What the name of a header or a parameter says about its value. Names are in lower case.

/// Frameworks let these stand in for the request's method.
pub const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];

/// Inlined, each part is compared as a constant. `contains` would set up a search for each of them.
#[inline(always)]
fn has_part<const N: usize>(name: &str, parts: &[&str; N]) -> bool {
    let mut tails = (0..name.len()).filter_map(|start| name.as_bytes().get(start..));
    tails.any(|tail| parts.iter().any(|part| tail.starts_with(part.as_bytes())))
}

fn has_word(name: &str, is_wanted: impl FnMut(&str) -> bool) -> bool {
    name.split(['-', '_', '.']).any(is_wanted)
}

/// Whether a value is usually a secret.
pub fn is_credential(name: &str) -> bool {
    const PARTS: [&str; 20] = [
        "assertion",
        "auth",
        "bearer",
        "cookie",
        "credential",
        "hmac",
        "jwt",
        "licenc",
        "licens",
        "passcode",
        "passphrase",
        "passw",
        "secret",
        "sessid",
        "session",
        "signature",
        "subscription",
        "ticket",
        "token",
        "apikey",
    ];
    const WORDS: [&str; 10] =
        ["access", "cert", "keyid", "otp", "pass", "pin", "pwd", "sid", "sig", "sign"];
    !name.starts_with(':')
        && (has_part(name, &PARTS)
            || has_word(name, |word| word.ends_with("key") || WORDS.contains(&word)))
}

/// Whether a value usually says who is calling, or for whom.
pub fn is_identity(name: &str) -> bool {
    const PARTS: [&str; 20] = [
        "account",
        "app-id",
        "appid",
        "client-id",
        "clientid",
        "consumer",
        "customer",
        "device",
        "email",
        "identity",
        "login",
        "member",
        "merchant",
        "organi",
        "principal",
        "project",
        "subject",
        "tenant",
        "user",
        "workspace",
    ];
    has_part(name, &PARTS)
        || has_word(name, |word| matches!(word, "actor" | "org" | "owner" | "sub" | "uid"))
}

/// Whether a header is about one attempt, or about the way that it came.
pub fn is_per_attempt(name: &str) -> bool {
    const NAMES: [&str; 10] = [
        "b3",
        "baggage",
        "cf-connecting-ip",
        "cf-ray",
        "forwarded",
        "newrelic",
        "via",
        "x-envoy-external-address",
        "x-forwarded-for",
        "x-real-ip",
    ];
    const PARTS: [&str; 6] =
        ["correlation", "request-id", "requestid", "trace", "x-b3-", "x-datadog-"];
    const WORDS: [&str; 9] = [
        "attempt",
        "attempts",
        "date",
        "nonce",
        "retry",
        "start",
        "telemetry",
        "time",
        "timestamp",
    ];
    NAMES.contains(&name) || has_part(name, &PARTS) || has_word(name, |word| WORDS.contains(&word))
}

/// Whether a header is one that protocols, browsers and proxies add, and that names no user.
pub fn is_routine(name: &str) -> bool {
    const NAMES: [&str; 18] = [
        "cache-control",
        "connection",
        "dnt",
        "expect",
        "keep-alive",
        "origin",
        "pragma",
        "prefer",
        "priority",
        "referer",
        "te",
        "trailer",
        "transfer-encoding",
        "x-forwarded-host",
        "x-forwarded-port",
        "x-forwarded-proto",
        "x-forwarded-scheme",
        "x-requested-with",
    ];
    const PREFIXES: [&str; 8] =
        [":", "accept", "content-", "grpc-", "if-", "sec-", "x-envoy-", "x-weir-"];
    NAMES.contains(&name)
        || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || name.ends_with("-agent")
        || has_word(name, |word| word == "version")
}

/// Whether a response's header is about the document, so that a route gives at most a default for it.
pub fn describes_document(name: &str) -> bool {
    const NAMES: [&str; 8] =
        ["age", "cache-control", "date", "etag", "expires", "last-modified", "server", "vary"];
    NAMES.contains(&name) || name.starts_with("content-") || name.starts_with("x-envoy-")
}
