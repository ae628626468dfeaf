//! Gives the agent's freed memory back to the host. A job takes tens of megabytes on a thread of its own, and glibc would
//! keep that much for each of its arenas.
#![allow(unsafe_code)]

/// Fixed thresholds, since by default glibc raises them to fit the largest block that it has seen.
pub fn keep_little() {
    // SAFETY: it only sets parameters of the allocator, under its lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// Also releases the free pages that lie between blocks in use.
pub fn trim() {
    // SAFETY: it touches no block that is in use.
    unsafe { libc::malloc_trim(0) };
}
