//! Questions about this process.

use std::ffi::{CStr, c_char};

use crate::layout::region::Region;
use crate::layout::text::Name;

unsafe extern "C" {
    fn secure_getenv(name: *const c_char) -> *const c_char;
}

pub fn pid() -> u32 {
    rustix::process::getpid().as_raw_pid() as u32
}

pub fn tid() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

pub fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Growing a file past the limit would kill the program with SIGXFSZ.
pub fn may_grow_file_to(bytes: usize) -> bool {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_none_or(|limit| bytes as u64 <= limit)
}

/// False if the thread may still run, or if the kernel will not say.
pub fn has_exited(pid: u32, tid: u32) -> bool {
    // SAFETY: signal 0 is not delivered, and `errno` is this thread's.
    keeping_errno(|| unsafe {
        libc::syscall(libc::SYS_tgkill, pid, tid, 0) != 0 && *libc::__errno_location() == libc::ESRCH
    })
}

pub fn keeping_errno<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: `errno` is this thread's.
    unsafe {
        let (errno, saved) = (libc::__errno_location(), *libc::__errno_location());
        let result = work();
        *errno = saved;
        result
    }
}

fn with_environment<R>(name: &CStr, use_value: impl FnOnce(&CStr) -> R) -> R {
    // SAFETY: the result is null or a string in the environment, which is not kept.
    use_value(unsafe { secure_getenv(name.as_ptr()).as_ref().map_or(c"", |value| CStr::from_ptr(value)) })
}

/// `None` if `UBDIAG_SHM_PATH` is set to something that names no region.
pub fn region_from_environment() -> Option<Region> {
    with_environment(c"UBDIAG_SHM_PATH", |value| match value.is_empty() {
        true => Some(Region::default()),
        false => Region::parse(value.to_str().ok()?).ok(),
    })
}

#[cfg(feature = "heap")]
pub fn number_from_environment(name: &CStr) -> Option<u64> {
    with_environment(name, |value| value.to_str().ok()?.trim().parse().ok())
}

/// The file name that the program was started by.
pub fn executable_name() -> Name {
    // SAFETY: the entry is absent or a string on the initial stack, which lives as long as the process.
    let path = unsafe { (libc::getauxval(libc::AT_EXECFN) as *const c_char).as_ref().map(|path| CStr::from_ptr(path)) };
    Name::new(path.unwrap_or_default().to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default())
}

type Handler = unsafe extern "C" fn();

pub fn around_fork(before: Option<Handler>, in_parent: Option<Handler>, in_child: Handler) {
    // SAFETY: glibc forgets the handlers when the object that holds them is unloaded.
    unsafe { libc::pthread_atfork(before, in_parent, Some(in_child)) };
}
