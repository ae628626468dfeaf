//! Where a process has its code, and unwinding a copy of one of its stacks.

use std::ops::Range;

use crate::process::maps::Line;
use framehop::{ExplicitModuleSectionInfo, FrameAddress, MayAllocateDuringUnwind, Module, Unwinder, UnwinderNative};
use ubdiag_ebpf::Registers;

use super::Binaries;
use super::mapped::Bytes;
use crate::process::Process;

const MOST_FRAMES: usize = 256;

pub type Cache = framehop::CacheNative<MayAllocateDuringUnwind>;

/// An instruction, by its binary's place in a [`Binaries`] and that file's own address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub binary: u32,
    pub address: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub binary: u32,
    pub bias: u64,
    /// The inode and the offset, by which a mapping is recognised without opening its file.
    source: (u64, u64),
}

#[derive(Clone, Default)]
pub struct AddressSpace {
    /// In the order of their addresses.
    pub mappings: Vec<Mapping>,
    unwinder: UnwinderNative<Bytes, MayAllocateDuringUnwind>,
}

/// How an unwinding went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Walk {
    /// The end of the highest word that was read.
    pub top: u64,
    /// It reached the thread's first frame.
    pub is_whole: bool,
    /// It wanted more of the stack than was copied.
    pub is_cut_short: bool,
    /// It met code that is in no known mapping.
    pub is_lost: bool,
}

impl AddressSpace {
    /// Takes in `/proc/PID/maps`. Without `adds_new` it only forgets what is no longer mapped.
    pub fn update(&mut self, process: &Process, binaries: &mut Binaries, maps: &[u8], adds_new: bool) {
        let lines = Vec::from_iter(Line::all(maps).filter(Line::is_code));
        let is_same = |mapping: &Mapping, line: &Line| {
            (&mapping.range, mapping.source) == (&line.range, (line.inode, line.offset))
        };
        self.remove(|mapping| !lines.iter().any(|line| is_same(mapping, line)));
        for line in lines.iter().filter(|_| adds_new) {
            if self.mapping_at(line.range.start).is_none() {
                let binary = binaries.of_mapping(process, line);
                self.add(binaries, line, binary);
            }
        }
    }

    /// It replaces whatever it overlaps.
    pub fn add(&mut self, binaries: &Binaries, line: &Line, binary: u32) {
        self.remove(|mapping| mapping.range.start < line.range.end && line.range.start < mapping.range.end);
        let file = &binaries.list[binary as usize];
        let bias = if binary == Binaries::UNKNOWN { 0 } else { file.bias(line) };
        let ((eh_frame_svma, eh_frame), (eh_frame_hdr_svma, eh_frame_hdr)) =
            (file.section(".eh_frame").unzip(), file.section(".eh_frame_hdr").unzip());
        let debug_frame = file.section(".debug_frame").map(|(_, bytes)| bytes);
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            debug_frame,
            ..Default::default()
        };
        self.unwinder.add_module(Module::new(String::new(), line.range.clone(), bias, sections));
        let place = self.mappings.partition_point(|mapping| mapping.range.start < line.range.start);
        self.mappings
            .insert(place, Mapping { range: line.range.clone(), binary, bias, source: (line.inode, line.offset) });
    }

    fn remove(&mut self, mut is_gone: impl FnMut(&Mapping) -> bool) {
        for mapping in self.mappings.extract_if(.., |mapping| is_gone(mapping)) {
            self.unwinder.remove_module(mapping.range.start);
        }
    }

    fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        let place = self.mappings.partition_point(|mapping| mapping.range.end <= address);
        self.mappings.get(place).filter(|mapping| mapping.range.contains(&address))
    }

    /// Appends the frames, innermost first. `stack` begins at the stack pointer.
    pub fn unwind(&self, cache: &mut Cache, registers: Registers, stack: &[u8], places: &mut Vec<Place>) -> Walk {
        let Registers { ip, sp, fp, .. } = registers;
        #[cfg(target_arch = "x86_64")]
        let mut state = framehop::UnwindRegsNative::new(ip, sp, fp);
        #[cfg(target_arch = "aarch64")]
        let mut state = framehop::UnwindRegsNative::new_with_ptr_auth_mask(
            framehop::aarch64::PtrAuthMask(u64::MAX >> 16),
            registers.lr,
            sp,
            fp,
        );
        let (mut walk, mut address) = (Walk { top: sp, ..Walk::default() }, FrameAddress::InstructionPointer(ip));
        for _ in 0..MOST_FRAMES {
            let Some(mapping) = self.mapping_at(address.address_for_lookup()) else {
                return Walk { is_lost: true, ..walk };
            };
            places.push(Place {
                binary: mapping.binary,
                address: address.address_for_lookup().wrapping_sub(mapping.bias),
            });
            let mut read = |at: u64| {
                let word = stack.get(at.checked_sub(sp).ok_or(())? as usize..).and_then(<[u8]>::first_chunk);
                // Far beyond it, the address is no part of this stack but a register taken for a frame pointer.
                walk.is_cut_short |= word.is_none() && at - sp < 1 << 20;
                word.map(|&word| u64::from_ne_bytes(word)).inspect(|_| walk.top = walk.top.max(at + 8)).ok_or(())
            };
            match self
                .unwinder
                .unwind_frame(address, &mut state, cache, &mut read)
                .map(|next| next.and_then(FrameAddress::from_return_address))
            {
                Ok(Some(caller)) => address = caller,
                ended => return Walk { is_whole: ended.is_ok(), ..walk },
            }
        }
        walk
    }
}
