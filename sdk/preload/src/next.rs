//! Finding the functions that ours stand in front of.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
    has_been_sought: AtomicBool,
}

/// The next function of this name, as an `Option<$type>`. It is sought at load time, since `dlsym` takes a lock, and
/// before that only by the constructors that run first.
macro_rules! next {
    ($name:ident: $type:ty) => {{
        static NEXT: $crate::next::Next = $crate::next::Next::new(concat!(stringify!($name), "\0"));
        extern "C" fn seek() {
            NEXT.address();
        }
        #[used]
        #[unsafe(link_section = ".init_array")]
        static AT_LOAD: extern "C" fn() = seek;
        std::mem::transmute::<Option<std::ptr::NonNull<std::ffi::c_void>>, Option<$type>>(NEXT.address())
    }};
}
pub(crate) use next;

impl Next {
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!() };
        Self { name, address: AtomicPtr::new(null_mut()), has_been_sought: AtomicBool::new(false) }
    }

    #[inline(always)]
    pub fn address(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| self.seek())
    }

    /// `dlsym` may call the very function that is sought, and copes if that fails.
    #[cold]
    #[inline(never)]
    extern "C" fn seek(&self) -> Option<NonNull<c_void>> {
        if !self.has_been_sought.load(Relaxed) {
            self.has_been_sought.store(true, Relaxed);
            self.address.store(symbol(libc::RTLD_NEXT, self.name), Relaxed);
        }
        NonNull::new(self.address.load(Relaxed))
    }
}

/// A function of a C++ library that only a plug-in has loaded.
pub fn in_private_cpp_library(name: &CStr) -> Option<NonNull<c_void>> {
    [c"libstdc++.so.6", c"libc++.so.1"].into_iter().find_map(|library| {
        // SAFETY: nothing is loaded.
        let handle = NonNull::new(unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })?;
        NonNull::new(symbol(handle.as_ptr(), name))
    })
}

fn symbol(handle: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: the handle is valid. A failure must not be left for the program's next `dlerror`.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr());
        if address.is_null() {
            libc::dlerror();
        }
        address
    }
}
