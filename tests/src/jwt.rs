//! Tokens that Envoy's `jwt_authn` filter accepts, from two issuers.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use ring::hmac;
use serde_json::{Value, json};

pub const ISSUER: &str = "https://issuer.example";
pub const OTHER_ISSUER: &str = "https://other.example";
const SECRET: &[u8] = b"a signing key that only these tests use";

/// From [`ISSUER`], unless the claims name another.
pub fn token(mut jwt_claims: Value) -> String {
    jwt_claims.as_object_mut().unwrap().entry("iss").or_insert(ISSUER.into());
    let signed = [json!({ "alg": "HS256" }), jwt_claims]
        .map(|part| BASE64.encode(part.to_string()))
        .join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET), signed.as_bytes());
    format!("{signed}.{}", BASE64.encode(signature))
}

pub fn keys() -> Value {
    json!({ "keys": [{ "kty": "oct", "alg": "HS256", "k": BASE64.encode(SECRET) }] })
}

/// As in Istio, a request may have no token, and all issuers share one payload key.
pub fn filter() -> Value {
    let provider = |issuer: &str| json!({ "issuer": issuer, "local_jwks": { "inline_string": keys().to_string() }, "payload_in_metadata": "payload", "clear_route_cache": true });
    let any = json!([{ "provider_name": "main" }, { "provider_name": "other" }, { "allow_missing_or_failed": {} }]);
    json!({
        "name": "envoy.filters.http.jwt_authn",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
            "providers": { "main": provider(ISSUER), "other": provider(OTHER_ISSUER) },
            "rules": [{ "match": { "prefix": "/" }, "requires": { "requires_any": { "requirements": any } } }],
        },
    })
}
