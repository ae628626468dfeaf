//! The C ABI of the SDK. `sdk/include/ubdiag/ubdiag.h` is generated from this crate by `make header`.
#![allow(unsafe_code)]

mod keys;
mod memory;

use std::ffi::{CStr, c_char, c_int};

use ubdiag::layout::region::Region;
use ubdiag::raw::{self, Span, Status};

pub use keys::*;
pub use memory::*;

/// The id of the point with these names, for `ubdiag_span.point`. Look it up once and keep it.
///
/// # Safety
/// Both are null or strings. They are copied, up to 63 bytes each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ubdiag_point(module: *const c_char, name: *const c_char) -> u16 {
    // SAFETY: the caller's promise.
    unsafe { raw::register(text(module), text(name)) }
}

/// Starts a call. One still in progress counts as abandoned.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_start(span: &mut Span) {
    span.start();
}

/// Ends the call in progress, if any: as Good when `return_code` is 0, else as Bad.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_end(span: &mut Span, return_code: c_int) {
    span.end(return_code != 0);
}

/// Ends the call in progress and starts one of `point`, with one clock read.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_next(span: &mut Span, point: u16, return_code: c_int) {
    span.next(point, span.level, return_code != 0);
}

/// Counts the call under Not, with no duration.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_abandon(span: &mut Span) {
    span.abandon();
}

/// Records a duration that was measured elsewhere and ends now.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_record(span: &Span, nanoseconds: u64, return_code: c_int) {
    span.record(nanoseconds, return_code != 0);
}

/// The id of the peer with this name, for `ubdiag_span.peer`: a node's name, a host name or `IP:port`. Look it up once
/// and keep it.
///
/// # Safety
/// `name` is null or a string. It is copied, up to 63 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ubdiag_peer(name: *const c_char) -> u16 {
    // SAFETY: the caller's promise.
    raw::register_peer(unsafe { text(name) })
}

/// Makes the calls that this thread starts from now on belong to the request `id`, or with 0 to none. Returns the id
/// before, to be set again afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_set_thread_request(id: u64) -> u64 {
    ubdiag::request::replace(id)
}

/// Makes the span's calls belong to the request `id`, whatever the thread's request is.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_set_request(span: &mut Span, id: u64) {
    span.set_request(id);
}

/// The request id for a W3C `traceparent` header, or 0 if it is not one.
///
/// # Safety
/// `header` has `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ubdiag_request_from_traceparent(header: *const c_char, length: usize) -> u64 {
    // SAFETY: the caller's promise.
    let bytes = if header.is_null() { b"" } else { unsafe { std::slice::from_raw_parts(header.cast(), length) } };
    str::from_utf8(bytes).ok().and_then(ubdiag::request::from_traceparent).unwrap_or(0)
}

/// Sets the name in the Program column. It has no effect once the process is attached.
///
/// # Safety
/// `name` is null or a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ubdiag_set_program(name: *const c_char) {
    // SAFETY: the caller's promise.
    let name = unsafe { text(name) };
    if !name.is_empty() {
        raw::name_program(name);
    }
}

/// Selects the region, ahead of `UBDIAG_SHM_PATH`, or with null leaves it to that. False if `name` is not `NAME`,
/// `/NAME` or `/dev/shm/NAME`, of up to 160 bytes. It has no effect once the process is attached.
///
/// # Safety
/// `name` is null or a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ubdiag_set_region(name: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    let parse = || Region::parse(str::from_utf8(unsafe { text(name) }).unwrap_or_default());
    (!name.is_null()).then(parse).transpose().map(raw::select_region).is_ok()
}

/// Attaches now if a collector is running. Points do this by themselves.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_attach() {
    raw::attach();
}

/// Detaches. What was recorded stays readable, and the next point attaches again.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_detach() {
    raw::detach();
}

#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_get_status() -> Status {
    raw::status()
}

/// # Safety
/// `string` is null or a string that outlives the result.
unsafe fn text<'a>(string: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if string.is_null() { b"" } else { unsafe { CStr::from_ptr(string) }.to_bytes() }
}
