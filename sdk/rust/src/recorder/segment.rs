//! This process's segment file, and the allocation of records in it. Allocation takes no lock.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustix::fs::{self, FlockOperation, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};

use crate::layout::control::UNTRUSTED;
use crate::layout::region::{Path, Region, SegmentName, UNFINISHED};
use crate::layout::segment::{Header, Label, Labels, Lane, Loss, MAGIC, RING_PAGES, UNIT, UNITS_PER_PAGE};
use crate::layout::text::{Name, hash_pair};
use crate::layout::{Shared, VERSION};
use crate::sys::memory::{Mapping, Records};
use crate::sys::{clock, os};

/// Small steps keep the slowest call short.
const GROWTH_PAGES: u32 = 8;
/// For each size of ring after the first, the pages of such rings beyond which a process gets no more of that size.
const RING_BUDGETS: [u32; RING_PAGES.len() - 1] = [4096, 2048];
const PAGE_UNITS: u32 = UNITS_PER_PAGE as u32;

/// Who writes a segment.
#[derive(Clone, Copy)]
pub struct Writer {
    pub uid: u32,
    pub program: Name,
    pub executable: Name,
}

impl Writer {
    pub fn program_hash(&self) -> u32 {
        hash_pair(&self.executable, &self.program)
    }
}

pub struct Segment {
    mapping: Mapping,
    path: Path,
    inode: u64,
    /// Set when growth fails, so that a full `/dev/shm` costs one attempt a second and not one a call.
    starved: AtomicBool,
    /// Of the rings that threads have grown into.
    larger_ring_pages: AtomicU32,
}

