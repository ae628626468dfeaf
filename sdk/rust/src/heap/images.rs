//! The program and its libraries, as they lie in this process.
//!
//! They are found in `/proc/self/maps`. Asking the dynamic linker would take its lock inside `malloc`, which deadlocks
//! in a child that was forked while another thread held it.

use std::ops::Range;

use framehop::{ExplicitModuleSectionInfo, Module};
use libc::{Elf64_Ehdr, Elf64_Phdr, PT_GNU_EH_FRAME, PT_LOAD, PT_NOTE};
use rustix::fs::{Mode, OFlags};

use crate::board::Board;
use crate::layout::Word;
use crate::layout::board::{self, Kind};
use crate::layout::maps::Line;
use crate::sys::stack;

/// The ELF header, the segments' sizes and as a rule the build id.
const FINGERPRINTED: usize = 1024;
const NT_GNU_BUILD_ID: u32 = 3;
/// `DW_EH_PE_pcrel | DW_EH_PE_sdata4`, in which all linkers write the address of `.eh_frame`.
const RELATIVE_32: u8 = 0x1b;

pub struct Image {
    pub code: Range<u64>,
    /// 0 for code that is in no file.
    header: u64,
    inode: u64,
    path: Box<[u8]>,
    /// Set when it is first seen on a stack, which keeps it from being unloaded while it is read.
    pub loaded: Option<Loaded>,
}

#[derive(Clone, Copy)]
pub struct Loaded {
    pub unit: u32,
    /// What was added to the file's own addresses.
    pub bias: u64,
    fingerprint: u64,
}

/// In the order of their addresses.
pub fn find() -> Vec<Image> {
    let (maps, mut images, mut first) = (read_maps().unwrap_or_default(), Vec::new(), (0, 0));
    for line in Line::all(&maps) {
        if line.offset == 0 && line.inode != 0 && line.access.starts_with(b"r") && first.0 != line.inode {
            first = (line.inode, line.range.start);
        }
        if line.is_code() {
            let header = if line.inode != 0 && first.0 == line.inode { first.1 } else { 0 };
            images.push(Image { code: line.range, header, inode: line.inode, path: line.path.into(), loaded: None });
        }
    }
    images
}

/// By raw system calls, which are no cancellation points.
fn read_maps() -> Option<Vec<u8>> {
    let file = rustix::fs::open(c"/proc/self/maps", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut maps = Vec::new();
    loop {
        maps.try_reserve(4096).ok()?;
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut maps)).ok()? == 0 {
            return Some(maps);
        }
    }
}

/// # Safety
/// The memory stays mapped while the result is used.
unsafe fn memory(address: u64, length: u64) -> &'static [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(address as *const u8, length as usize) }
}

impl Image {
    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.code, self.header, self.inode) == (&other.code, other.header, other.inode)
    }

    /// Whether another library has taken its place.
    pub fn is_stale(&self) -> bool {
        self.loaded.is_some_and(|loaded| loaded.unit != 0 && Some(loaded.fingerprint) != self.fingerprint())
    }

    fn fingerprint(&self) -> Option<u64> {
        // SAFETY: a header begins a page, which has just been found readable.
        let bytes = stack::is_readable(self.header).then(|| unsafe { memory(self.header, FINGERPRINTED as u64) })?;
        let words = bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
        Some(words.fold(0, |hash: u64, word| hash.rotate_left(5).wrapping_add(word)))
    }

    /// Notes the image on the board, and returns what the unwinder needs of it.
    pub fn load(&mut self, board: &mut Board) -> Option<Module<&'static [u8]>> {
        self.loaded = Some(Loaded { unit: 0, bias: 0, fingerprint: 0 });
        let (fingerprint, segments) = (self.fingerprint()?, self.segments()?);
        let of_type = |kind| segments.iter().filter(move |segment| segment.p_type == kind);
        let bias = self.header.wrapping_sub(of_type(PT_LOAD).find(|segment| segment.p_offset == 0)?.p_vaddr);
        // From `address` to the end of its segment, if that is mapped. A file may be mapped without being loaded.
        let from = |address: u64| {
            let holds = |segment: &&Elf64_Phdr| address.wrapping_sub(segment.p_vaddr) < segment.p_filesz;
            let length = of_type(PT_LOAD).find(holds).map(|segment| segment.p_vaddr + segment.p_filesz - address)?;
            let start = bias.wrapping_add(address);
            // SAFETY: the unwinder reads it only for a frame of this image, after `is_stale` has said no.
            [start, start + length - 1].into_iter().all(stack::is_readable).then(|| unsafe { memory(start, length) })
        };
        let build_id =
            of_type(PT_NOTE).find_map(|notes| build_id(from(notes.p_vaddr)?.get(..notes.p_filesz as usize)?));
        self.loaded = Some(Loaded { unit: self.note(board, build_id.unwrap_or_default())?, bias, fingerprint });

        let index_address = of_type(PT_GNU_EH_FRAME).next()?.p_vaddr;
        let index = from(index_address).filter(|index| index.get(1) == Some(&RELATIVE_32))?;
        let frames_address =
            (index_address + 4).wrapping_add_signed(i32::from_ne_bytes(*index.get(4..)?.first_chunk()?).into());
        let frames = from(frames_address)?;
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma: Some(frames_address..frames_address + frames.len() as u64),
            eh_frame: Some(frames),
            eh_frame_hdr_svma: Some(index_address..index_address + index.len() as u64),
            eh_frame_hdr: Some(index),
            ..Default::default()
        };
        Some(Module::new(String::new(), self.code.clone(), bias, sections))
    }

    fn segments(&self) -> Option<&'static [Elf64_Phdr]> {
        // SAFETY: `fingerprint` has found the page readable, and the table is checked to lie within it.
        unsafe {
            let header = &*(self.header as *const Elf64_Ehdr);
            let end = header.e_phoff.checked_add(u64::from(header.e_phnum) * size_of::<Elf64_Phdr>() as u64)?;
            (header.e_ident.starts_with(b"\x7fELF\x02") && header.e_phoff.is_multiple_of(8) && end <= 4096)
                .then(|| std::slice::from_raw_parts((self.header + header.e_phoff) as *const _, header.e_phnum.into()))
        }
    }

    fn note(&self, board: &mut Board, build_id: &[u8]) -> Option<u32> {
        let fill = |image: &board::Image, _: &[Word]| {
            image.inode.set(self.inode);
            image.build_id_length.set(build_id.len().min(size_of_val(&image.build_id)) as u64);
            store(&image.build_id, build_id);
            store(&image.path, &self.path[self.path.len().saturating_sub(size_of_val(&image.path))..]);
        };
        board.append(Kind::Image, 0, 0, fill).map(|(unit, _)| unit)
    }
}

fn store(words: &[Word], bytes: &[u8]) {
    for (word, bytes) in words.iter().zip(bytes.chunks(8)) {
        word.set(u64::from_ne_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))));
    }
}

fn build_id(mut notes: &[u8]) -> Option<&[u8]> {
    loop {
        let [name_length, length, kind]: [u32; 3] = bytemuck::pod_read_unaligned(notes.split_off(..12)?);
        let name = notes.split_off(..(name_length as usize).next_multiple_of(4))?;
        let content = notes.split_off(..(length as usize).next_multiple_of(4))?;
        if (name, kind) == (b"GNU\0", NT_GNU_BUILD_ID) {
            return content.get(..length as usize);
        }
    }
}
