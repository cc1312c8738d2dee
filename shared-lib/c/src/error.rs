//! Errors, and the boundary that no panic crosses.

use std::{
    ffi::c_char,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use crate::pointers::{c_string, free_text};

/// What a caller can do about an error.
#[repr(C)]
pub enum ErrorKind {
    /// An argument is wrong.
    WeirErrorKindInvalid = 1,
    /// The call needs a store that weir_open was not given.
    WeirErrorKindNotConfigured = 2,
    /// There is no such bloom.
    WeirErrorKindNotFound = 3,
    /// The ticket no longer holds its claim. Nothing was changed.
    WeirErrorKindSuperseded = 4,
    /// A store has refused, as for a wrong password or a missing grant.
    WeirErrorKindRefused = 5,
    /// A store did not answer. The call may have been applied.
    WeirErrorKindUnavailable = 6,
    /// A budget of memory is used up. Nothing was changed.
    WeirErrorKindNoRoom = 7,
    /// A fault in Weir.
    WeirErrorKindInternal = 8,
}

/// Why a call failed. Free it with weir_error_free.
#[repr(C)]
pub struct Error {
    pub kind: ErrorKind,
    /// Whether the same call may succeed later.
    pub is_transient: bool,
    /// It holds no password, key or payload.
    pub message: *mut c_char,
}

/// Frees an error, with its message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_error_free(error: *mut Error) {
    if !error.is_null() {
        unsafe { free_text(&mut Box::from_raw(error).message) };
    }
}

/// Runs the body of an exported function.
pub(crate) fn boundary(body: impl FnOnce() -> weir::Result<()>) -> *mut Error {
    let (kind, is_transient, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return ptr::null_mut(),
        Ok(Err(error)) => (kind_of(error.kind()), error.is_transient(), c_string(&error)),
        Err(_) => {
            (ErrorKind::WeirErrorKindInternal, false, c"Weir panicked; see standard error".into())
        }
    };
    Box::into_raw(Error { kind, is_transient, message: message.into_raw() }.into())
}

fn kind_of(kind: weir::ErrorKind) -> ErrorKind {
    match kind {
        weir::ErrorKind::Invalid => ErrorKind::WeirErrorKindInvalid,
        weir::ErrorKind::NotConfigured => ErrorKind::WeirErrorKindNotConfigured,
        weir::ErrorKind::NotFound => ErrorKind::WeirErrorKindNotFound,
        weir::ErrorKind::Superseded => ErrorKind::WeirErrorKindSuperseded,
        weir::ErrorKind::Refused => ErrorKind::WeirErrorKindRefused,
        weir::ErrorKind::Unavailable => ErrorKind::WeirErrorKindUnavailable,
        weir::ErrorKind::NoRoom => ErrorKind::WeirErrorKindNoRoom,
        _ => ErrorKind::WeirErrorKindInternal,
    }
}