impl Segment {
    pub fn create(region: &Region, writer: &Writer) -> Result<Self> {
        let mut id = clock::wall_ns().to_le_bytes();
        // The time will do early in boot, when there is no randomness yet.
        let _ = rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::NONBLOCK);
        let name = SegmentName { uid: writer.uid, program: writer.program_hash(), id: u64::from_le_bytes(id) };
        // Readers take an unlocked segment for a dead one, so it gets its name only when it is locked and whole.
        let unfinished = region.segment(name, UNFINISHED);
        let private = Mode::RUSR | Mode::WUSR;
        let file = fs::open(unfinished.as_c_str(), UNTRUSTED | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, private)?;
        let finish = || {
            fs::fchmod(&file, private)?;
            fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
            let segment = Self::map(&file, region.segment(name, ""), GROWTH_PAGES)?;
            let header = segment.header();
            writer.program.store(&header.program);
            writer.executable.store(&header.executable);
            header.pid.set(os::pid());
            header.pages.set(1);
            header.version.set(VERSION);
            header.magic.set(MAGIC);
            fs::rename(unfinished.as_c_str(), segment.path.as_c_str())?;
            Ok(segment)
        };
        finish().inspect_err(|_| _ = fs::unlink(unfinished.as_c_str()))
    }

    pub fn map(file: &OwnedFd, path: Path, pages: u32) -> Result<Self> {
        let inode = fs::fstat(file)?.st_ino;
        Ok(Self {
            mapping: Mapping::new(file, pages)?,
            path,
            inode,
            starved: AtomicBool::new(false),
            larger_ring_pages: AtomicU32::new(0),
        })
    }

    #[inline(always)]
    pub fn header(&self) -> &Header {
        self.mapping.header()
    }

    #[inline(always)]
    pub fn records(&self) -> Records<'_> {
        self.mapping.records()
    }

    /// False once the file has been deleted, replaced or cut short.
    pub fn is_in_place(&self) -> bool {
        let reserved = i64::from(self.mapping.reserved_pages() * PAGE_UNITS) * UNIT as i64;
        match fs::lstat(self.path.as_c_str()) {
            Ok(Stat { st_ino, st_size, .. }) => st_ino == self.inode && st_size >= reserved,
            Err(error) => error != Errno::NOENT,
        }
    }

    pub fn is_starved(&self) -> bool {
        self.starved.load(Relaxed)
    }

    pub fn allow_growth(&self) {
        self.starved.store(false, Relaxed);
    }

    #[cold]
    pub fn count_losses(&self, loss: Loss, calls: u64) {
        self.header().lost[loss as usize].0.fetch_add(calls, Relaxed);
    }

    /// Takes zeroed units from the page that `lane` is filling, so that threads share no cache lines.
    pub fn allocate<T: Shared>(&self, lane: &Lane, label: Label) -> Option<(u32, &T)> {
        let units = size_of::<T>().div_ceil(UNIT) as u32;
        let mut unit = lane.free_unit.get();
        if unit.is_multiple_of(PAGE_UNITS) || unit % PAGE_UNITS + units > PAGE_UNITS {
            unit = self.take_pages(1)? + 1;
        }
        lane.free_unit.set(unit.wrapping_add(units));
        Some((unit, self.label(unit, label)?))
    }

    /// Takes a page for one large record.
    pub fn allocate_page<T: Shared>(&self, label: Label) -> Option<(u32, &T)> {
        let unit = self.take_pages(1)? + 1;
        Some((unit, self.label(unit, label)?))
    }

    pub fn label<T: Shared>(&self, unit: u32, label: Label) -> Option<&T> {
        let labels: &Labels = self.records().get(unit - unit % PAGE_UNITS)?;
        labels[(unit % PAGE_UNITS) as usize].publish(label.encode());
        self.records().get(unit)
    }

    /// Takes the pages of a thread's ring number `ring`, and returns the unit of the first one's record.
    pub fn allocate_ring(&self, ring: usize) -> Option<u32> {
        let pages = *RING_PAGES.get(ring)?;
        let first = match ring.checked_sub(1) {
            None => self.take_pages(pages)?,
            Some(larger) => {
                let spend = |spent: u32| spent.checked_add(pages).filter(|&total| total <= RING_BUDGETS[larger]);
                self.larger_ring_pages.try_update(Relaxed, Relaxed, spend).ok()?;
                // Counters come first: a larger ring that finds no room does not starve them, and uses up its budget.
                self.take_pages_with(pages, |page| self.reserve(page, pages).is_ok())?
            }
        };
        self.label::<Labels>(first + 1, Label::Ring { pages: pages as u16 }).map(|_| first + 1)
    }

    /// An agent that knows of no ring sleeps until a file grows, so the first one makes this file grow.
    pub fn announce_ring(&self) {
        if self.header().rings.0.fetch_add(1, Release) == 0 {
            let _ = self.reserve(self.mapping.reserved_pages(), 0);
        }
    }

    /// The first unit of the first of `count` fresh pages.
    fn take_pages(&self, count: u32) -> Option<u32> {
        self.take_pages_with(count, |page| !self.is_starved() && self.reserve_or_starve(page, count))
    }

    fn take_pages_with(&self, count: u32, grow_from: impl Fn(u32) -> bool) -> Option<u32> {
        let reserve = |page: u32| {
            let reserved = self.mapping.reserved_pages();
            // A count beyond what is reserved is damage, and must not make the file grow.
            page.checked_add(count).filter(|&end| end <= reserved || page <= reserved && grow_from(page))
        };
        Some(self.header().pages.0.try_update(Release, Relaxed, reserve).ok()? * PAGE_UNITS)
    }

    fn reserve_or_starve(&self, page: u32, count: u32) -> bool {
        let grown = self.reserve(page, count);
        if grown == Err(Errno::FBIG) {
            self.header().full.set(1);
        }
        self.starved.store(grown.is_err(), Relaxed);
        grown.is_ok()
    }

    fn reserve(&self, page: u32, count: u32) -> Result<()> {
        let file = fs::open(self.path.as_c_str(), UNTRUSTED | OFlags::RDWR, Mode::empty())?;
        if fs::fstat(&file)?.st_ino != self.inode {
            return Err(Errno::NOENT);
        }
        self.mapping.reserve(&file, page + count.max(GROWTH_PAGES))
    }
}
