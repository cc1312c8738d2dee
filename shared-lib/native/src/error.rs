//! What can go wrong. No message holds a password, a key or a body.

use deadpool::managed::PoolError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("Redis: {0}")]
    Redis(String),
    #[error("Postgres: {0}")]
    Postgres(String),
    #[error("Postgres is not configured: start the service with --postgres")]
    NoPostgres,
    /// A budget in bytes is used up. Nothing was changed.
    #[error("there is no room for this now: try again")]
    NoRoom,
    /// The request itself is at fault, so trying again will not help.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Redis(_) | Self::Postgres(_) | Self::NoRoom)
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::Invalid(message.to_string())
    }
}

impl From<redis::RedisError> for Error {
    fn from(error: redis::RedisError) -> Self {
        Self::Redis(error.to_string())
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        // Only the message: a server error's detail quotes the row.
        Self::Postgres(match (error.as_db_error(), std::error::Error::source(&error)) {
            (Some(server), _) => server.message().to_owned(),
            (None, Some(cause)) => format!("{error}: {cause}"),
            (None, None) => error.to_string(),
        })
    }
}

impl From<PoolError<tokio_postgres::Error>> for Error {
    fn from(error: PoolError<tokio_postgres::Error>) -> Self {
        match error {
            PoolError::Backend(error) => error.into(),
            other => Self::Postgres(other.to_string()),
        }
    }
}
