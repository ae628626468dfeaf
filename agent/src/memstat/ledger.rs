//! From the probes' events to the live blocks, and to what each site holds.
//!
//! A free is reported before it happens and an allocation after, so the events of one address come in their true order.
//! Calls are paired with their returns by the stack pointer, which also survives exceptions and fibers.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use ubdiag_ebpf::site;
use ubdiag_protocol::report::Usage;

use super::blocks::Blocks;
use super::{Look, Site};
use crate::stacks::Place;

/// Past this, threads share their sites. At twice as many, new stacks share one.
const SITES_BY_THREAD: usize = 100_000;
/// So do they once the sites have this many frames, which only deep recursion reaches first.
const MOST_FRAMES: usize = 6 << 20;
const MOST_CHANGES: usize = 4 << 20;
/// A call further down the stack than this is on another stack, and not inside the allocator.
const ALLOCATOR_STACK_BYTES: u64 = 64 << 10;

/// Where a block is counted, besides in the totals.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Booking {
    Exact(u32),
    /// It also stands for those that were passed over.
    Sampled(u32),
    PassedOver,
}

#[derive(Clone, Copy)]
struct Block {
    size: u64,
    booking: Booking,
}

pub struct Entry {
    pub kind: u8,
    pub ip: u64,
    pub sp: u64,
    /// The block that `realloc` was given.
    pub old_address: u64,
    pub size: u64,
}

struct Call {
    entry: Entry,
    booking: Booking,
    /// It is out of the table meanwhile, since its address may be another thread's before `realloc` returns.
    old: Option<Block>,
    /// The block that a call inside this one has returned, and so has been counted. This one may put a header in it.
    inner: Range<u64>,
}

#[derive(Default)]
struct Thread {
    calls: Vec<Call>,
    /// A `delete` and the `free` inside it both report the block.
    last_freed: u64,
}

#[derive(Default)]
pub struct Ledger {
    most_blocks: usize,
    sample_bytes: u64,
    blocks: Blocks<Block>,
    threads: HashMap<u32, Thread>,
    /// The stack, and then the thread as a place.
    index: HashMap<Arc<[Place]>, u32>,
    sites: Vec<(Site, [f64; 2])>,
    frames: usize,
    changes: Vec<(u32, u64)>,
    totals: Usage,
    is_sampled: bool,
    pub calls: u64,
    pub unknown_frees: u64,
    pub dropped: u64,
}

impl Ledger {
    pub fn new(most_blocks: usize, sample_bytes: u32) -> Self {
        Self { most_blocks, sample_bytes: sample_bytes.into(), ..Self::default() }
    }

    pub fn site(&mut self, tid: u32, stack: &mut Vec<Place>, wall_ns: impl FnOnce() -> u64) -> u32 {
        let key = |stack: &mut Vec<Place>, tid: u32| stack.push(Place { binary: u32::MAX, address: tid.into() });
        key(stack, tid);
        if let Some(&site) = self.index.get(&stack[..]) {
            return site;
        }
        let tid = if self.sites.len() < SITES_BY_THREAD && 2 * self.frames < MOST_FRAMES { tid } else { 0 };
        stack.pop();
        if tid == 0 && (self.sites.len() >= 2 * SITES_BY_THREAD || self.frames >= MOST_FRAMES) {
            stack.clear();
        }
        let frames = stack[..].into();
        key(stack, tid);
        *self.index.entry(stack[..].into()).or_insert_with(|| {
            let usage = Usage { first_seen_ns: Some(wall_ns()), ..Usage::default() };
            self.frames += stack.len();
            self.sites.push((Site { tid, stack: frames, usage, variance: 0.0 }, [0.0; 2]));
            self.sites.len() as u32 - 1
        })
    }

    /// Whether the call is made by the allocator itself. The outer one then counts for both.
    pub fn is_inner(&self, tid: u32, ip: u64, sp: u64) -> bool {
        let outer = self.threads.get(&tid).and_then(|thread| thread.calls.last()).map(|call| &call.entry);
        outer.is_some_and(|outer| {
            outer.kind != site::NEW
                && outer.sp.wrapping_sub(sp) < ALLOCATOR_STACK_BYTES
                && (outer.ip, outer.sp) != (ip, sp)
        })
    }

