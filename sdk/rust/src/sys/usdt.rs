//! USDT probes: a `nop`, and an ELF note that tells tracers where it is and where its arguments are.
//!
//! The arguments are in the registers of a call's first three, so our own kernel programs need not parse that.

#[cfg(target_arch = "x86_64")]
macro_rules! probe {
    ($name:literal, $key:expr, $second:expr, $third:expr) => {
        crate::sys::usdt::emit!($name, "4@%edi 8@%rsi 8@%rdx", in("rdi") $key, in("rsi") $second, in("rdx") $third)
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! probe {
    ($name:literal, $key:expr, $second:expr, $third:expr) => {
        crate::sys::usdt::emit!($name, "4@x0 8@x1 8@x2", in("x0") $key, in("x1") $second, in("x2") $third)
    };
}

macro_rules! emit {
    ($name:literal, $arguments:literal, $($registers:tt)*) => {
        // SAFETY: the only instruction does nothing.
        unsafe {
            std::arch::asm!(
                "990: nop",
                ".pushsection .note.stapsdt,\"?\",\"note\"",
                ".balign 4",
                ".4byte 992f-991f, 994f-993f, 3",
                "991: .asciz \"stapsdt\"",
                "992: .balign 4",
                "993: .8byte 990b, _.stapsdt.base, 0",
                ".asciz \"ob_mempoint\"",
                concat!(".asciz \"", $name, "\""),
                concat!(".asciz \"", $arguments, "\""),
                "994: .balign 4",
                ".popsection",
                ".ifndef _.stapsdt.base",
                ".pushsection .stapsdt.base,\"aGR\",\"progbits\",.stapsdt.base,comdat",
                ".weak _.stapsdt.base",
                ".hidden _.stapsdt.base",
                "_.stapsdt.base: .space 1",
                ".size _.stapsdt.base, 1",
                ".popsection",
                ".endif",
                $($registers)*,
                options(nostack, readonly, preserves_flags),
            )
        }
    };
}
use emit;

#[inline(always)]
pub fn enter(key: u32, size: u64, address: u64) {
    probe!("enter", u64::from(key), size, address);
}

#[inline(always)]
pub fn leave(key: u32, size: u64, address: u64) {
    probe!("leave", u64::from(key), size, address);
}

#[inline(always)]
pub fn resize(key: u32, change: u64, address: u64) {
    probe!("resize", u64::from(key), change, address);
}

pub fn struct_snapshot(key: u32, buffer: &[u8]) {
    probe!("struct_snapshot", u64::from(key), buffer.as_ptr(), buffer.len());
}
