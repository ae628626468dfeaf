//! Unwinding this thread's stack by `.eh_frame`. Every read is checked, so a strange stack ends early and never faults.

use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, Unwinder as _, UnwinderNative};

use super::images::{self, Image, Loaded};
use crate::board::Board;
use crate::layout::board::{Frame, MOST_FRAMES};
use crate::sys::clock;
use crate::sys::stack::{Reader, Registers};

/// After a search for an address has been in vain, none is made for this many times as long as it took.
const REST: u64 = 1000;

#[derive(Default)]
pub struct Unwinder {
    rules: UnwinderNative<&'static [u8], MayAllocateDuringUnwind>,
    cache: CacheNative<MayAllocateDuringUnwind>,
    images: Vec<Image>,
    /// The images that were found unchanged during this walk.
    checked: Vec<usize>,
    next_search_ns: u64,
}

impl Unwinder {
    /// Leaves out the frame that took `registers`.
    pub fn unwind(&mut self, board: &mut Board, registers: Registers, frames: &mut Vec<u64>) {
        let (mut reader, mut address) = (Reader::above(registers.sp), FrameAddress::InstructionPointer(registers.ip));
        #[cfg(target_arch = "x86_64")]
        let mut state = framehop::UnwindRegsNative::new(registers.ip, registers.sp, registers.fp);
        #[cfg(target_arch = "aarch64")]
        let mut state = framehop::UnwindRegsNative::new_with_ptr_auth_mask(
            framehop::aarch64::PtrAuthMask(u64::MAX >> 16),
            registers.lr,
            registers.sp,
            registers.fp,
        );
        frames.clear();
        self.checked.clear();
        while frames.len() < MOST_FRAMES
            && let Some(Loaded { unit, bias, .. }) = self.image_at(address.address_for_lookup(), board)
        {
            if address.is_return_address() {
                frames.push(Frame::new(unit, address.address_for_lookup().wrapping_sub(bias)).0);
            }
            let caller =
                self.rules.unwind_frame(address, &mut state, &mut self.cache, &mut |at| reader.word(at).ok_or(()));
            let Some(caller) = caller.ok().flatten().and_then(FrameAddress::from_return_address) else { return };
            address = caller;
        }
    }

    fn image_at(&mut self, address: u64, board: &mut Board) -> Option<Loaded> {
        let place = match self.place_of(address) {
            Some(place) if self.checked.contains(&place) => return self.images[place].loaded,
            Some(place) if self.images[place].loaded.is_some() && !self.images[place].is_stale() => place,
            known => self.search(address, known)?,
        };
        let image = &mut self.images[place];
        if image.loaded.is_none() {
            image.load(board).into_iter().for_each(|module| self.rules.add_module(module));
        }
        self.checked.push(place);
        image.loaded
    }

    fn place_of(&self, address: u64) -> Option<usize> {
        let place = self.images.partition_point(|image| image.code.end <= address);
        self.images.get(place).filter(|image| image.code.contains(&address)).map(|_| place)
    }

    /// An image that has not been on a stack yet may have been replaced too.
    fn search(&mut self, address: u64, known: Option<usize>) -> Option<usize> {
        let began_ns = clock::monotonic_ns();
        if known.is_none() && began_ns < self.next_search_ns {
            return None;
        }
        if let Some(image) = known.map(|place| &mut self.images[place])
            && image.loaded.take().is_some()
        {
            self.rules.remove_module(image.code.start);
        }
        self.find_images();
        self.place_of(address).or_else(|| {
            self.next_search_ns = began_ns + (clock::monotonic_ns() - began_ns) * REST;
            None
        })
    }

    pub fn find_images(&mut self) {
        let mut found = images::find();
        if found.is_empty() {
            return;
        }
        for old in self.images.iter().filter(|image| image.loaded.is_some()) {
            match found.iter_mut().find(|new| new.is_same_as(old)) {
                Some(new) => new.loaded = old.loaded,
                None => self.rules.remove_module(old.code.start),
            }
        }
        self.images = found;
        self.checked.clear();
    }
}