    pub fn enter(&mut self, tid: u32, entry: Entry, booking: Booking) {
        self.is_sampled |= !matches!(booking, Booking::Exact(_));
        if self.threads.len() > 1 << 16 {
            self.threads.retain(|_, thread| !thread.calls.is_empty());
        }
        let old = (entry.old_address != 0).then(|| self.blocks.remove(entry.old_address)).flatten();
        let thread = self.threads.entry(tid).or_default();
        // The others have ended unseen: by an exception, or by a jump to this function.
        thread.calls.retain(|outer| {
            outer.entry.kind == site::NEW && (1..ALLOCATOR_STACK_BYTES).contains(&outer.entry.sp.wrapping_sub(entry.sp))
        });
        thread.calls.push(Call { entry, booking, old, inner: 0..0 });
        thread.last_freed = 0;
    }

    /// `stored` is what `posix_memalign` has stored.
    pub fn leave(&mut self, tid: u32, sp: u64, is_of_new: bool, result: u64, stored: u64) {
        let Some(calls) = self.threads.get_mut(&tid).map(|thread| &mut thread.calls) else { return };
        let Some(place) =
            calls.iter().rposition(|call| call.entry.sp == sp && (call.entry.kind == site::NEW) == is_of_new)
        else {
            return;
        };
        let Some(Call { entry, booking, old, inner }) = calls.drain(place..).next() else { return };
        let address = match entry.kind {
            site::POSIX_MEMALIGN if result as u32 == 0 => stored,
            site::POSIX_MEMALIGN => 0,
            _ => result,
        };
        calls.iter_mut().for_each(|outer| outer.inner = address..address.saturating_add(entry.size.max(1)));
        self.calls += 1;
        let has_failed = address == 0 && entry.size != 0;
        match old {
            Some(old) if has_failed => drop(self.blocks.insert(entry.old_address, old)),
            Some(old) => self.count(old, false),
            None => self.unknown_frees += u64::from(entry.old_address != 0 && !has_failed),
        }
        if address != 0 && !inner.contains(&address) {
            self.allocate(address, Block { size: entry.size, booking });
        }
    }

    pub fn free(&mut self, tid: u32, address: u64) {
        if address != 0 && std::mem::replace(&mut self.threads.entry(tid).or_default().last_freed, address) != address {
            self.calls += 1;
            match self.blocks.remove(address) {
                Some(block) => self.count(block, false),
                None => self.unknown_frees += 1,
            }
        } else if let Some(block) = self.blocks.remove(address) {
            self.count(block, false);
        }
    }

    /// Their returns may be among events that were lost.
    pub fn forget_calls(&mut self) {
        for call in self.threads.drain().flat_map(|(_, thread)| thread.calls) {
            call.old.and_then(|old| self.blocks.insert(call.entry.old_address, old));
        }
    }

    fn allocate(&mut self, address: u64, block: Block) {
        if self.blocks.count() >= self.most_blocks {
            self.dropped += 1;
            return;
        }
        if let Some(missed) = self.blocks.insert(address, block) {
            self.count(missed, false);
        }
        self.count(block, true);
    }

    fn count(&mut self, Block { size, booking }: Block, is_new: bool) {
        book(&mut self.totals, size, size, is_new);
        *if is_new { &mut self.totals.allocs } else { &mut self.totals.frees } += 1;
        let (place, p) = match booking {
            Booking::Exact(place) => (place, 1.0),
            Booking::Sampled(place) => (place, (size.max(1) as f64 / self.sample_bytes as f64).min(1.0)),
            Booking::PassedOver => return,
        };
        let ((site, blocks), weight) = (&mut self.sites[place as usize], size as f64 / p);
        book(&mut site.usage, weight.round() as u64, size, is_new);
        blocks[usize::from(!is_new)] += 1.0 / p;
        site.variance += if is_new { 1.0 } else { -1.0 } * weight * weight * (1.0 - p);
        if self.changes.len() < MOST_CHANGES {
            self.changes.push((place, site.usage.current));
        }
    }

