//! Choosing allocations, and booking them under their stacks.
//!
//! The gaps between samples are exponential in bytes. So each byte is equally likely to be chosen, whatever the
//! pattern of sizes, and the estimates have no bias.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};

use super::live::{self, Nodes, SHARED, Shared};
use super::unwind::Unwinder;
use crate::board::Board;
use crate::layout::Word;
use crate::layout::board::{self, Kind, MOST_BYTES, Site, SiteCounts, Subject};
use crate::sys::arena::Arena;
use crate::sys::lock::Lock;
use crate::sys::memory::MappedBox;
use crate::sys::stack::{self, Registers};
use crate::sys::{clock, os, tls};

const DEFAULT_SAMPLE_BYTES: u64 = 512 << 10;

struct Sampler {
    board: Board,
    nodes: Nodes,
    /// Small fiber stacks have no room for the unwinder.
    stack: Option<MappedBox<stack::Room>>,
    index: Option<Index>,
    /// Takes what finds no room under its own stack.
    other: &'static Site,
}

/// All that uses the heap. It is begun anew if a `fork` caught it half changed.
#[derive(Default)]
struct Index {
    unwinder: Unwinder,
    /// The frames, and then the thread.
    key: Vec<u64>,
    sites: HashMap<Box<[u64]>, &'static Site, BuildHasherDefault<DefaultHasher>>,
}

static SAMPLER: Lock<Option<Sampler>> = Lock::new(None);
static HAS_STARTED: AtomicBool = AtomicBool::new(false);

/// It changes with each allocation, so a wrapper can tell whether the function that it called has counted.
#[inline(always)]
pub fn countdown() -> u64 {
    tls::with(|local| local.bytes_to_sample.load(Relaxed) ^ local.random.load(Relaxed))
}

/// Counts an allocation. If this is true, pass it to [`sample`], whether or not it succeeds.
#[inline(always)]
pub fn is_due(size: usize) -> bool {
    tls::with(|local| {
        let (left, is_due) = local.bytes_to_sample.load(Relaxed).overflowing_sub(size as u64);
        if !is_due {
            local.bytes_to_sample.store(left, Relaxed);
        }
        is_due
    })
}

/// Returns `block`.
#[cold]
#[inline(never)]
pub fn sample(block: *mut u8, size: usize) -> *mut u8 {
    let registers = Registers::here();
    // The sampler's own allocations come back here.
    if tls::with(|local| local.is_sampling.load(Relaxed)) {
        return block;
    }
    unsampled(|| {
        tls::with(|local| {
            let sample_bytes = SHARED
                .get()
                .or_else(start)
                .filter(|shared| shared.is_own.load(Relaxed))
                .map(|shared| shared.sample_bytes);
            let gap = || sample_bytes.map_or(u64::MAX, |mean| draw_gap(&local.random, mean));
            // A thread begins with no gap drawn.
            let is_chosen = local.random.load(Relaxed) != 0 || gap() < size as u64;
            if is_chosen && !block.is_null() && sample_bytes.is_some() {
                SAMPLER.with(|sampler| sampler.as_mut().map(|sampler| sampler.record(block.addr(), size, registers)));
            }
            local.bytes_to_sample.store(gap(), Relaxed);
        });
    });
    block
}

/// Runs work that is not the program's: what it allocates is not sampled, and `errno` is kept.
pub fn unsampled(work: impl FnOnce()) {
    tls::with(|local| {
        let was_sampling = local.is_sampling.swap(true, Relaxed);
        compiler_fence(SeqCst);
        os::keeping_errno(work);
        compiler_fence(SeqCst);
        local.is_sampling.store(was_sampling, Relaxed);
    });
}

fn draw_gap(state: &std::sync::atomic::AtomicU64, mean: f64) -> u64 {
    let seed = Some(state.load(Relaxed)).filter(|&seed| seed != 0);
    let mut random = fastrand::Rng::with_seed(seed.unwrap_or_else(|| clock::wall_ns() ^ u64::from(os::tid()) << 40));
    let gap = -mean * (1.0 - random.f64()).ln();
    state.store(random.get_seed().max(1), Relaxed);
    if mean <= 1.0 { 0 } else { gap as u64 }
}

