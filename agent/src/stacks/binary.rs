//! A program or library of an observed process.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::process::maps::Line;
use gimli::UnwindSection;
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Object, ObjectSection};

use super::mapped::Bytes;
use crate::process::Process;

pub type Elf<'a> = ElfFile64<'a, object::LittleEndian>;

const DEBUG_DIRECTORY: &str = "/usr/lib/debug";
/// Further ones have no names.
const MOST_BINARIES: usize = 8192;

#[derive(Default)]
pub struct Binary {
    pub path: String,
    /// In hexadecimal, or empty.
    pub build_id: String,
    /// `None` if the file is gone or is no ELF file.
    pub contents: Option<Contents>,
}

pub struct Contents {
    pub file: File,
    /// Its debug information, if that is in a file of its own.
    pub debug_file: Option<File>,
    pub has_dwarf: bool,
    bytes: Bytes,
    code: Vec<Segment>,
    functions: OnceLock<Vec<Range<u64>>>,
}

struct Segment {
    offsets: Range<u64>,
    address: u64,
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn build_id(elf: &Elf) -> String {
    hex(elf.build_id().ok().flatten().unwrap_or_default())
}

/// The first 8 bytes of its executable's.
pub fn short_build_id(process: &Process) -> Option<u64> {
    let bytes = Bytes::map(&File::open(process.path("exe")).ok()?).ok()?;
    Some(u64::from_be_bytes(*Elf::parse(&*bytes).ok()?.build_id().ok()??.first_chunk()?))
}

impl Binary {
    fn new(path: &str, file: File, process: Option<&Process>) -> Option<Self> {
        let bytes = Bytes::map(&file).ok()?;
        let elf = Elf::parse(&*bytes).ok()?;
        let endian = elf.endian();
        let is_code = |header: &&object::elf::ProgramHeader64<_>| {
            header.p_type(endian) == object::elf::PT_LOAD && header.p_flags(endian) & object::elf::PF_X != 0
        };
        let segment = |header: &object::elf::ProgramHeader64<_>| {
            let (offset, length) = header.file_range(endian);
            Segment { offsets: offset..offset.saturating_add(length), address: header.p_vaddr(endian) }
        };
        let (code, has_dwarf) =
            (elf.elf_program_headers().iter().filter(is_code).map(segment).collect(), elf.has_debug_symbols());
        let debug_file = process.filter(|_| !has_dwarf).and_then(|process| find_debug_file(process, path, &elf));
        let build_id = build_id(&elf);
        let contents = Contents { file, debug_file, has_dwarf, bytes, code, functions: OnceLock::new() };
        Some(Self { path: path.into(), build_id, contents: Some(contents) })
    }

    pub fn elf(&self) -> Option<Elf<'_>> {
        Elf::parse(&*self.contents.as_ref()?.bytes).ok()
    }

    fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.contents.iter().flat_map(|contents| &contents.code)
    }

    /// What a mapping adds to the file's own addresses. Without the file they are taken to be its offsets.
    pub fn bias(&self, mapping: &Line) -> u64 {
        let (start, end) = (mapping.offset, mapping.offset.saturating_add(mapping.range.end - mapping.range.start));
        let segment = self.segments().find(|segment| segment.offsets.start < end && start < segment.offsets.end);
        let shift = segment.map_or(0, |segment| segment.address.wrapping_sub(segment.offsets.start));
        mapping.range.start.wrapping_sub(start).wrapping_sub(shift)
    }

    /// The offsets in the file from `address` to the end of its segment.
    pub fn offsets_from(&self, address: u64) -> Option<Range<u64>> {
        self.segments().find_map(|segment| {
            let offset = segment.offsets.start.checked_add(address.checked_sub(segment.address)?)?;
            segment.offsets.contains(&offset).then_some(offset..segment.offsets.end)
        })
    }

    pub fn code_from(&self, address: u64) -> Option<&[u8]> {
        let offsets = self.offsets_from(address)?;
        self.contents.as_ref()?.bytes.get(offsets.start as usize..offsets.end as usize)
    }

    /// The addresses and bytes of a section.
    pub(super) fn section(&self, name: &str) -> Option<(Range<u64>, Bytes)> {
        let elf = self.elf()?;
        let section = elf.section_by_name(name)?;
        let (offset, length) = section.file_range()?;
        Some((
            section.address()..section.address().checked_add(length)?,
            self.contents.as_ref()?.bytes.part(offset, length)?,
        ))
    }

    /// By the unwinding tables, which stripping leaves in.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let functions = self.contents.as_ref()?.functions.get_or_init(|| self.functions().unwrap_or_default());
        let after = functions.partition_point(|function| function.start <= address);
        functions[..after].last().filter(|function| function.contains(&address)).cloned()
    }

    fn functions(&self) -> Option<Vec<Range<u64>>> {
        let (addresses, bytes) = self.section(".eh_frame")?;
        let table = gimli::EhFrame::new(&bytes, gimli::LittleEndian);
        let bases = gimli::BaseAddresses::default().set_eh_frame(addresses.start);
        let (mut entries, mut functions) = (table.entries(&bases), Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            if let gimli::CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(gimli::EhFrame::cie_from_offset)
            {
                functions.push(entry.initial_address()..entry.end_address());
            }
        }
        functions.sort_unstable_by_key(|function| function.start);
        Some(functions)
    }
}

