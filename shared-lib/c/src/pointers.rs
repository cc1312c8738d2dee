//! Reads what C has passed, and makes what C will own.

use std::{
    ffi::{CStr, CString, c_char},
    ptr, slice,
};

use weir::{Error, ErrorKind, Result};

fn invalid(argument: &str, fault: &str) -> Error {
    Error::new(ErrorKind::Invalid, format!("`{argument}` {fault}"))
}

fn null(argument: &str) -> Error {
    invalid(argument, "is NULL")
}

pub unsafe fn reference<'a, T>(pointer: *const T, argument: &str) -> Result<&'a T> {
    unsafe { pointer.as_ref() }.ok_or_else(|| null(argument))
}

/// Zeroes an output, so that it can be freed whatever follows.
pub unsafe fn output<'a, T: Default>(pointer: *mut T, argument: &str) -> Result<&'a mut T> {
    if pointer.is_null() {
        return Err(null(argument));
    }
    unsafe { pointer.write(T::default()) };
    Ok(unsafe { &mut *pointer })
}

pub unsafe fn optional_text(pointer: *const c_char, argument: &str) -> Result<Option<String>> {
    let given = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    Ok(given.transpose().map_err(|_| invalid(argument, "is not UTF-8"))?.map(String::from))
}

pub unsafe fn text(pointer: *const c_char, argument: &str) -> Result<String> {
    unsafe { optional_text(pointer, argument) }?.ok_or_else(|| null(argument))
}

/// An empty array may be NULL.
pub unsafe fn array<'a, T>(pointer: *const T, count: usize, argument: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(null(argument)),
        _ if count > isize::MAX as usize / size_of::<T>() => Err(invalid(argument, "is too long")),
        _ => Ok(unsafe { slice::from_raw_parts(pointer, count) }),
    }
}

pub unsafe fn texts(
    pointer: *const *const c_char,
    count: usize,
    argument: &str,
) -> Result<Vec<String>> {
    let element = format!("an element of {argument}");
    unsafe { array(pointer, count, argument) }?
        .iter()
        .map(|&one| unsafe { text(one, &element) })
        .collect()
}

pub fn c_string(text: &impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

/// Frees what `CString::into_raw` gave, and leaves NULL in its place.
pub unsafe fn free_text(text: &mut *mut c_char) {
    let owned = std::mem::replace(text, ptr::null_mut());
    if !owned.is_null() {
        drop(unsafe { CString::from_raw(owned) });
    }
}
