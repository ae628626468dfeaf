//! A *board* is a memfd in which a process keeps its MemPoint counts or its heap samples. Readers find it through
//! `/proc/PID`. It is a [`Header`] and then records, which are only ever appended.

use bytemuck::{Pod, Zeroable};

use super::Word;
use super::text::SharedName;
use super::word::shared_record;

pub const MAGIC: u64 = u64::from_le_bytes(*b"ubdiagB\0") | super::VERSION << 56;
/// Records begin at multiples of this, and refer to each other in these units.
pub const UNIT: usize = 64;
pub const MOST_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    MemPoint,
    Heap,
}

impl Subject {
    pub const fn file_name(self) -> &'static str {
        match self {
            Self::MemPoint => "ubdiag-mempoint",
            Self::Heap => "ubdiag-heap",
        }
    }
}

shared_record! {
    pub struct Header {
        pub magic: Word,
        /// Published after the record that it covers is complete.
        pub used_units: Word,
        /// Events for which there was no room.
        pub dropped: Word,
        pub spare: [Word; 5],
        /// Says which agent is to watch the process.
        pub region: SharedName,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Key = 1,
    Cell,
    Fields,
    Sampler,
    Image,
    Site,
}

/// The first word of each record: its kind, its length, and the unit of the record that it belongs to.
#[derive(Clone, Copy)]
pub struct Head(pub u64);

impl Head {
    pub fn new(kind: Kind, units: usize, owner: u32) -> Self {
        Self(kind as u64 | (units as u64) << 8 | u64::from(owner) << 32)
    }

    pub fn is(self, kind: Kind) -> bool {
        self.0 as u8 == kind as u8
    }

    pub fn units(self) -> usize {
        (self.0 as u32 >> 8) as usize
    }

    pub fn owner(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// The records of a board, each with its unit.
pub fn records(board: &[Word]) -> impl Iterator<Item = (u32, Head, &[Word])> {
    let mut rest = board.get(size_of::<Header>() / 8..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (unit, head) = ((board.len() - rest.len()) * 8 / UNIT, Head(rest.first()?.get()));
        Some((unit as u32, head, rest.split_off(..head.units().max(1) * UNIT / 8)?))
    })
}

pub const MOST_KEYS: usize = 1024;
/// A thread passes this many objects of a key straight on to `Key::settled`, which keeps the peak of quiet keys exact.
pub const EXACT_OBJECTS: u64 = 4096;
/// After that it holds back up to this much, plus the size of its last object.
pub const SLACK_BYTES: u64 = 16 << 10;

shared_record! {
    pub struct Key {
        pub head: Word,
        /// What the USDT probes call it.
        pub id: Word,
        pub first_seen_ns: Word,
        /// Live bytes, but for what the cells hold back. It is signed.
        pub settled: Word,
        pub spare: [Word; 4],
        pub category: SharedName,
        pub name: SharedName,
    }
}

shared_record! {
    /// One thread's counts of one key.
    pub struct Cell {
        pub head: Word,
        pub allocs: Word,
        pub frees: Word,
        pub total: Word,
        /// Signed.
        pub unsettled: Word,
        /// The most that `settled` and `unsettled` have come to.
        pub peak: Word,
        /// The complement, so that 0 means none.
        pub not_min_size: Word,
        pub max_size: Word,
    }
}

shared_record! {
    pub struct Fields {
        pub head: Word,
        /// Odd while the snapshot is being written.
        pub version: Word,
        pub snapshot: [Word; size_of::<Snapshot>() / 8],
    }
}

/// The buffer of the `struct_snapshot` probe, as UbDiag defines it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Snapshot {
    pub type_name: [u8; 32],
    pub field_count: u16,
    pub reserved: u16,
    pub static_total: u32,
    pub heap_total: u32,
    pub padding: u32,
    pub fields: [FieldSnapshot; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FieldSnapshot {
    pub name: [u8; 16],
    pub static_size: u32,
    pub heap_size: u32,
    pub kind: u8,
    pub spare: [u8; 3],
}

const _: () = assert!(size_of::<Snapshot>() == 496 && size_of::<Cell>() == UNIT);

pub const MOST_FRAMES: usize = 128;
/// Counts of blocks are estimates, kept in these fractions.
pub const COUNT_SCALE: u64 = 256;
/// Variances are kept in this many square bytes.
pub const VARIANCE_SCALE: f64 = 4096.0;

shared_record! {
    /// The first record of a heap board.
    pub struct Sampler {
        pub head: Word,
        /// The mean gap between samples.
        pub sample_bytes: Word,
        pub changes_written: Word,
        /// An address of a sampled block for each MiB that has had one, by which readers tell the allocator's mappings.
        pub places: [Word; 2048],
        /// A ring of [`Change`]. Readers replay it, since only they know which sites share a row and so a peak.
        pub changes: [Word; 16384],
    }
}

/// A site's unit, and its live bytes after a sample or a free.
#[derive(Clone, Copy)]
pub struct Change(pub u64);

impl Change {
    const BYTES_BITS: u32 = 44;

    pub fn new(site: u32, live_bytes: u64) -> Self {
        Self(u64::from(site) << Self::BYTES_BITS | live_bytes.min((1 << Self::BYTES_BITS) - 1))
    }

    pub fn site(self) -> u32 {
        (self.0 >> Self::BYTES_BITS) as u32
    }

    pub fn live_bytes(self) -> u64 {
        self.0 & ((1 << Self::BYTES_BITS) - 1)
    }
}

/// The start of a file: its ELF header, the sizes of its segments, and as a rule its build id.
pub const FINGERPRINTED: u64 = 1024;

pub fn fingerprint(start: &[u8]) -> u64 {
    start.as_chunks().0.iter().fold(0, |hash: u64, &word| hash.rotate_left(5).wrapping_add(u64::from_ne_bytes(word)))
}

shared_record! {
    /// A program or library that was on a sampled stack. It may have been unloaded since.
    pub struct Image {
        pub head: Word,
        /// The address of its ELF header.
        pub header: Word,
        pub fingerprint: Word,
        pub build_id_length: Word,
        pub build_id: [Word; 4],
        /// As it was loaded by, and perhaps cut short.
        pub path: [Word; 32],
    }
}

shared_record! {
    /// The samples of one stack on one thread. The frames follow, innermost first, each a [`Frame`].
    pub struct Site {
        pub head: Word,
        /// 0 once there are too many sites to keep threads apart.
        pub tid: Word,
        pub frames: Word,
        pub first_seen_ns: Word,
        pub counts: SiteCounts,
    }
}

shared_record! {
    pub struct SiteCounts {
        pub live_bytes: Word,
        pub live_variance: Word,
        pub total_bytes: Word,
        pub allocs: Word,
        pub frees: Word,
        pub peak: Word,
        /// The complement, so that 0 means none.
        pub not_min_size: Word,
        pub max_size: Word,
    }
}

/// The unit of an [`Image`], and an address in that file's own terms.
#[derive(Clone, Copy)]
pub struct Frame(pub u64);

impl Frame {
    const ADDRESS_BITS: u32 = 44;

    pub fn new(image: u32, address: u64) -> Self {
        Self(u64::from(image) << Self::ADDRESS_BITS | address & ((1 << Self::ADDRESS_BITS) - 1))
    }

    pub fn image(self) -> u32 {
        (self.0 >> Self::ADDRESS_BITS) as u32
    }

    pub fn address(self) -> u64 {
        self.0 & ((1 << Self::ADDRESS_BITS) - 1)
    }
}

const _: () = assert!(MOST_BYTES / UNIT <= 1 << 20);
