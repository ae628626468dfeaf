//! Reading this thread's stack, and running on another.

use std::arch::asm;
use std::ops::Range;

use bytemuck::Zeroable;

const PAGE: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
    #[cfg(target_arch = "aarch64")]
    pub lr: u64,
}

impl Registers {
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn here() -> Self {
        let (ip, sp, fp);
        // SAFETY: it only reads registers. Without `nostack` it runs after the function's prologue.
        unsafe {
            asm!("mov rax, rbp", "mov rcx, rsp", "lea rdx, [rip]", "nop", out("rax") fp, out("rcx") sp, out("rdx") ip)
        };
        Self { ip, sp, fp }
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    pub fn here() -> Self {
        let (ip, sp, fp, lr);
        // SAFETY: it only reads registers. Without `nostack` it runs after the function's prologue.
        unsafe {
            asm!("mov x9, x29", "mov x10, x30", "mov x11, sp", "adr x12, .", out("x9") fp, out("x10") lr, out("x11") sp, out("x12") ip)
        };
        Self { ip, sp, fp, lr }
    }
}

/// Asks the kernel by a call that fails either way, and that every sandbox allows. It changes `errno`.
pub fn is_readable(address: u64) -> bool {
    // SAFETY: the kernel reads 8 bytes there before it refuses the request, which is not a valid one.
    address >= PAGE
        && unsafe {
            libc::syscall(libc::SYS_rt_sigprocmask, -1, address & !7, 0, 8);
            *libc::__errno_location() == libc::EINVAL
        }
}

/// Reads the frames above a stack pointer.
pub struct Reader {
    sp: u64,
    readable: Range<u64>,
}

impl Reader {
    pub fn above(sp: u64) -> Self {
        Self { sp, readable: sp..(sp | (PAGE - 1)) + 1 }
    }

    pub fn word(&mut self, address: u64) -> Option<u64> {
        // No stack is this large. What lies beyond is another thread's to unmap.
        if address.wrapping_sub(self.sp) > 64 << 20 || !address.is_multiple_of(8) {
            return None;
        }
        if !self.readable.contains(&address) {
            self.readable = is_readable(address).then(|| address & !(PAGE - 1)..(address | (PAGE - 1)) + 1)?;
        }
        // SAFETY: the word is aligned, and its page is readable.
        Some(unsafe { (address as *const u64).read_volatile() })
    }
}

#[derive(Zeroable)]
#[repr(C, align(16))]
pub struct Room([u8; 256 << 10]);

/// Runs `work` with `room` as its stack. Signals must be blocked, and a panic aborts.
pub fn run_on(room: &mut Room, work: impl FnOnce()) {
    extern "C" fn call(work: &mut &mut dyn FnMut()) {
        work();
    }
    let mut work = Some(work);
    let mut once: &mut dyn FnMut() = &mut || work.take().into_iter().for_each(|work| work());
    let top = room.0.as_mut_ptr_range().end;
    // SAFETY: the top is aligned, the old stack pointer waits in a register that calls preserve, and nothing unwinds.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov r12, rsp", "mov rsp, rsi", "call {}", "mov rsp, r12",
            sym call, in("rdi") &raw mut once, in("rsi") top, out("r12") _, clobber_abi("C"),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "mov x20, sp", "mov sp, x1", "bl {}", "mov sp, x20",
            sym call, in("x0") &raw mut once, in("x1") top, out("x20") _, clobber_abi("C"),
        );
    }
}
