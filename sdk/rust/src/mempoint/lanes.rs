//! The process's keys, and which cells each thread counts in.
//!
//! A *lane* says where one thread's cells are. Lanes are never freed: that of an exited thread goes to a new one. A
//! lane is used by its thread alone, and `is_busy` keeps signal handlers out of it.
#![allow(unsafe_code)]

use std::cell::Cell as Mutable;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};

use bytemuck::Zeroable;

use crate::board::Board;
use crate::layout::board::{Cell, Fields, Key, Kind, MOST_KEYS, Subject};
use crate::layout::region::Region;
use crate::layout::text::Name;
use crate::recorder;
use crate::sys::arena::Replica;
use crate::sys::lock::Lock;
use crate::sys::memory::MappedBox;
use crate::sys::{clock, os, tls};

/// Further threads share the first lane, under the lock.
const MOST_LANES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Slot {
    pub cell: &'static Cell,
    pub key: &'static Key,
}

/// By key.
#[derive(Zeroable)]
struct Lane([Mutable<(Option<&'static Cell>, Option<&'static Key>)>; MOST_KEYS]);

struct Counts {
    board: Board,
    tables: MappedBox<Tables>,
    /// Ids begin at 1.
    last_key: usize,
    lanes: usize,
    lanes_before_sweep: usize,
    /// The counts as they were when a `fork` began. By the time that its child runs, the parent has moved on.
    before_fork: Option<Replica>,
    forks: usize,
}

#[derive(Zeroable)]
struct Tables {
    /// The units of each key's record and of its fields.
    keys: [[u32; 2]; MOST_KEYS],
    /// With its thread, or 0.
    lanes: [(u32, Option<MappedBox<Lane>>); MOST_LANES],
}

static COUNTS: Lock<Option<Counts>> = Lock::new(None);

/// The id of all keys in a process that has no memory to count in. Callers keep it, where they would ask again after a 0.
const NO_BOARD: u32 = u32::MAX;
/// That of a key for which the board has no room. Its objects count as dropped.
const NO_ROOM: u32 = MOST_KEYS as u32;

/// The id of the key with these names. It is never 0.
pub fn register(category: &[u8], name: &[u8]) -> u32 {
    // There is no second try, since a board that came later would lack the keys before it without a word.
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    let region = recorder::process::region();
    COUNTS.with(|counts| {
        if counts.is_none() && !HAS_FAILED.load(Relaxed) {
            *counts = Counts::new(region);
            HAS_FAILED.store(counts.is_none(), Relaxed);
        }
    });
    with_counts(|counts| counts.register([category, name].map(Name::new)).or(Some(NO_ROOM))).unwrap_or(NO_BOARD)
}

/// For a program that chooses its region after its first object.
pub fn follow_region() {
    let region = recorder::process::region();
    COUNTS.with(|counts| {
        counts
            .iter()
            .filter(|counts| counts.board.is_own.load(Relaxed))
            .for_each(|counts| counts.board.set_region(region))
    });
}

fn with_counts<R>(work: impl FnOnce(&mut Counts) -> Option<R>) -> Option<R> {
    COUNTS.with(|counts| {
        let counts = counts.as_mut()?;
        if !counts.board.is_own.load(Relaxed) {
            counts.leave_parent();
        }
        work(counts)
    })
}

pub fn with_fields(key: u32, write: impl FnOnce(&Fields)) {
    with_counts(|Counts { board, tables, .. }| {
        let [key, fields] = tables.keys.get_mut(key as usize).filter(|[key, _]| *key != 0)?;
        if *fields == 0 {
            *fields = board.append::<Fields>(Kind::Fields, *key, 0, |_, _| ())?.0;
        }
        board.arena.get(*fields).map(write)
    });
}

/// The sizes are passed along, and not captured, so that they stay in registers.
#[inline(always)]
pub fn with_slot(key: u32, size: u64, old_size: u64, count: impl Fn(Slot, u64, u64)) {
    tls::with(
        #[inline(always)]
        |local| {
            // SAFETY: a lane lives for ever, and this one is this thread's.
            let lane = unsafe { local.memory_lane.load(Relaxed).cast::<Lane>().as_ref() };
            match lane.and_then(|lane| lane.slot(key)).filter(|_| !local.is_counting.load(Relaxed)) {
                Some(slot) => {
                    local.is_counting.store(true, Relaxed);
                    compiler_fence(SeqCst);
                    count(slot, size, old_size);
                    compiler_fence(SeqCst);
                    local.is_counting.store(false, Relaxed);
                }
                None => count_slowly(key, size, old_size, count),
            }
        },
    );
}

#[cold]
#[inline(never)]
fn count_slowly(key: u32, size: u64, old_size: u64, count: impl Fn(Slot, u64, u64)) {
    if matches!(key, 0 | NO_BOARD) {
        return;
    }
    with_counts(|counts| {
        match counts.lane_of_this_thread().and_then(|lane| counts.slot(lane, key)) {
            Some(slot) => count(slot, size, old_size),
            None => counts.board.header.dropped.add(1),
        }
        Some(())
    });
}

impl Lane {
    #[inline(always)]
    fn slot(&self, key: u32) -> Option<Slot> {
        let (cell, key) = self.0.get(key as usize)?.get();
        Some(Slot { cell: cell?, key: key? })
    }
}

impl Counts {
    fn new(region: Option<Region>) -> Option<Self> {
        let (tables, board) = (MappedBox::zeroed().ok()?, Board::new(Subject::MemPoint, region)?);
        Some(Self { board, tables, last_key: 0, lanes: 1, lanes_before_sweep: 0, before_fork: None, forks: 0 })
    }