    pub fn look(&mut self) -> Look {
        let rounded = |(site, [allocs, frees]): &(Site, [f64; 2])| Site {
            usage: Usage { allocs: allocs.round() as u64, frees: frees.round() as u64, ..site.usage },
            variance: site.variance.max(0.0),
            ..site.clone()
        };
        let changes = std::mem::take(&mut self.changes);
        Look {
            sites: self.sites.iter().map(rounded).collect(),
            // What is kept of too many is of no use, since it is not the latest.
            has_gap: changes.len() == MOST_CHANGES,
            changes: if changes.len() == MOST_CHANGES { Vec::new() } else { changes },
            sample_bytes: self.is_sampled.then_some(self.sample_bytes),
            exact_totals: Some(self.totals),
            places: self.blocks.places(),
            dropped: self.dropped,
        }
    }
}

fn book(usage: &mut Usage, bytes: u64, size: u64, is_new: bool) {
    if is_new {
        (usage.current, usage.total) = (usage.current.saturating_add(bytes), usage.total.saturating_add(bytes));
        usage.peak = usage.peak.max(usage.current);
        usage.sizes = Some(usage.sizes.map_or((size, size), |(least, most)| (least.min(size), most.max(size))));
    } else {
        usage.current = usage.current.saturating_sub(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enter(ledger: &mut Ledger, tid: u32, kind: u8, sp: u64, old_address: u64, size: u64) {
        if !ledger.is_inner(tid, kind.into(), sp) {
            let booking = Booking::Exact(ledger.site(tid, &mut Vec::new(), || 0));
            ledger.enter(tid, Entry { kind, ip: kind.into(), sp, old_address, size }, booking);
        }
    }

    fn totals(ledger: &Ledger) -> [u64; 3] {
        [ledger.totals.current, ledger.totals.allocs, ledger.totals.frees]
    }

    #[test]
    fn an_address_that_realloc_gives_up_may_be_reused_before_it_returns() {
        let mut ledger = Ledger::new(10, 1);
        enter(&mut ledger, 1, site::MALLOC, 900, 0, 10);
        ledger.leave(1, 900, false, 0xa0, 0);
        enter(&mut ledger, 1, site::REALLOC, 900, 0xa0, 200);
        enter(&mut ledger, 2, site::MALLOC, 500, 0, 3);
        ledger.leave(2, 500, false, 0xa0, 0);
        ledger.leave(1, 900, false, 0xb0, 0);
        assert_eq!(totals(&ledger), [203, 3, 1]);
    }

    #[test]
    fn a_new_that_throws_or_calls_malloc_leaves_each_block_counted_once() {
        let mut ledger = Ledger::new(10, 1);
        enter(&mut ledger, 1, site::NEW, 900, 0, 1 << 60);
        for (outer_sp, address) in [(800, 0xa0), (900, 0xb0)] {
            enter(&mut ledger, 1, site::NEW, outer_sp, 0, 8);
            enter(&mut ledger, 1, site::CALLOC, 700, 0, 8);
            enter(&mut ledger, 1, site::MALLOC, 600, 0, 8);
            for (sp, is_of_new) in [(600, false), (700, false), (outer_sp, true)] {
                ledger.leave(1, sp, is_of_new, address, 0);
            }
        }
        assert_eq!(totals(&ledger), [16, 2, 0]);
    }

    #[test]
    fn blocks_past_the_limit_are_counted_as_dropped() {
        let mut ledger = Ledger::new(2, 1);
        for address in 1..=5 {
            enter(&mut ledger, 1, site::MALLOC, 900, 0, 1);
            ledger.leave(1, 900, false, address, 0);
        }
        assert_eq!((totals(&ledger), ledger.dropped), ([2, 2, 0], 3));
    }
}
