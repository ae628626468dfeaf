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

/// False if the thread may still run, or if the kernel will not say.
pub fn has_exited(pid: u32, tid: u32) -> bool {
    // SAFETY: signal 0 is not delivered, and `errno` is this thread's.
    unsafe {
        let errno = libc::__errno_location();
        let saved = *errno;
        let exited = libc::syscall(libc::SYS_tgkill, pid, tid, 0) != 0 && *errno == libc::ESRCH;
        *errno = saved;
        exited
    }
}

/// `None` if `UBDIAG_SHM_PATH` is set to something that names no region.
pub fn region_from_environment() -> Option<Region> {
    // SAFETY: the result is null or a string in the environment, which is copied at once.
    let value = unsafe { secure_getenv(c"UBDIAG_SHM_PATH".as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) };
    match value {
        Some(value) if !value.is_empty() => Region::parse(value.to_str().ok()?).ok(),
        _ => Some(Region::default()),
    }
}

/// The file name that the program was started by.
pub fn executable_name() -> Name {
    // SAFETY: the entry is absent or a string on the initial stack, which lives as long as the process.
    let path = unsafe { (libc::getauxval(libc::AT_EXECFN) as *const c_char).as_ref().map(|path| CStr::from_ptr(path)) };
    Name::new(path.unwrap_or_default().to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default())
}

pub fn after_fork(in_child: unsafe extern "C" fn()) {
    // SAFETY: glibc forgets the handler when the object that holds it is unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}
