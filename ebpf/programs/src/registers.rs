//! A thread's saved registers, as words. Their order is part of the kernel's ABI.

use crate::shared::Registers;

#[cfg(bpf_target_arch = "x86_64")]
mod place {
    pub const ARGUMENTS: [usize; 3] = [14, 13, 12];
    pub const RESULT: usize = 10;
    pub const IP: usize = 16;
    pub const SP: usize = 19;
    pub const FP: usize = 4;
    pub const LR: Option<usize> = None;
    /// What a return takes off the stack.
    pub const RETURN_BYTES: u64 = 8;
}

#[cfg(bpf_target_arch = "aarch64")]
mod place {
    pub const ARGUMENTS: [usize; 3] = [0, 1, 2];
    pub const RESULT: usize = 0;
    pub const IP: usize = 32;
    pub const SP: usize = 31;
    pub const FP: usize = 29;
    pub const LR: Option<usize> = Some(30);
    pub const RETURN_BYTES: u64 = 0;
}

pub use place::RETURN_BYTES;

/// Those of the saved registers that unwinding needs end here.
pub const WORDS: usize = 1 + if place::IP > place::SP { place::IP } else { place::SP };

#[derive(Clone, Copy)]
pub struct Saved(pub *const u64);

impl Saved {
    /// Volatile, since the verifier admits only constant offsets and the compiler would otherwise choose among them.
    #[inline(always)]
    fn word(self, place: usize) -> u64 {
        // SAFETY: every place is within the kernel's structure.
        unsafe { self.0.add(place).read_volatile() }
    }

    #[inline(always)]
    pub fn arguments(self) -> [u64; 3] {
        let [first, second, third] = place::ARGUMENTS;
        [self.word(first), self.word(second), self.word(third)]
    }

    #[inline(always)]
    pub fn result(self) -> u64 {
        self.word(place::RESULT)
    }

    #[inline(always)]
    pub fn for_unwinding(self) -> Registers {
        let lr = place::LR.map_or(0, |place| self.word(place));
        Registers { ip: self.word(place::IP), sp: self.word(place::SP), fp: self.word(place::FP), lr }
    }
}
