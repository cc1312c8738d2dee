//! Reads a Redis URL, and connects to what it describes.

use std::time::Duration;

use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    Pipeline, RedisResult, TlsMode, Value,
    aio::{ConnectionLike, MultiplexedConnection},
    cluster::ClusterClientBuilder,
    cluster_async::ClusterConnection,
    io::tcp::TcpSettings,
    sentinel::{Sentinel, SentinelNodeConnectionInfo},
};

use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Topology {
    Standalone(Box<ConnectionInfo>),
    Sentinel { sentinels: Vec<ConnectionInfo>, master: String, login: Box<ConnectionInfo> },
    Cluster(Vec<ConnectionInfo>),
}

#[derive(Clone)]
pub enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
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
            return Some(Self::Standalone(Box::new(info(url)?)));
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
        Some(Self::Sentinel {
            sentinels: nodes(&sentinel_login)?,
            master: Some(master).filter(|name| !name.is_empty())?.to_owned(),
            login: Box::new(nodes(login)?.pop()?),
        })
    }

    pub async fn connect(&self) -> RedisResult<Connection> {
        let client = match self {
            Self::Standalone(info) => Client::open((**info).clone())?,
            Self::Sentinel { sentinels, master, login } => {
                let mut node = SentinelNodeConnectionInfo::default()
                    .set_redis_connection_info(login.redis_settings().clone());
                if matches!(login.addr(), ConnectionAddr::TcpTls { .. }) {
                    node = node.set_tls_mode(TlsMode::Secure);
                }
                let mut sentinel = Sentinel::build(sentinels.clone())?;
                let found = sentinel.async_master_for(master, Some(&node)).await?;
                let address = found.get_connection_info().addr().clone();
                Client::open((**login).clone().set_addr(address))?
            }
            Self::Cluster(nodes) => {
                // Enough retries to follow a slot that moves, and soon enough to be of use.
                // This client also resends after a broken socket, which can charge a limit twice.
                let cluster = ClusterClientBuilder::new(nodes.clone())
                    .connection_timeout(CONNECT_TIMEOUT)
                    .tcp_settings(TcpSettings::default().set_nodelay(true))
                    .retries(8)
                    .min_retry_wait(5)
                    .max_retry_wait(40);
                return Ok(Connection::Cluster(cluster.build()?.get_async_connection().await?));
            }
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(None);
        Ok(Connection::Single(client.get_multiplexed_async_connection_with_config(&config).await?))
    }
}

impl Connection {
    pub async fn command(&mut self, command: &Cmd) -> RedisResult<Value> {
        let reply = match self {
            Self::Single(connection) => connection.req_packed_command(command).await,
            Self::Cluster(connection) => connection.req_packed_command(command).await,
        };
        reply?.extract_error()
    }

    pub async fn pipeline(&mut self, pipeline: &Pipeline) -> RedisResult<Value> {
        match self {
            Self::Single(connection) => pipeline.query_async(connection).await,
            Self::Cluster(connection) => pipeline.query_async(connection).await,
        }
    }
}
