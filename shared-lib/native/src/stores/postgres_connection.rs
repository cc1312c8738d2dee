//! Opens connections to Postgres, and ends the statements that are abandoned on them.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use deadpool::managed::{Manager, Metrics, RecycleError, RecycleResult};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};
use tokio_postgres::{AsyncMessage, Client, Config, Error, types::Type};

use super::postgres_tls::Connector;
use crate::Background;

/// A statement that failed has already ended, and needs no cancel request.
const CANCEL_AFTER: Duration = Duration::from_millis(100);
const CANCEL_EVERY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(3);

pub struct Connection {
    pub client: Client,
    backend_pid: i32,
    unreplicated: Arc<AtomicBool>,
    _socket: Background,
}

impl Connection {
    /// A commit whose wait for the synchronous standby is cancelled, by anyone, reports success with
    /// only a warning. A failover could still undo it.
    pub fn has_unreplicated_commit(&self) -> bool {
        self.unreplicated.load(Ordering::Acquire)
    }
}

pub struct Server {
    config: Config,
    connector: Connector,
    /// Held while the one connection outside the pool is open.
    spare: Mutex<()>,
}

impl Server {
    pub fn new(config: Config, connector: Connector) -> Self {
        Self { config, connector, spare: Mutex::default() }
    }

    /// Cancels what the connection is running, and returns once no backend is busy with it.
    pub async fn end_statement(&self, connection: &Connection) {
        let cancel = async {
            sleep(CANCEL_AFTER).await;
            loop {
                // A request that is lost, or that comes between two statements, is sent again.
                let token = connection.client.cancel_token();
                let _ = timeout(TIMEOUT, self.connector.cancel(token)).await;
                sleep(CANCEL_EVERY).await;
                if self.is_idle_or_gone(connection.backend_pid).await {
                    return;
                }
            }
        };
        tokio::select! {
            // The server answers in order, so this comes after the abandoned statement.
            _ = connection.client.batch_execute("") => {}
            () = cancel => {}
        }
    }

    /// Tells a backend that cannot be interrupted from one that a failover or a broken network has
    /// put out of reach. While no server answers, a new connection would be of no use either.
    async fn is_idle_or_gone(&self, backend_pid: i32) -> bool {
        let _spare = self.spare.lock().await;
        let sql = "select from pg_stat_activity \
            where pid = $1 and pid <> pg_backend_pid() and state = 'active'";
        let busy = async {
            self.create().await?.client.query_typed(sql, &[(&backend_pid, Type::INT4)]).await
        };
        matches!(timeout(TIMEOUT, busy).await, Ok(Ok(rows)) if rows.is_empty())
    }
}

impl Manager for Server {
    type Type = Connection;
    type Error = Error;

    async fn create(&self) -> Result<Connection, Error> {
        let (client, mut socket) = self.connector.connect(&self.config).await?;
        let unreplicated = Arc::new(AtomicBool::new(false));
        let warned = unreplicated.clone();
        let socket = Background::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| socket.poll_message(context)).await {
                // The warning has no code of its own, and its text is translated.
                if let AsyncMessage::Notice(notice) = message
                    && notice.routine() == Some("SyncRepWaitForLSN")
                {
                    warned.store(true, Ordering::Release);
                }
            }
        });
        let backend_pid = client.query_typed_one("select pg_backend_pid()", &[]).await?.get(0);
        Ok(Connection { client, backend_pid, unreplicated, _socket: socket })
    }

    async fn recycle(&self, connection: &mut Connection, _: &Metrics) -> RecycleResult<Error> {
        if connection.client.is_closed() || connection.has_unreplicated_commit() {
            return Err(RecycleError::message("the connection is spent"));
        }
        Ok(())
    }
}
