//! Who may call what. A filter's token opens one namespace, and admin calls need another token.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use axum::extract::FromRequestParts;
use http::{StatusCode, header::AUTHORIZATION, request::Parts};
use weir_core::{
    digest::{Digest, Hasher},
    http::grpc::is_mirror_proof,
    wire::TOKEN_HEADER,
};
use weir_native::Name;

use super::{Service, problem::Problem};
use crate::files::{read_text, secret};

const MIN_TOKEN_BYTES: usize = 16;

#[derive(clap::Args)]
#[group(id = "access")]
pub struct Args {
    /// A token that opens one namespace to filters and consumers. May be repeated.
    #[arg(long = "token", env = "WEIR_TOKENS", value_name = "NAMESPACE=TOKEN")]
    #[arg(value_delimiter = ',', hide_env_values = true)]
    tokens: Vec<String>,
    /// A directory, such as a mounted Secret, with each namespace's token in a file of its name.
    #[arg(long, env = "WEIR_TOKEN_DIR", value_name = "DIR")]
    token_dir: Option<PathBuf>,
    /// The token for admin calls: keys, devices, overrides and bloom sets.
    #[arg(long, env = "WEIR_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    admin_token: Option<String>,
}

pub struct Access {
    /// A namespace may have several, so that its token can be changed with no gap.
    tokens: Vec<(Name, String)>,
    /// By digest, so that the time a lookup takes tells nothing about a token.
    namespaces: HashMap<Digest, Name>,
    admin: Option<Digest>,
}

fn digest(token: &str) -> Digest {
    Hasher::new("token").part(token).finish()
}

fn validate_token(token: String, what: &str) -> Result<String> {
    let is_valid =
        token.len() >= MIN_TOKEN_BYTES && token.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        is_valid,
        "{what}: expected {MIN_TOKEN_BYTES} or more printable characters with no space"
    );
    Ok(token)
}

impl Access {
    pub fn new(args: &Args) -> Result<Self> {
        let mut tokens = Vec::new();
        for given in args.tokens.iter().filter(|given| !given.is_empty()) {
            let named =
                given.split_once('=').and_then(|(name, token)| Some((name.parse().ok()?, token)));
            let (namespace, token) = named.context("--token: expected NAMESPACE=TOKEN")?;
            tokens.push((namespace, validate_token(secret(token)?, "--token")?));
        }
        if let Some(directory) = &args.token_dir {
            for file in directory.read_dir().with_context(|| directory.display().to_string())? {
                let file = file?;
                // Kubernetes keeps its own entries here, with names that start with a dot.
                let Ok(namespace) = file.file_name().to_string_lossy().parse::<Name>() else {
                    continue;
                };
                for token in read_text(&file.path())?.split_whitespace() {
                    tokens.push((namespace.clone(), validate_token(token.to_owned(), &namespace)?));
                }
            }
            ensure!(!tokens.is_empty(), "--token-dir: {} holds no token", directory.display());
        }

        let mut namespaces = HashMap::new();
        for (namespace, token) in &tokens {
            let other = namespaces.insert(digest(token), namespace.clone());
            ensure!(other.is_none_or(|other| other == *namespace), "two namespaces share a token");
        }
        let admin = args
            .admin_token
            .as_deref()
            .map(|token| validate_token(secret(token)?, "--admin-token"));
        let admin = admin.transpose()?.map(|token| digest(&token));
        let shared = admin.is_some_and(|admin| namespaces.contains_key(&admin));
        ensure!(!shared, "--admin-token must differ from every namespace's token");
        Ok(Self { tokens, namespaces, admin })
    }

    /// With no token at all the service asks for none, and so stays on loopback.
    pub fn is_open(&self) -> bool {
        self.tokens.is_empty() && self.admin.is_none()
    }

    pub fn accepts_mirror(&self, namespace: &str, answer: &[u8], proof: &str) -> bool {
        let mut own = self.tokens.iter().filter(|(name, _)| **name == *namespace);
        // With no token, the filter keeps clients away from this call.
        self.is_open() || own.any(|(_, token)| is_mirror_proof(token, answer, proof))
    }

    fn token(parts: &Parts) -> Option<Digest> {
        let header = |name: &str| parts.headers.get(name)?.to_str().ok();
        let bearer = || header(AUTHORIZATION.as_str())?.strip_prefix("Bearer ");
        header(TOKEN_HEADER).or_else(bearer).map(digest)
    }
}

/// A caller whose token is known. It is checked before the body is read.
pub struct Client(Option<Name>);

impl Client {
    pub fn authorize(&self, namespace: &str) -> Result<Name, Problem> {
        let namespace: Name = namespace.parse().map_err(Problem::bad_request)?;
        match &self.0 {
            Some(own) if *own != namespace => {
                Err(Problem::new(StatusCode::FORBIDDEN, "this token is for another namespace"))
            }
            _ => Ok(namespace),
        }
    }
}

impl FromRequestParts<Arc<Service>> for Client {
    type Rejection = Problem;

    async fn from_request_parts(
        parts: &mut Parts,
        service: &Arc<Service>,
    ) -> Result<Self, Problem> {
        if service.access.is_open() {
            return Ok(Self(None));
        }
        let namespace =
            Access::token(parts).and_then(|token| service.access.namespaces.get(&token));
        let unknown = || {
            Problem::new(
                StatusCode::UNAUTHORIZED,
                "expected a namespace's token, which a filter takes from Envoy's WEIR_TOKEN",
            )
        };
        Ok(Self(Some(namespace.ok_or_else(unknown)?.clone())))
    }
}

pub struct Admin;

impl FromRequestParts<Arc<Service>> for Admin {
    type Rejection = Problem;

    async fn from_request_parts(
        parts: &mut Parts,
        service: &Arc<Service>,
    ) -> Result<Self, Problem> {
        let access = &service.access;
        let allowed =
            access.is_open() || access.admin.is_some() && access.admin == Access::token(parts);
        allowed
            .then_some(Self)
            .ok_or(Problem::new(StatusCode::UNAUTHORIZED, "expected the admin token"))
    }
}
