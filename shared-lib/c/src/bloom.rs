//! The jobs that keep a bloom.

use std::ffi::c_char;

use weir::Bloom;

use crate::{
    error::{Error, boundary},
    handle::Handle,
    pointers::{c_string, free_text, output, reference, text, texts},
};

/// A bloom's size and readiness. Free what it points to with weir_bloom_status_free.
#[derive(Default)]
#[repr(C)]
pub struct BloomStatus {
    /// Why the bloom refuses nothing now, or NULL if it is ready.
    pub not_ready: *mut c_char,
    /// About how many ids it holds.
    pub ids: u64,
    /// How many it can hold before the service builds a larger one.
    pub capacity: u64,
    pub bytes: u64,
    /// The estimated share of absent ids that pass.
    pub false_positive_rate: f64,
}

/// Installs a trigger on the table, and loads the ids in this column. From then on, a row is in the
/// bloom as soon as it is committed. `table` is written as in SQL, and the role must own it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_bloom_attach_table(
    weir: *const Handle,
    name: *const c_char,
    table: *const c_char,
    column: *const c_char,
) -> *mut Error {
    boundary(|| unsafe {
        let (handle, bloom) = named(weir, name)?;
        let (table, column) = (text(table, "table")?, text(column, "column")?);
        handle.run(async move { bloom.attach_table(&table, &column).await }).map(drop)
    })
}

/// Makes a bloom of ids that are in no table, and loads these. `id_type` is "integer", "uuid" or
/// "text". It must be given every id that exists, now or through weir_bloom_add.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_bloom_attach_set(
    weir: *const Handle,
    name: *const c_char,
    id_type: *const c_char,
    ids: *const *const c_char,
    count: usize,
) -> *mut Error {
    boundary(|| unsafe {
        let ((handle, bloom), ids) = (named(weir, name)?, texts(ids, count, "ids")?);
        let unknown = |_| {
            weir::Error::new(weir::ErrorKind::Invalid, "`id_type` is not integer, uuid or text")
        };
        let kind = text(id_type, "id_type")?.parse().map_err(unknown)?;
        handle.run(async move { bloom.attach_set(kind, &ids).await }).map(drop)
    })
}

/// Adds ids to a set. Once this returns, none of them is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_bloom_add(
    weir: *const Handle,
    name: *const c_char,
    ids: *const *const c_char,
    count: usize,
) -> *mut Error {
    boundary(|| unsafe {
        let ((handle, bloom), ids) = (named(weir, name)?, texts(ids, count, "ids")?);
        handle.run(async move { bloom.add(&ids).await })
    })
}

/// Loads all of the ids again. The service swaps the new bloom in within seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_bloom_rebuild(
    weir: *const Handle,
    name: *const c_char,
) -> *mut Error {
    boundary(|| {
        let (handle, bloom) = unsafe { named(weir, name) }?;
        handle.run(async move { bloom.rebuild().await }).map(drop)
    })
}

/// Says how large a bloom is, and whether it is ready.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_bloom_status(
    weir: *const Handle,
    name: *const c_char,
    status: *mut BloomStatus,
) -> *mut Error {
    boundary(|| unsafe {
        let (status, (handle, bloom)) = (output(status, "status")?, named(weir, name)?);
        let found = handle.run(async move { bloom.status().await })?;
        *status = BloomStatus {
            not_ready: found.not_ready.map_or_default(|why| c_string(&why).into_raw()),
            ids: found.ids,
            capacity: found.capacity,
            bytes: found.bytes as u64,
            false_positive_rate: found.false_positive_rate,
        };
        Ok(())
    })
}

/// Frees what a status points to. The struct itself is yours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_bloom_status_free(status: *mut BloomStatus) {
    if let Some(status) = unsafe { status.as_mut() } {
        unsafe { free_text(&mut status.not_ready) };
    }
}

unsafe fn named<'a>(weir: *const Handle, name: *const c_char) -> weir::Result<(&'a Handle, Bloom)> {
    let handle = unsafe { reference(weir, "weir") }?;
    Ok((handle, handle.weir.bloom(&unsafe { text(name, "name") }?)?))
}
