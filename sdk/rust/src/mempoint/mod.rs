//! MemPoint: memory by business object. The counts live in the process, so they need no `ubdiag start`, agent or root.

pub mod count;
pub mod fields;
mod lanes;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub use fields::{Field, FieldKind};

use crate::ENABLED;

/// A kind of object. Keep it in a `static`, as [`mem_key!`](crate::mem_key) does.
#[derive(Debug)]
pub struct MemKey {
    category: &'static str,
    name: &'static str,
    id: AtomicU32,
}

/// A [`MemKey`] that is looked up once.
///
/// ```
/// let buffer = vec![0_u8; 4096];
/// let _held = ubdiag::mem_key!("Rpc", "Request").track(buffer.as_slice());
/// ```
#[macro_export]
macro_rules! mem_key {
    ($category:expr, $name:expr) => {{
        static KEY: $crate::MemKey = $crate::MemKey::new($category, $name);
        &KEY
    }};
}

impl MemKey {
    /// Names are cut at 63 bytes. Keys with equal names share a row.
    pub const fn new(category: &'static str, name: &'static str) -> Self {
        Self { category, name, id: AtomicU32::new(0) }
    }

    /// Counts the size of `value`, which may be a slice, until the result is dropped.
    #[inline]
    pub fn track<T: ?Sized>(&self, value: &T) -> Tracked {
        self.track_bytes(std::ptr::from_ref(value).cast(), size_of_val(value))
    }

    /// `address` only tells objects apart when their ages are measured.
    #[inline]
    pub fn track_bytes(&self, address: *const u8, size: usize) -> Tracked {
        let tracked = Tracked { key: self.id(), address: address.addr() as u64, size: size as u64 };
        if ENABLED {
            count::enter(tracked.key, tracked.size, tracked.address);
        }
        tracked
    }

    /// Publishes what the fields of one `T` take, in place of the key's last snapshot. The first 16 are kept.
    pub fn snapshot<T>(&self, type_name: &str, fields: &[Field]) {
        if ENABLED {
            fields::publish(self.id(), type_name.as_bytes(), size_of::<T>() as u64, fields.iter().copied());
        }
    }

    #[inline]
    fn id(&self) -> u32 {
        match self.id.load(Relaxed) {
            0 if ENABLED => {
                self.id.store(count::register(self.category.as_bytes(), self.name.as_bytes()), Relaxed);
                self.id.load(Relaxed)
            }
            id => id,
        }
    }
}

/// A live object. It may be dropped on any thread.
#[derive(Debug)]
#[must_use = "the object counts as freed when this is dropped"]
pub struct Tracked {
    key: u32,
    address: u64,
    size: u64,
}

impl Tracked {
    #[inline]
    pub fn resize(&mut self, size: usize) {
        if ENABLED {
            count::resize(self.key, std::mem::replace(&mut self.size, size as u64), size as u64, self.address);
        }
    }
}

impl Drop for Tracked {
    #[inline]
    fn drop(&mut self) {
        if ENABLED {
            count::leave(self.key, self.size, self.address);
        }
    }
}
