//! The sampled blocks that have not been freed. `free` takes no lock: it tests a filter, and rarely walks a chain.
//!
//! Nodes are added under the sampler's lock and never leave their chain, so a walk is always safe. A node with an
//! address belongs to whoever owns that block.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};

use crate::layout::board::{COUNT_SCALE, Change, Sampler, Site, UNIT, VARIANCE_SCALE};
use crate::layout::word::shared_record;
use crate::layout::{Word, board};
use crate::sys::arena::Arena;

const FILTER_SLOTS: usize = 1 << 19;
const CHAINS: usize = 1 << 16;
/// A million nodes, which at the usual gap is a heap of 512 GiB.
pub const MOST_NODE_BYTES: usize = 32 << 20;
const VACANT: u64 = 0;
/// The block is inside `realloc`.
const RESERVED: u64 = 1;

/// How many live samples have each slot. A count that reaches the top stays there.
static FILTER: [AtomicU8; FILTER_SLOTS] = [const { AtomicU8::new(0) }; FILTER_SLOTS];
static HEADS: [AtomicPtr<Node>; CHAINS] = [const { AtomicPtr::new(std::ptr::null_mut()) }; CHAINS];
pub static SHARED: OnceLock<Shared> = OnceLock::new();

pub struct Shared {
    pub header: &'static board::Header,
    pub is_own: &'static AtomicBool,
    pub sampler: &'static Sampler,
    /// The board holds it too, but others may write there.
    pub sample_bytes: f64,
}

shared_record! {
    pub struct Node {
        pub address: Word,
        pub size: Word,
        pub site: Word,
        pub next: Word,
    }
}

/// Neighbours in the heap are neighbours in the filter, so it takes little cache.
#[inline(always)]
fn slot(address: usize) -> usize {
    ((address >> 6) ^ (address >> 21)) % FILTER_SLOTS
}

fn head(address: usize) -> &'static AtomicPtr<Node> {
    &HEADS[address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - CHAINS.ilog2())]
}

fn chain(head: &AtomicPtr<Node>) -> impl Iterator<Item = &'static Node> {
    // SAFETY: a link is null or a node, and nodes are private to the process and live for ever.
    let follow = |link: *const Node| unsafe { link.as_ref() };
    std::iter::successors(follow(head.load(Acquire)), move |node| follow(node.next.get() as *const Node))
}

/// False if the block is surely not sampled.
#[inline(always)]
pub fn is_suspect<T>(block: *mut T) -> bool {
    FILTER[slot(block.addr())].load(Relaxed) != 0
}

fn mark(address: usize, change: i8) {
    let _ = FILTER[slot(address)]
        .fetch_update(Relaxed, Relaxed, |count| count.checked_add_signed(change).filter(|_| count != u8::MAX));
}

/// Call it before the block is freed.
#[cold]
#[inline(never)]
pub fn forget(address: usize) {
    take(address).into_iter().for_each(Sample::count_as_freed);
}

/// A sampled block that may be about to be freed.
pub struct Sample {
    node: &'static Node,
    address: usize,
}

#[cold]
pub fn take(address: usize) -> Option<Sample> {
    let node = chain(head(address)).find(|node| address as u64 > RESERVED && node.address.get() == address as u64)?;
    node.address.set(RESERVED);
    Some(Sample { node, address })
}

impl Sample {
    pub fn put_back(self) {
        self.node.address.set(self.address as u64);
    }

    pub fn count_as_freed(self) {
        self.node.count(false);
        mark(self.address, -1);
        self.node.address.publish(VACANT);
    }
}

/// Where new nodes come from.
pub struct Nodes {
    pub arena: Arena,
    pub spare: &'static [Word],
}

impl Nodes {
    pub fn insert(&mut self, address: usize, size: usize, site: &'static Site) -> Option<()> {
        // It was freed by a call that is not followed.
        forget(address);
        let node = match chain(head(address)).find(|node| node.address.acquire() == VACANT) {
            Some(node) => node,
            None => {
                if self.spare.is_empty() {
                    self.spare = self.arena.allocate(64 * UNIT)?.1;
                }
                let node: &Node = Word::view(self.spare.split_off(..size_of::<Node>() / 8)?)?;
                node.next.set(head(address).load(Relaxed) as u64);
                head(address).store(std::ptr::from_ref(node).cast_mut(), Release);
                node
            }
        };
        node.size.set(size as u64);
        node.site.set(std::ptr::from_ref(site) as u64);
        node.count(true);
        mark(address, 1);
        node.address.publish(address as u64);
        Some(())
    }

    /// In a forked child, whose counts are all zero: it begins with the blocks that it inherited.
    pub fn count_again(&self) {
        let nodes = self.arena.words().chunks(size_of::<Node>() / 8).filter_map(Word::view::<Node>);
        nodes.filter(|node| node.address.get() != VACANT).for_each(|node| node.count(true));
    }
}

impl Node {
    /// A block is sampled with the probability p, and so stands for 1/p of its kind.
    fn count(&self, is_new: bool) {
        let Some(Shared { header, sampler, sample_bytes, .. }) =
            SHARED.get().filter(|shared| shared.is_own.load(Relaxed))
        else {
            return;
        };
        // SAFETY: `insert` stored a site, and sites live for ever.
        let (site, size) = (unsafe { &*(self.site.get() as *const Site) }, self.size.get());
        let p = if *sample_bytes <= 1.0 { 1.0 } else { -(-(size as f64) / sample_bytes).exp_m1() };
        let (bytes, blocks) = ((size as f64 / p).round() as u64, (COUNT_SCALE as f64 / p).round() as u64);
        let variance = ((size as f64 / p).powi(2) * (1.0 - p) / VARIANCE_SCALE) as u64;
        let add = |word: &Word, amount: u64| word.0.fetch_add(amount, Relaxed).wrapping_add(amount);
        let signed = |amount: u64| if is_new { amount } else { amount.wrapping_neg() };
        let counts = &site.counts;
        let live_bytes = add(&counts.live_bytes, signed(bytes));
        add(&counts.live_variance, signed(variance));
        add(if is_new { &counts.allocs } else { &counts.frees }, blocks);
        if is_new {
            add(&counts.total_bytes, bytes);
            for (word, value) in [(&counts.peak, live_bytes), (&counts.max_size, size), (&counts.not_min_size, !size)] {
                word.0.fetch_max(value, Relaxed);
            }
        }
        let unit = (std::ptr::from_ref(site).addr() - std::ptr::from_ref(*header).addr()) / UNIT;
        let place = sampler.changes_written.0.fetch_add(1, Relaxed) as usize % sampler.changes.len();
        sampler.changes[place].set(Change::new(unit as u32, live_bytes).0);
    }
}
