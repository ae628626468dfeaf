//! The program and its libraries, as they lie in this process.
//!
//! They are found in the dynamic linker's list for debuggers, with each read checked. Asking the linker would take its
//! lock inside `malloc`, which deadlocks in a child that was forked while another thread held it. Opening
//! `/proc/self/maps` would get a sandboxed program killed.

use std::ops::Range;

use framehop::{ExplicitModuleSectionInfo, Module};
use libc::{Elf64_Ehdr, Elf64_Phdr, PF_X, PT_GNU_EH_FRAME, PT_LOAD, PT_NOTE};

use crate::board::Board;
use crate::layout::Word;
use crate::layout::board::{self, FINGERPRINTED, Kind};
use crate::sys::stack::is_readable;

const PAGE: u64 = 4096;
const MOST_IMAGES: usize = 8192;
const NT_GNU_BUILD_ID: u32 = 3;
/// `DW_EH_PE_pcrel | DW_EH_PE_sdata4`, in which all linkers write the address of `.eh_frame`.
const RELATIVE_32: u8 = 0x1b;

unsafe extern "C" {
    /// A version, and then the first `link_map`.
    static _r_debug: [u64; 2];
}

pub struct Image {
    pub code: Range<u64>,
    pub unit: u32,
    /// What was added to the file's own addresses.
    pub bias: u64,
    header: u64,
    fingerprint: u64,
}

/// `None` unless both ends are mapped. The memory stays so if it is of an image that is on this thread's stack.
fn memory(address: u64, length: u64) -> Option<&'static [u8]> {
    let last = address.checked_add(length.checked_sub(1)?)?;
    let is_mapped = is_readable(address) && (address / PAGE == last / PAGE || is_readable(last));
    // SAFETY: see above. A wrong guess, which is read for a moment only, is of an image or a list entry that was there.
    is_mapped.then(|| unsafe { std::slice::from_raw_parts(address as *const u8, length as usize) })
}

/// The header, the bias and the name of the program, and then of the nearest library below `address`.
fn candidates(address: u64) -> impl Iterator<Item = (u64, u64, u64)> {
    // The start of a `link_map`: its bias, name, dynamic section and successor.
    let entry = |at: u64| memory(at, 32).map(bytemuck::pod_read_unaligned::<[u64; 4]>);
    // SAFETY: the linker keeps the structure, and `getauxval` only reads.
    let (first, segments, name) = unsafe {
        ((&raw const _r_debug[1]).read_volatile(), libc::getauxval(libc::AT_PHDR), libc::getauxval(libc::AT_EXECFN))
    };
    let program = (segments & !(PAGE - 1), entry(first).map_or(0, |[bias, ..]| bias), name);
    let library = std::iter::once_with(move || {
        let libraries = std::iter::successors(entry(first), |&[.., next]| entry(next)).take(MOST_IMAGES).skip(1);
        libraries.filter(|&[bias, ..]| bias <= address).max().map(|[bias, name, ..]| (bias, bias, name))
    });
    [program].into_iter().chain(library.flatten())
}

fn segments(header: u64) -> Option<&'static [Elf64_Phdr]> {
    let page = memory(header, PAGE).filter(|page| header.is_multiple_of(PAGE) && page.starts_with(b"\x7fELF\x02"))?;
    // SAFETY: the page is aligned and readable, and the table is checked to lie within it.
    unsafe {
        let Elf64_Ehdr { e_phoff: offset, e_phnum: count, .. } = *page.as_ptr().cast();
        let table = page.get(offset as usize..)?.get(..usize::from(count) * size_of::<Elf64_Phdr>())?;
        offset.is_multiple_of(8).then(|| std::slice::from_raw_parts(table.as_ptr().cast(), count.into()))
    }
}

impl Image {
    /// Notes the image that has `address` on the board. Also returns what the unwinder needs of it.
    pub fn load(address: u64, board: &mut Board) -> Option<(Self, Option<Module<&'static [u8]>>)> {
        let (header, bias, name, segments, code) = candidates(address).find_map(|(header, bias, name)| {
            let segments = segments(header)?;
            let code = segments.iter().filter(|segment| segment.p_type == PT_LOAD && segment.p_flags & PF_X != 0);
            let mut ranges = code.map(|code| {
                bias.wrapping_add(code.p_vaddr)..bias.wrapping_add(code.p_vaddr).wrapping_add(code.p_memsz)
            });
            Some((header, bias, name, segments, ranges.find(|range| range.contains(&address))?))
        })?;
        let of_type = |kind| segments.iter().filter(move |segment| segment.p_type == kind);
        // From an address of the file's own to the end of its segment.
        let from = |address: u64| {
            let segment = of_type(PT_LOAD).find(|segment| address.wrapping_sub(segment.p_vaddr) < segment.p_filesz)?;
            memory(bias.wrapping_add(address), segment.p_filesz - (address - segment.p_vaddr))
        };
        let build_id = of_type(PT_NOTE)
            .find_map(|notes| build_id(from(notes.p_vaddr)?.get(..notes.p_filesz as usize)?))
            .unwrap_or_default();
        let fingerprint = board::fingerprint(memory(header, FINGERPRINTED)?);
        let (unit, _) = board.append(Kind::Image, 0, 0, |image: &board::Image, _| {
            image.header.set(header);
            image.fingerprint.set(fingerprint);
            image.build_id_length.set(build_id.len() as u64);
            store(&image.build_id, build_id);
            let path = memory(name, size_of_val(&image.path) as u64).or_else(|| memory(name, PAGE - name % PAGE));
            store(&image.path, path.unwrap_or_default().split(|&byte| byte == 0).next().unwrap_or_default());
        })?;
        let module = of_type(PT_GNU_EH_FRAME).next().and_then(|&Elf64_Phdr { p_vaddr: index_address, .. }| {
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
            Some(Module::new(String::new(), code.clone(), bias, sections))
        });
        Some((Self { code, unit, bias, header, fingerprint }, module))
    }

    /// Whether it has been unloaded. Another library may have taken its place.
    pub fn is_stale(&self) -> bool {
        memory(self.header, FINGERPRINTED).map(board::fingerprint) != Some(self.fingerprint)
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
