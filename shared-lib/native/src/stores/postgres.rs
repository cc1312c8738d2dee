//! A pool of Postgres connections that also works behind PgBouncer in transaction mode: it keeps
//! no session state and names no statement.

use std::{sync::Arc, time::Duration};

use deadpool::{
    Runtime,
    managed::{Object, Pool},
};
use tokio::{runtime::Handle, sync::Mutex};
use tokio_postgres::{
    Client, Row,
    types::{ToSql, Type},
};
use url::Url;

use super::{postgres_connection::Server, postgres_tls::Connector};
use crate::{Error, Result};

/// With the one that [`Server`] opens to look for a stuck backend, 12 connections.
const POOL_SIZE: usize = 11;
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Postgres {
    pool: Pool<Server>,
    /// Pings take turns, so that any number of them need one connection.
    ping_turn: Arc<Mutex<()>>,
    /// Whether Weir may make tables that a publication would send to subscribers.
    pub(super) allow_published: bool,
}

impl Postgres {
    /// With `sslmode=require`, `verify-ca` or `verify-full`, the server's certificate and name are
    /// verified, against `sslrootcert` if it is given. With `prefer` or no mode, TLS is used
    /// unverified when the server offers it. With `allow_published=true`, Weir makes its tables even in a
    /// database that publishes them.
    pub fn new(url: &str) -> Result<Self> {
        // The URL may hold a password, so errors do not quote it.
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::invalid(format!("expected postgres://USER[:PASSWORD]@HOST/DATABASE: {cause}"))
        };
        let mut url = Url::parse(url).map_err(|error| invalid(&error))?;
        let option =
            |name| url.query_pairs().find(|(key, _)| key == name).map(|(_, v)| v.into_owned());
        let (mode, roots) = (option("sslmode"), option("sslrootcert"));
        let allow_published = option("allow_published").map_or(Ok(false), |value| value.parse());
        let allow_published = allow_published
            .map_err(|_| Error::invalid("allow_published: expected true or false"))?;
        let others = url.query().unwrap_or_default().split('&');
        let own = ["sslmode=", "sslrootcert=", "allow_published="];
        let others = others.filter(|pair| !own.iter().any(|name| pair.starts_with(name)));
        let others = others.collect::<Vec<_>>().join("&");
        url.set_query(Some(others.as_str()).filter(|query| !query.is_empty()));

        let mut config: tokio_postgres::Config =
            url.as_str().parse().map_err(|error| invalid(&Error::from(error)))?;
        // The client needs a host name to start TLS, so `hostaddr` serves as one.
        if config.get_hosts().is_empty() {
            for address in config.get_hostaddrs().to_vec() {
                config.host(address.to_string());
            }
        }
        if config.get_application_name().is_none() {
            config.application_name("weir");
        }
        // A preload has no deadline, so it relies on keepalives to notice a vanished server.
        config.keepalives_idle(3 * TIMEOUT).keepalives_interval(TIMEOUT).keepalives_retries(3);

        let connector = Connector::new(&config, mode.as_deref(), roots)?;
        let pool = Pool::builder(Server::new(config, connector))
            .max_size(POOL_SIZE)
            .runtime(Runtime::Tokio1)
            .create_timeout(Some(TIMEOUT))
            .wait_timeout(Some(TIMEOUT));
        let pool = pool.build().map_err(Error::invalid)?;
        Ok(Self { pool, ping_turn: Arc::default(), allow_published })
    }

    pub async fn ping(&self) -> Result<()> {
        let _turn = self.ping_turn.lock().await;
        self.query("select", &[]).await.map(drop)
    }

    /// One statement in one round trip.
    pub(crate) async fn query(&self, sql: &str, parameters: &[&dyn Parameter]) -> Result<Vec<Row>> {
        let session = self.session().await?;
        let rows =
            tokio::time::timeout(TIMEOUT, session.query_typed(sql, &typed(parameters))).await;
        let Ok(rows) = rows else {
            // Drop the idle connections too: if the server is gone, each would time out in turn.
            self.pool.retain(|_, _| false);
            return Err(Error::postgres(format!("no answer within {TIMEOUT:?}")));
        };
        let rows = rows?;
        session.check_replicated()?;
        session.finish();
        Ok(rows)
    }

    pub(crate) async fn session(&self) -> Result<Session> {
        Ok(Session(Some(self.pool.get().await.map_err(crate::error::from_pool)?)))
    }
}

/// A connection that goes back to the pool only through [`Session::finish`]. One that failed or
/// was abandoned may be stuck, in a transaction, or attached to a demoted server.
pub(crate) struct Session(Option<Object<Server>>);

impl Session {
    /// Fails if a commit that reported success could still be undone by a failover.
    pub fn check_replicated(&self) -> Result<()> {
        let cancelled = || Error::postgres("the wait for the synchronous standby was cancelled");
        (!self.connection().has_unreplicated_commit()).ok_or_else(cancelled)
    }

    pub fn finish(mut self) {
        self.0 = None;
    }

    fn connection(&self) -> &Object<Server> {
        self.0.as_ref().expect("only `finish` and `drop` take the connection")
    }
}

impl std::ops::Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.connection().client
    }
}

impl Drop for Session {
    /// Closing the socket would not stop a backend that waits. So the connection keeps its place in
    /// the pool until its statement has ended.
    fn drop(&mut self) {
        let Some(connection) = self.0.take() else { return };
        match (Object::pool(&connection), Handle::try_current()) {
            (Some(pool), Ok(runtime)) => drop(runtime.spawn(async move {
                pool.manager().end_statement(&connection).await;
                drop(Object::take(connection));
            })),
            _ => drop(Object::take(connection)),
        }
    }
}

/// A value that knows its SQL type, which an unnamed statement must be told.
pub(crate) trait Parameter: ToSql + Sync {
    fn sql_type(&self) -> Type;
}

macro_rules! parameters {
    ($($rust:ty => $sql:ident),* $(,)?) => {$(
        impl Parameter for $rust {
            fn sql_type(&self) -> Type {
                Type::$sql
            }
        }
    )*};
}

parameters! {
    i32 => INT4,
    i64 => INT8,
    &str => TEXT,
    Option<&str> => TEXT,
    &[u8] => BYTEA,
    Vec<i64> => INT8_ARRAY,
    Vec<&str> => TEXT_ARRAY,
    Vec<&[u8]> => BYTEA_ARRAY,
    Vec<Option<&[u8]>> => BYTEA_ARRAY,
}

pub(crate) fn typed<'p>(parameters: &[&'p dyn Parameter]) -> Vec<(&'p (dyn ToSql + Sync), Type)> {
    parameters.iter().map(|&value| (value as &(dyn ToSql + Sync), value.sql_type())).collect()
}

/// Text as an SQL literal, whatever `standard_conforming_strings` is.
pub(crate) fn literal(text: &str) -> String {
    let escape = if text.contains('\\') { "E" } else { "" };
    format!("{escape}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}