    fn register(&mut self, names: [Name; 2]) -> Option<u32> {
        let is_it = |&id: &usize| {
            let key = self.board.arena.get::<Key>(self.tables.keys[id][0]);
            key.is_some_and(|key| [&key.category, &key.name].map(Name::load) == names)
        };
        if let Some(id) = (1..=self.last_key).find(is_it).or((self.last_key == MOST_KEYS - 1).then_some(self.last_key))
        {
            return Some(id as u32);
        }
        let id = self.last_key + 1;
        let [category, name] = if id == MOST_KEYS - 1 { [Name::new(b"(other)"); 2] } else { names };
        (self.tables.keys[id][0], _) = self.board.append(Kind::Key, 0, 0, |key: &Key, _| {
            key.id.set(id as u64);
            category.store(&key.category);
            name.store(&key.name);
        })?;
        self.last_key = id;
        Some(id as u32)
    }

    fn slot(&mut self, lane: &Lane, key: u32) -> Option<Slot> {
        if lane.slot(key).is_none() {
            let unit = Some(self.tables.keys.get(key as usize)?[0]).filter(|&unit| unit != 0)?;
            let record: &Key = self.board.arena.get(unit)?;
            if record.first_seen_ns.get() == 0 {
                record.first_seen_ns.set(clock::wall_ns());
            }
            // Twice the room, since processors fetch cache lines in pairs.
            let (_, cell) = self.board.append(Kind::Cell, unit, 8, |_, _| ())?;
            lane.0[key as usize].set((Some(cell), Some(record)));
        }
        lane.slot(key)
    }

    /// The shared lane in a signal handler that interrupted counting, or if there is no other.
    fn lane_of_this_thread(&mut self) -> Option<&'static Lane> {
        tls::with(|local| {
            let mut lane = local.memory_lane.load(Relaxed).cast_const().cast::<Lane>();
            if local.is_counting.load(Relaxed) {
                lane = self.lane(0)?;
            } else if lane.is_null() {
                let place = self.vacant_place().unwrap_or(0);
                lane = self.lane(place)?;
                if place != 0 {
                    self.tables.lanes[place].0 = os::tid();
                    local.memory_lane.store(lane.cast_mut().cast(), Relaxed);
                }
            }
            // SAFETY: a lane lives for ever, and is this thread's or is used under the lock.
            unsafe { lane.as_ref() }
        })
    }

    fn lane(&mut self, place: usize) -> Option<*const Lane> {
        let lane = &mut self.tables.lanes[place].1;
        if lane.is_none() {
            *lane = MappedBox::zeroed().ok().map(MappedBox::wiped_on_fork);
        }
        lane.as_deref().map(std::ptr::from_ref)
    }

    fn vacant_place(&mut self) -> Option<usize> {
        let lanes = &mut self.tables.lanes[1..self.lanes];
        if self.lanes >= self.lanes_before_sweep && lanes.iter().all(|(tid, _)| *tid != 0) {
            let pid = os::pid();
            lanes.iter_mut().filter(|(tid, _)| os::has_exited(pid, *tid)).for_each(|(tid, _)| *tid = 0);
            // Growing by a quarter between sweeps makes their cost constant per thread.
            let held = 1 + lanes.iter().filter(|(tid, _)| *tid != 0).count();
            self.lanes_before_sweep = held + held / 4 + 1;
        }
        lanes.iter().position(|(tid, _)| *tid == 0).map(|place| place + 1).or_else(|| {
            (self.lanes < MOST_LANES).then(|| {
                self.lanes += 1;
                self.lanes - 1
            })
        })
    }

    fn leave_parent(&mut self) {
        self.board.publish();
        self.before_fork.take().inspect(|replica| replica.restore(&self.board.arena));
        self.board.publish_length();
        self.forks = 0;
        let own = tls::with(|local| local.memory_lane.load(Relaxed).cast_const().cast::<Lane>());
        for (tid, lane) in &mut self.tables.lanes[..self.lanes] {
            *tid = if lane.as_deref().is_some_and(|lane| std::ptr::eq(lane, own)) { os::tid() } else { 0 };
        }
    }
}

extern "C" fn before_fork() {
    COUNTS.with(|counts| {
        if let Some(counts) = counts {
            (counts.before_fork, counts.forks) = (Replica::of(&counts.board.arena), counts.forks + 1);
        }
    });
}

extern "C" fn after_fork_in_parent() {
    COUNTS.with(|counts| {
        if let Some(counts) = counts {
            counts.forks = counts.forks.saturating_sub(1);
            counts.before_fork.take_if(|_| counts.forks == 0);
        }
    });
}

/// # Safety
/// The caller is the only thread of a process that has just been forked.
unsafe extern "C" fn after_fork_in_child() {
    let leave_parent = |counts: &mut Option<Counts>, was_locked: bool| {
        if let Some(counts) = counts {
            // Another thread may have been replacing it.
            std::mem::forget(counts.before_fork.take_if(|_| was_locked));
            counts.leave_parent();
        }
    };
    // SAFETY: the caller's promise.
    unsafe { COUNTS.reset(leave_parent) }
}

/// Runs at load time, for the reasons that the recorder's does.
#[cfg_attr(not(feature = "disabled"), used, unsafe(link_section = ".init_array.00101"))]
#[cfg_attr(feature = "disabled", expect(dead_code, reason = "nothing is counted"))]
static WATCH_FORKS: extern "C" fn() = {
    extern "C" fn watch() {
        os::around_fork(Some(before_fork), Some(after_fork_in_parent), after_fork_in_child);
    }
    watch
};
