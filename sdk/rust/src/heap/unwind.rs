//! Unwinding this thread's stack by `.eh_frame`. Every read is checked, so a strange stack ends early and never faults.

use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, Unwinder as _, UnwinderNative};

use super::images::Image;
use crate::board::Board;
use crate::layout::board::{Frame, MOST_FRAMES};
use crate::sys::stack::{Reader, Registers};

#[derive(Default)]
pub struct Unwinder {
    rules: UnwinderNative<&'static [u8], MayAllocateDuringUnwind>,
    cache: CacheNative<MayAllocateDuringUnwind>,
    /// In the order of their addresses.
    images: Vec<Image>,
    /// The images that were found unchanged during this walk.
    checked: Vec<u32>,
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
            && let Some((unit, bias)) = self.image_at(address.address_for_lookup(), board)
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

    /// Its unit and its bias.
    fn image_at(&mut self, address: u64, board: &mut Board) -> Option<(u32, u64)> {
        let place = self.images.partition_point(|image| image.code.end <= address);
        let is_current =
            |image: &&Image| image.code.contains(&address) && (self.checked.contains(&image.unit) || !image.is_stale());
        let found = match self.images.get(place).filter(is_current) {
            Some(image) => (image.unit, image.bias),
            None => {
                let (image, module) = Image::load(address, board)?;
                let (found, is_replaced) = ((image.unit, image.bias), |old: &mut Image| {
                    old.code.start < image.code.end && image.code.start < old.code.end
                });
                self.images.extract_if(.., is_replaced).for_each(|old| self.rules.remove_module(old.code.start));
                module.into_iter().for_each(|module| self.rules.add_module(module));
                self.images.insert(self.images.partition_point(|other| other.code.start < image.code.start), image);
                found
            }
        };
        self.checked.extend(Some(found.0).filter(|unit| !self.checked.contains(unit)));
        Some(found)
    }
}
