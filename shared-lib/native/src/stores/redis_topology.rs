//! Reads a Redis URL, and connects to what it describes.

use std::time::Duration;

use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisResult,
    TlsMode,
    aio::MultiplexedConnection,
    io::tcp::TcpSettings,
    sentinel::{Sentinel, SentinelNodeConnectionInfo},
};

use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Topology {
    Single(Server),
    /// Never empty.
    Cluster(Vec<ConnectionInfo>),
}

/// How to find one server.
#[derive(Clone)]
pub enum Server {
    Fixed(Box<ConnectionInfo>),
    Sentinel { sentinels: Vec<ConnectionInfo>, master: String, login: Box<ConnectionInfo> },
}

impl Topology {
    pub fn parse(url: &str) -> Result<Self> {
        // The URL may hold a password, so the error does not quote it.
        Self::try_parse(url).ok_or_else(|| {
            Error::invalid(
                "expected a Redis URL: redis://[USER:PASSWORD@]HOST[:PORT][/DB], \
                 redis+cluster://HOST:PORT,… or redis+sentinel://HOST:PORT,…/MASTER \
                 (rediss for TLS)",
            )
        })
    }

    fn try_parse(url: &str) -> Option<Self> {
        let info = |url: &str| {
            let info = url.into_connection_info().ok()?;
            Some(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
        };
        let (scheme, rest) = url.split_once("://")?;
        let Some((scheme, kind @ ("cluster" | "sentinel"))) = scheme.split_once('+') else {
            return Some(Self::Single(Server::Fixed(Box::new(info(url)?))));
        };
        let (login, rest) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, master) = rest.split_once('/').unwrap_or((rest, ""));
        let nodes = |login: &str| -> Option<Vec<_>> {
            hosts.split(',').map(|host| info(&format!("{scheme}://{login}{host}"))).collect()
        };
        if kind == "cluster" {
            return Some(Self::Cluster(nodes(login)?));
        }
        let sentinel_login = match query {
            "" => String::new(),
            query => format!("{}@", query.strip_prefix("sentinel_login=")?),
        };
        Some(Self::Single(Server::Sentinel {
            sentinels: nodes(&sentinel_login)?,
            master: Some(master).filter(|name| !name.is_empty())?.to_owned(),
            login: Box::new(nodes(login)?.pop()?),
        }))
    }
}

impl Server {
    pub async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let is_tls = |info: &ConnectionInfo| matches!(info.addr(), ConnectionAddr::TcpTls { .. });
        let (Self::Fixed(login) | Self::Sentinel { login, .. }) = self;
        if is_tls(login) {
            super::ensure_default_tls_provider();
        }
        let client = match self {
            Self::Fixed(info) => Client::open((**info).clone())?,
            Self::Sentinel { sentinels, master, login } => {
                let mut node = SentinelNodeConnectionInfo::default()
                    .set_redis_connection_info(login.redis_settings().clone());
                if is_tls(login) {
                    node = node.set_tls_mode(TlsMode::Secure);
                }
                let mut sentinel = Sentinel::build(sentinels.clone())?;
                let found = sentinel.async_master_for(master, Some(&node)).await?;
                let address = found.get_connection_info().addr().clone();
                Client::open((**login).clone().set_addr(address))?
            }
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(None);
        client.get_multiplexed_async_connection_with_config(&config).await
    }
}
