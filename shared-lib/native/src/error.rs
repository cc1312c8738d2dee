//! What can go wrong.

#![deny(missing_docs)]

use std::{error, fmt, io, sync::Arc};

use deadpool::managed::PoolError;

/// The result of a call to Weir.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// Its message is complete, and holds no password, key or payload. Its
/// [`source`](error::Error::source) is the store client's own error, which may quote a row.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    /// The store that it came from, if any.
    store: Option<&'static str>,
    message: Box<str>,
    source: Option<Arc<dyn error::Error + Send + Sync>>,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong.
    Invalid,
    /// The call needs a store that Weir was not given.
    NotConfigured,
    /// There is no such key or bloom.
    NotFound,
    /// The ticket no longer holds its claim: it was released or resolved, or another attempt has
    /// taken the message over. Nothing was changed.
    Superseded,
    /// A store has refused, and will again until something is changed: a wrong password, a missing
    /// grant, a table that does not exist.
    Refused,
    /// A store did not answer. The call may have been applied.
    Unavailable,
    /// A budget of memory is used up. Nothing was changed.
    NoRoom,
}

const REDIS: &str = "Redis";
const POSTGRES: &str = "Postgres";

impl Error {
    /// An error with no source.
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, store: None, message: message.to_string().into(), source: None }
    }

    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::NoRoom)
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn not_configured(store: &str) -> Self {
        Self::new(ErrorKind::NotConfigured, format!("this needs {store}, which is not configured"))
    }

    pub(crate) fn no_room() -> Self {
        ErrorKind::NoRoom.into()
    }

    pub(crate) fn redis(message: impl ToString) -> Self {
        Self { store: Some(REDIS), ..Self::new(ErrorKind::Unavailable, message) }
    }

    pub(crate) fn postgres(message: impl ToString) -> Self {
        Self { store: Some(POSTGRES), ..Self::new(ErrorKind::Unavailable, message) }
    }

    /// The same error, which trying again will not mend.
    pub(crate) fn lasting(self) -> Self {
        Self { kind: ErrorKind::Refused, ..self }
    }

    pub(crate) fn during(self, work: &str) -> Self {
        Self { message: format!("{work}: {}", self.message).into(), ..self }
    }

    pub(crate) fn is_from_redis(&self) -> bool {
        self.store == Some(REDIS)
    }

    pub(crate) fn is_redis_code(&self, code: &str) -> bool {
        self.is_from_redis() && self.message.contains(code)
    }

    fn caused_by(self, source: impl error::Error + Send + Sync + 'static, lasts: bool) -> Self {
        Self { source: Some(Arc::new(source)), ..if lasts { self.lasting() } else { self } }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.map_or(Ok(()), |store| write!(f, "{store}: "))?;
        f.write_str(&self.message)
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// Errors are equal if their kinds and messages are.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, self.store, &self.message) == (other.kind, other.store, &other.message)
    }
}

impl Eq for Error {}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        let message = match kind {
            ErrorKind::Invalid => "an argument is wrong",
            ErrorKind::NotConfigured => "a store is not configured",
            ErrorKind::NotFound => "there is no such key",
            ErrorKind::Superseded => "this ticket no longer holds its claim",
            ErrorKind::Refused => "a store has refused",
            ErrorKind::Unavailable => "a store did not answer",
            ErrorKind::NoRoom => "there is no room for this now: try again",
        };
        Self::new(kind, message)
    }
}

impl From<redis::RedisError> for Error {
    fn from(error: redis::RedisError) -> Self {
        use redis::ErrorKind::{AuthenticationFailed, InvalidClientConfig};
        let lasts = matches!(error.kind(), AuthenticationFailed | InvalidClientConfig)
            || matches!(
                error.code(),
                Some("ERR" | "NOAUTH" | "NOPERM" | "WRONGPASS" | "WRONGTYPE")
            ) && !error.to_string().contains("max number of clients");
        Self::redis(&error).caused_by(error, lasts)
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        // The SQLSTATEs of a lost connection, a demoted server, a conflict, a lack of resources, a
        // lock that timed out, a shutdown and an I/O error.
        const PASSING: [&str; 7] = ["08", "25006", "40", "53", "55P03", "57", "58"];
        let (message, lasts) = match (error.as_db_error(), error::Error::source(&error)) {
            // Only the message, because the detail quotes the row.
            (Some(server), _) => {
                let passes = PASSING.iter().any(|start| server.code().code().starts_with(start));
                (server.message().to_owned(), !passes)
            }
            (None, Some(cause)) => {
                // A certificate that does not verify comes as invalid data.
                let kind = cause.downcast_ref::<io::Error>().map(io::Error::kind);
                (
                    format!("{error}: {cause}"),
                    kind.is_none_or(|it| it == io::ErrorKind::InvalidData),
                )
            }
            (None, None) => (error.to_string(), false),
        };
        Self::postgres(message).caused_by(error, lasts)
    }
}

pub(crate) fn from_pool(error: PoolError<tokio_postgres::Error>) -> Error {
    match error {
        PoolError::Backend(error) => error.into(),
        other => Error::postgres(other),
    }
}
