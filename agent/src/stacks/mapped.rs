//! Files that are mapped although their owners may cut them short.
//!
//! Programs and their debug information are too large to read. But touching a page past the end of a file raises
//! SIGBUS, by which any user could kill the agent. So such a page becomes zeros, and the parsers report damage.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::{Deref, Range};
use std::sync::{Arc, Once};

use memmap2::Mmap;

/// A part of a mapped file.
#[derive(Clone, Default)]
pub struct Bytes(Option<Arc<Mmap>>, Range<usize>);

impl Bytes {
    pub fn map(file: &File) -> std::io::Result<Self> {
        static HANDLED: Once = Once::new();
        // SAFETY: the handler is async-signal-safe, and a zeroed `sigaction` is valid.
        HANDLED.call_once(|| unsafe {
            rustix::param::page_size();
            let action = libc::sigaction {
                sa_sigaction: supply_zeros as *const () as usize,
                sa_flags: libc::SA_SIGINFO,
                ..std::mem::zeroed()
            };
            libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
        });
        // SAFETY: the bytes may change under us, but only parsers that check each access read them.
        let map = unsafe { Mmap::map(file) }?;
        let whole = 0..map.len();
        Ok(Self(Some(Arc::new(map)), whole))
    }

    pub fn part(&self, offset: u64, length: u64) -> Option<Self> {
        let range = offset as usize..offset.checked_add(length)? as usize;
        self.0.as_ref()?.get(range.clone()).map(|_| Self(self.0.clone(), range))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |map| &map[self.1.clone()])
    }
}

extern "C" fn supply_zeros(_: libc::c_int, info: &libc::siginfo_t, _: *mut libc::c_void) {
    let (size, flags) = (rustix::param::page_size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
    // SAFETY: BUS_ADRERR means that the page is of a file and has no contents, so none are lost.
    unsafe {
        let page = info.si_addr().map_addr(|address| address & !(size - 1));
        if info.si_code != libc::BUS_ADRERR || libc::mmap(page, size, libc::PROT_READ, flags, -1, 0) != page {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
            libc::raise(libc::SIGBUS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_short_reads_as_zeros() {
        let mut file = tempfile::tempfile().unwrap();
        std::io::Write::write_all(&mut file, &[7; 1 << 17]).unwrap();
        let bytes = Bytes::map(&file).unwrap();
        file.set_len(1).unwrap();
        assert_eq!((bytes[0], bytes[1 << 16]), (7, 0));
    }
}
