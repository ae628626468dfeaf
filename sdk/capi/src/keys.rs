//! From the numbered keys of a `.def` file to point ids.

use std::ffi::c_char;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use ubdiag::layout::segment::MAX_POINTS;
use ubdiag::layout::text::Name;
use ubdiag::raw;

use crate::text;

/// For code that is handed a key and has no table of its own: by key, the id in the last table declared before the
/// process attached. Ids, unlike tables, survive `dlclose`.
static DEFAULT_POINTS: [AtomicU16; MAX_POINTS + 1] = [const { AtomicU16::new(0) }; MAX_POINTS + 1];

#[repr(C)]
pub struct KeyName {
    pub module: *const c_char,
    pub point: *const c_char,
}

/// The keys of one `.def` file, as `auto_perf.h` lays them out.
#[repr(C)]
pub struct KeyTable {
    /// By key. Entry 0 is unused.
    pub names: *const KeyName,
    /// By key, the point's id, or 0 until `ubdiag_resolve` has stored it.
    pub points: *mut u16,
    pub count: u32,
    /// Calls `ubdiag_set_program`.
    pub name_program: extern "C" fn(),
}

/// Names the program, and makes `table` the default one, unless the process is attached already.
///
/// # Safety
/// Both arrays have `count` entries, and the names are null or strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ubdiag_declare(table: &KeyTable) {
    (table.name_program)();
    let is_attached = raw::status().gate != 0;
    raw::register_all(|register| {
        for (key, default) in DEFAULT_POINTS.iter().enumerate().take(table.count as usize).skip(1) {
            if !is_attached || default.load(Relaxed) == 0 {
                // SAFETY: the caller's promise, and `key` is below `count`.
                let [module, point] = unsafe { names(table, key) };
                default.store(register(module, point), Relaxed);
            }
        }
    });
}

/// The id of the point that `key` stands for in `table`, or if that is null, in the default table. A key without a
/// name records as `unnamed.key_N`. The first use of a key attaches the process.
///
/// # Safety
/// As for `ubdiag_declare`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ubdiag_resolve(table: Option<&KeyTable>, key: u32) -> u16 {
    let point = match table {
        Some(table) if (1..table.count).contains(&key) => {
            // A static constructor may use a table before the one that declares it has run.
            if !raw::is_program_named() {
                (table.name_program)();
            }
            // SAFETY: the caller's promise, and `key` is below `count`. All accesses to `points` are atomic.
            unsafe {
                let [module, point] = names(table, key as usize);
                let point = raw::register(module, point);
                AtomicU16::from_ptr(table.points.add(key as usize)).store(point, Relaxed);
                point
            }
        }
        Some(_) => unnamed(key),
        None => match DEFAULT_POINTS.get(key as usize).map(|point| point.load(Relaxed)) {
            Some(0) | None => unnamed(key),
            Some(point) => point,
        },
    };
    raw::is_recording(1);
    point
}

fn unnamed(key: u32) -> u16 {
    static UNNAMED: [AtomicU16; MAX_POINTS + 1] = [const { AtomicU16::new(0) }; MAX_POINTS + 1];
    // Keys past the limit share key 0's row, since a table of them would have no bound.
    let key = if key as usize <= MAX_POINTS { key as usize } else { 0 };
    if UNNAMED[key].load(Relaxed) == 0 {
        UNNAMED[key].store(raw::register(b"unnamed", Name::format(format_args!("key_{key}")).as_bytes()), Relaxed);
    }
    UNNAMED[key].load(Relaxed)
}

/// # Safety
/// As for `ubdiag_declare`, and `key` is below `count`.
unsafe fn names(table: &KeyTable, key: usize) -> [&[u8]; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        let name = &*table.names.add(key);
        [text(name.module), text(name.point)]
    }
}
