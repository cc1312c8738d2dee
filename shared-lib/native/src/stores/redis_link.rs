//! One shared connection to one Redis server, made again whenever it goes bad.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use redis::{
    Cmd, ErrorKind, Pipeline, RedisError, RedisResult, Value,
    aio::{ConnectionLike, MultiplexedConnection},
};

use super::redis_topology::Server;

const TIMEOUT: Duration = Duration::from_secs(3);

pub enum Request {
    Command(Cmd),
    Pipeline(Pipeline),
}

pub struct Link {
    server: Arc<Server>,
    connection: Mutex<Option<Connecting>>,
}

/// Everyone waits on the same attempt, so a slow one finishes however many are queued behind it.
type Connecting = Shared<BoxFuture<'static, RedisResult<MultiplexedConnection>>>;

impl Link {
    /// It connects on first use.
    pub fn new(server: Server) -> Self {
        Self { server: server.into(), connection: Mutex::default() }
    }

    /// A request that may have been applied is never sent again, and none is sent after `send_by`.
    pub async fn send(&self, request: &Request, send_by: Option<Instant>) -> RedisResult<Value> {
        let used = self.connect();
        let discard = || drop(self.current().take_if(|current| current.ptr_eq(&used)));
        let mut connection = used.clone().await.inspect_err(|_| discard())?;
        if send_by.is_some_and(|deadline| deadline <= Instant::now()) {
            return Err((ErrorKind::Client, "the deadline passed before the call was sent").into());
        }
        let reply = with_timeout(async {
            match request {
                Request::Command(command) => {
                    connection.req_packed_command(command).await?.extract_error()
                }
                Request::Pipeline(pipeline) => {
                    pipeline.query_async(&mut connection).await.map_err(first_error)
                }
            }
        });
        let reply = reply.await;
        if reply.as_ref().is_err_and(needs_reconnect) {
            discard();
        }
        reply
    }

    fn connect(&self) -> Connecting {
        let begin = || {
            let server = self.server.clone();
            async move { with_timeout(server.connect()).await }.boxed().shared()
        };
        self.current().get_or_insert_with(begin).clone()
    }

    fn current(&self) -> MutexGuard<'_, Option<Connecting>> {
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn with_timeout<T>(reply: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    let silent = |_| io::Error::other(format!("no answer within {TIMEOUT:?}"));
    tokio::time::timeout(TIMEOUT, reply).await.map_err(silent)?
}

/// A pipeline's list of errors has no code of its own to act on.
fn first_error(errors: RedisError) -> RedisError {
    let first = errors.clone().into_server_errors().and_then(|all| all.first().cloned());
    first.map_or(errors, |(_, error)| error.into())
}

/// After a failover the socket may stay open, but lead to a replica.
fn needs_reconnect(error: &RedisError) -> bool {
    error.is_io_error()
        || error.is_unrecoverable_error()
        || matches!(error.code(), Some("READONLY" | "MASTERDOWN" | "NOAUTH"))
}