/// Only a file that proves to belong to the binary is taken.
fn find_debug_file(process: &Process, path: &str, elf: &Elf) -> Option<File> {
    let (id, link) = (build_id(elf), elf.gnu_debuglink().ok().flatten());
    let by_id = id.split_at_checked(2).map(|(first, rest)| format!("{DEBUG_DIRECTORY}/.build-id/{first}/{rest}.debug"));
    let directory = path.rsplit_once('/').map_or("", |(directory, _)| directory);
    let by_link = link.into_iter().flat_map(|(name, _)| {
        let places = [directory.into(), format!("{directory}/.debug"), format!("{DEBUG_DIRECTORY}{directory}")];
        places.map(|place: String| format!("{place}/{}", String::from_utf8_lossy(name)))
    });
    let in_its_root =
        by_id.clone().into_iter().chain(by_link).filter_map(|path| process.open_in_root(Path::new(&path)));
    let belongs = |file: &File| {
        let Ok(bytes) = Bytes::map(file) else { return false };
        Elf::parse(&*bytes).is_ok_and(|debug| match id.is_empty() {
            _ if !debug.has_debug_symbols() && debug.symbol_table().is_none() => false,
            true => link.is_some_and(|(_, checksum)| crc32fast::hash(&bytes) == checksum),
            false => build_id(&debug) == id,
        })
    };
    in_its_root.chain(by_id.into_iter().flat_map(File::open)).find(belongs)
}

/// The binaries of one observation, each opened once. A binary keeps its place for good.
pub struct Binaries {
    pub list: Vec<Arc<Binary>>,
    /// By device, inode and time of change, or for a binary without a file by its path and build id.
    known: HashMap<(u64, u64, i64, String), u32>,
}

impl Default for Binaries {
    fn default() -> Self {
        Self {
            list: ["[unknown]", "[kernel]"]
                .map(|path| Arc::new(Binary { path: path.into(), ..Binary::default() }))
                .into(),
            known: HashMap::new(),
        }
    }
}

impl Binaries {
    /// The place of code that is in no file.
    pub const UNKNOWN: u32 = 0;
    pub const KERNEL: u32 = 1;

    pub fn of_mapping(&mut self, process: &Process, mapping: &Line) -> u32 {
        match mapping.path {
            b"[vdso]" => self.add((0, 0, 0, "[vdso]".into()), || own_vdso().unwrap_or_default()),
            _ if mapping.inode == 0 => Self::UNKNOWN,
            path => self.of_file(process, &String::from_utf8_lossy(path), process.open_mapped(mapping), ""),
        }
    }

    /// If `build_id` is given, a file with another is not taken.
    pub fn of_file(&mut self, process: &Process, path: &str, file: Option<File>, build_id: &str) -> u32 {
        let without_file = || Binary { path: path.into(), build_id: build_id.into(), contents: None };
        let opened = file.and_then(|file| {
            let metadata = file.metadata().ok()?;
            let identity =
                (metadata.dev(), metadata.ino(), metadata.mtime() ^ metadata.mtime_nsec() << 32, String::new());
            Some(self.add(identity, || Binary::new(path, file, Some(process)).unwrap_or_else(without_file)))
        });
        let is_right = |&place: &u32| build_id.is_empty() || self.list[place as usize].build_id == build_id;
        opened.filter(is_right).unwrap_or_else(|| self.add((0, 0, 0, format!("{build_id} {path}")), without_file))
    }

    fn add(&mut self, identity: (u64, u64, i64, String), open: impl FnOnce() -> Binary) -> u32 {
        if self.list.len() >= MOST_BINARIES && !self.known.contains_key(&identity) {
            return Self::UNKNOWN;
        }
        *self.known.entry(identity).or_insert_with(|| {
            self.list.push(Arc::new(open()));
            self.list.len() as u32 - 1
        })
    }
}

/// It is the same in every process.
fn own_vdso() -> Option<Binary> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let range = Line::all(&maps).find(|line| line.path == b"[vdso]")?.range;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, range.start).ok()?;
    let file = File::from(rustix::fs::memfd_create("vdso", rustix::fs::MemfdFlags::CLOEXEC).ok()?);
    file.write_all_at(&bytes, 0).ok()?;
    Binary::new("[vdso]", file, None)
}
