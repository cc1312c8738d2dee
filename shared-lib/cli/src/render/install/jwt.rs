//! Makes sure that a `jwt_authn` filter tells Weir whose token it has verified.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use weir_core::config::Policy;

use super::{Installation, listeners::has_type};
use crate::{
    envoy::{any::type_url, http_filters::JwtAuthentication},
    files::read_text,
};

const FILTER: &str = "weir-jwt";

#[derive(clap::Args)]
#[group(id = "jwt")]
pub struct Args {
    /// For `jwt` tags where no `jwt_authn` filter exists: add one that verifies tokens with the keys
    /// in this file. A request with a bad token gets 401, and one with none passes.
    #[arg(long, value_name = "FILE", requires = "issuer")]
    jwks: Option<PathBuf>,
    /// The `iss` of those tokens.
    #[arg(long, requires = "jwks")]
    issuer: Option<String>,
    /// An `aud` that they must have. May be repeated. Default: any.
    #[arg(long, requires = "jwks")]
    audience: Vec<String>,
}

impl Installation<'_> {
    /// `filters` are those before Weir.
    pub(super) fn verify_jwts(&mut self, filters: &mut Vec<Value>, config: &Policy) -> Result<()> {
        if let Some(own) = self.args.jwt.filter(config)? {
            filters.retain(|filter| filter["name"] != FILTER);
            ensure!(
                !filters.iter().any(has_type::<JwtAuthentication>),
                "it has a `jwt_authn` filter of its own; change the keys there, and leave --jwks out"
            );
            filters.push(own);
        }
        if config.idempotency.is_empty() && !config.tags.values().any(|tag| tag.source.is_jwt()) {
            return Ok(());
        }
        let authn = filters.iter_mut().filter(|filter| has_type::<JwtAuthentication>(filter));
        let providers =
            authn.filter_map(|filter| filter["typed_config"].get_mut("providers")?.as_object_mut());
        for (name, provider) in
            providers.flatten().filter(|(_, provider)| provider["payload_in_metadata"].is_null())
        {
            provider["payload_in_metadata"] = config.jwt_payload.clone().into();
            self.note(format!("gave the `jwt_authn` provider {name} `payload_in_metadata`, so that Weir can tell its users apart"));
        }
        Ok(())
    }
}

impl Args {
    fn filter(&self, config: &Policy) -> Result<Option<Value>> {
        let Some(path) = &self.jwks else { return Ok(None) };
        let keys: Value =
            serde_json::from_str(&read_text(path)?).context("--jwks: expected JSON")?;
        ensure!(keys["keys"].get(0).is_some(), "--jwks: expected a JSON Web Key Set, with `keys`");
        let provider = json!({
            "issuer": self.issuer, "audiences": self.audience, "local_jwks": { "inline_string": keys.to_string() },
            "forward": true, "payload_in_metadata": config.jwt_payload,
        });
        let requirements = json!([{ "provider_name": "main" }, { "allow_missing": {} }]);
        let settings = json!({
            "@type": type_url::<JwtAuthentication>(),
            "providers": { "main": provider },
            "rules": [{ "match": { "prefix": "/" }, "requires": { "requires_any": { "requirements": requirements } } }],
        });
        Ok(Some(json!({ "name": FILTER, "typed_config": settings })))
    }
}
