//! Finding the functions that ours stand in front of.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

const RTLD_DL_SYMENT: c_int = 1;
const LOCAL_FUNCTION: u8 = 2;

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
        extern "C" fn at_load() {
            NEXT.withdraw_if_last();
        }
        #[used]
        #[unsafe(link_section = ".init_array")]
        static AT_LOAD: extern "C" fn() = at_load;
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
        if !self.has_been_sought.swap(true, Relaxed) {
            // SAFETY: the name is a string. A failure must not be left for the program's next `dlerror`.
            ubdiag::heap::unsampled(|| unsafe {
                self.address.store(libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()), Relaxed);
                libc::dlerror();
            });
        }
        NonNull::new(self.address.load(Relaxed))
    }

    /// A C program has no `operator new`, but a plug-in of it may bring its own, or its own jemalloc. Ours would come
    /// first and have nothing to pass the call to. So our symbol is made local, which the dynamic linker passes over.
    pub fn withdraw_if_last(&self) {
        if self.address().is_some() {
            return;
        }
        // SAFETY: the symbol is checked to be ours by its name and its file. Its page holds no code, and is read-only.
        unsafe {
            let (mut found, mut own): (libc::Dl_info, libc::Dl_info) = std::mem::zeroed();
            let mut symbol: *mut libc::Elf64_Sym = null_mut();
            let function = libc::dlsym(libc::RTLD_DEFAULT, self.name.as_ptr());
            if libc::dladdr1(function, &mut found, (&raw mut symbol).cast(), RTLD_DL_SYMENT) != 0
                && libc::dladdr(std::ptr::from_ref(self).cast(), &mut own) != 0
                && (found.dli_fbase, symbol.is_null()) == (own.dli_fbase, false)
                && CStr::from_ptr(found.dli_sname) == self.name
            {
                let (binding, size) = (&raw mut (*symbol).st_info, libc::sysconf(libc::_SC_PAGESIZE) as usize);
                let page = binding.map_addr(|address| address & !(size - 1)).cast();
                if libc::mprotect(page, size, libc::PROT_READ | libc::PROT_WRITE) == 0 {
                    binding.write_volatile(LOCAL_FUNCTION);
                    libc::mprotect(page, size, libc::PROT_READ);
                }
            }
        }
    }
}
