//! Opens and closes Weir, and runs its calls on threads of its own.

use std::{ffi::c_char, mem::MaybeUninit, panic::resume_unwind, ptr, sync::mpsc};

use tokio::runtime::{Builder, Runtime};
use weir::Weir;

use crate::{
    error::{Error, boundary},
    pointers::{optional_text, output, reference, text},
};

/// The threads only wait for the stores.
const THREADS: usize = 2;

/// One namespace, on its stores. Free it with weir_close.
pub struct Handle {
    pub(crate) weir: Weir,
    runtime: Runtime,
}

/// What weir_open needs. Zero it first.
#[repr(C)]
pub struct Options {
    /// Keeps one application's keys and blooms apart from another's.
    pub namespace_name: *const c_char,
    /// postgres://USER[:PASSWORD]@HOST/DATABASE
    pub postgres_url: *const c_char,
    /// redis://HOST, or NULL. Blooms need it, and with it most duplicates spare Postgres.
    pub redis_url: *const c_char,
    /// Keys of 64 hex digits with commas between, or NULL. The first encrypts stored results.
    pub answer_keys: *const c_char,
}

/// Connects, makes or upgrades Weir's tables, and starts to delete expired ids in the background.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_open(options: *const Options, weir: *mut *mut Handle) -> *mut Error {
    boundary(|| unsafe {
        let (opened, options) = (output(weir, "weir")?, reference(options, "options")?);
        let mut builder = Weir::builder(text(options.namespace_name, "namespace_name")?)
            .postgres(text(options.postgres_url, "postgres_url")?);
        builder = optional_text(options.redis_url, "redis_url")?
            .into_iter()
            .fold(builder, weir::Builder::redis);
        let keys = optional_text(options.answer_keys, "answer_keys")?;
        builder =
            keys.iter().flat_map(|keys| keys.split(',')).fold(builder, weir::Builder::answer_key);

        let runtime = start_runtime()?;
        let weir = run_on(&runtime, builder.open())?;
        *opened = Box::into_raw(Handle { weir, runtime }.into());
        Ok(())
    })
}

/// Closes the connections and stops the threads. No other call may be using `weir`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_close(weir: *mut Handle) {
    if !weir.is_null() {
        let error = boundary(|| {
            drop(unsafe { Box::from_raw(weir) });
            Ok(())
        });
        unsafe { crate::error::weir_error_free(error) };
    }
}

impl Handle {
    pub(crate) fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        run_on(&self.runtime, work)
    }
}

/// The caller's thread only waits, so it needs no large stack and gets no signal.
fn run_on<T: Send + 'static>(
    runtime: &Runtime,
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    let (sender, result) = mpsc::sync_channel(1);
    runtime.spawn(async move { sender.send(work.await).is_ok() });
    result.recv().unwrap_or_else(|panicked| resume_unwind(Box::new(panicked)))
}

fn start_runtime() -> weir::Result<Runtime> {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(THREADS).thread_name("weir").on_thread_start(block_sigpipe);
    let failed =
        |error| weir::Error::new(weir::ErrorKind::NoRoom, format!("cannot start threads: {error}"));
    builder.enable_all().build().map_err(failed)
}

/// Unlike a Rust program, a C program dies of a write to a closed socket.
fn block_sigpipe() {
    let mut signals = MaybeUninit::uninit();
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), ptr::null_mut());
    }
}