fn start() -> Option<&'static Shared> {
    let is_first = SAMPLER.with(|sampler| {
        let is_first = !HAS_STARTED.swap(true, Relaxed);
        if is_first {
            *sampler = Sampler::new();
        }
        is_first
    });
    if is_first {
        os::around_fork(None, None, after_fork_in_child);
    }
    SHARED.get()
}

impl Sampler {
    fn new() -> Option<Self> {
        let sample_bytes = os::number_from_environment(c"UBDIAG_HEAP_SAMPLE_BYTES").filter(|&bytes| bytes > 0);
        let sample_bytes = sample_bytes.unwrap_or(DEFAULT_SAMPLE_BYTES);
        let nodes = Nodes { arena: Arena::private(live::MOST_NODE_BYTES).ok()?, spare: &[] };
        let (stack, mut board) = (MappedBox::zeroed().ok()?, Board::new(Subject::Heap, os::region_from_environment())?);
        let (_, sampler) =
            board.append(Kind::Sampler, 0, 0, |sampler: &board::Sampler, _| sampler.sample_bytes.set(sample_bytes))?;
        let other = append_site(&mut board, &[], 0)?;
        SHARED
            .set(Shared { header: board.header, is_own: board.is_own, sampler, sample_bytes: sample_bytes as f64 })
            .ok()?;
        Some(Self { board, nodes, stack: Some(stack), index: None, other })
    }

    fn on_own_stack(&mut self, work: impl FnOnce(&mut Self)) {
        if let Some(mut room) = self.stack.take().or_else(|| MappedBox::zeroed().ok()) {
            stack::run_on(&mut room, || work(self));
            self.stack = Some(room);
        }
    }

    fn record(&mut self, address: usize, size: usize, registers: Registers) {
        self.on_own_stack(|Self { board, nodes, index, other, .. }| {
            let site = index.get_or_insert_default().site(board, registers).unwrap_or(other);
            if nodes.insert(address, size, site).is_none() {
                board.header.dropped.add(1);
            }
        });
        if let Some(Shared { sampler, .. }) = SHARED.get() {
            sampler.places[((address >> 20) ^ (address >> 31)) % sampler.places.len()].set(address as u64);
        }
    }

    fn leave_parent(&mut self) {
        self.board.publish();
        let zero = |word: &Word| word.set(0);
        for (_, _, site) in board::records(self.board.arena.words()).filter(|(_, head, _)| head.is(Kind::Site)) {
            site.iter().take(size_of::<Site>() / 8).rev().take(size_of::<SiteCounts>() / 8).for_each(zero);
        }
        SHARED.get().map(|shared| &shared.sampler.changes_written).into_iter().for_each(zero);
        self.nodes.count_again();
    }
}

impl Index {
    fn site(&mut self, board: &mut Board, registers: Registers) -> Option<&'static Site> {
        self.unwinder.unwind(board, registers, &mut self.key);
        let (frames, is_crowded) = (self.key.len(), board.arena.used() > MOST_BYTES / 8);
        // Threads that come and go would otherwise fill the board with the same few stacks.
        let tid = if is_crowded { 0 } else { os::tid() };
        self.key.push(tid.into());
        if let Some(site) = self.sites.get(&self.key[..]) {
            return Some(site);
        }
        let site = append_site(board, &self.key[..frames], tid)?;
        self.sites.try_reserve(1).ok()?;
        self.sites.insert(self.key[..].into(), site);
        Some(site)
    }
}

fn append_site(board: &mut Board, frames: &[u64], tid: u32) -> Option<&'static Site> {
    let fill = |site: &Site, words: &[Word]| {
        site.tid.set(tid.into());
        site.frames.set(frames.len() as u64);
        site.first_seen_ns.set(clock::wall_ns());
        words.iter().zip(frames).for_each(|(word, &frame)| word.set(frame));
    };
    board.append(Kind::Site, 0, frames.len(), fill).map(|(_, site)| site)
}

unsafe extern "C" fn after_fork_in_child() {
    let leave_parent = |sampler: &mut Option<Sampler>, was_locked: bool| {
        if let Some(sampler) = sampler {
            std::mem::forget(sampler.index.take_if(|_| was_locked));
            sampler.leave_parent();
        }
        // Or parent and child would choose the same allocations.
        tls::with(|local| [&local.random, &local.bytes_to_sample].map(|word| word.store(0, Relaxed)));
    };
    // SAFETY: this runs in a child that has just been forked.
    os::keeping_errno(|| unsafe { SAMPLER.reset(leave_parent) });
}
