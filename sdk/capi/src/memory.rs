//! MemPoint.

use std::ffi::c_char;

use ubdiag::raw::{count, fields};
use ubdiag::{Field, FieldKind};

use crate::text;

#[repr(C)]
pub struct MemField {
    /// Cut at 15 bytes.
    pub name: *const c_char,
    pub static_size: u64,
    pub heap_size: u64,
    /// 0 plain, 1 container, 2 string.
    pub kind: u8,
}

/// The id of the MemPoint key with these names. Look it up once and keep it.
///
/// # Safety
/// Both are null or strings. They are copied, up to 63 bytes each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ubdiag_mem_key(category: *const c_char, name: *const c_char) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { count::register(text(category), text(name)) }
}

/// Counts an object of `size` bytes as live. `address` only tells objects apart when their ages are measured.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_mem_enter(key: u32, size: u64, address: usize) {
    count::enter(key, size, address as u64);
}

/// Counts it as freed, on any thread. `size` is its last size.
#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_mem_leave(key: u32, size: u64, address: usize) {
    count::leave(key, size, address as u64);
}

#[unsafe(no_mangle)]
pub extern "C" fn ubdiag_mem_resize(key: u32, old_size: u64, size: u64, address: usize) {
    count::resize(key, old_size, size, address as u64);
}

/// Publishes what the fields of one object of `size` bytes take, in place of the key's last snapshot.
///
/// # Safety
/// `list` has `count` entries, of which the first 16 are kept. The names are null or strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ubdiag_mem_snapshot(
    key: u32,
    type_name: *const c_char,
    size: u64,
    list: *const MemField,
    count: usize,
) {
    let kinds = [FieldKind::Plain, FieldKind::Container, FieldKind::String];
    // SAFETY: the caller's promise.
    unsafe {
        let field = |MemField { name, static_size, heap_size, kind }| {
            Field::new(text(name), static_size, heap_size, *kinds.get(usize::from(kind)).unwrap_or(&kinds[0]))
        };
        fields::publish(key, text(type_name), size, (0..count).map(|place| field(list.add(place).read())));
    }
}
