//! Which blocks there are, and every decision about them: which to read, to roll up and to drop. No I/O.
//!
//! The blocks form a forest. Each batch is in exactly one root, and a block that has been rolled up is only a finer
//! view of part of its parent.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ubdiag_protocol::report::Window;

use super::block::{Block, BlockId};
use super::file::{File, FileId};

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

pub struct Tier {
    pub seconds: u64,
    pub kept_for: u64,
}

/// The tiers of 10 seconds and 10 minutes keep the number of blocks in any window small.
pub const TIERS: [Tier; 6] = [
    Tier { seconds: 1, kept_for: 16 * MINUTE },
    Tier { seconds: 10, kept_for: 31 * MINUTE },
    Tier { seconds: MINUTE, kept_for: 6 * HOUR + 10 * MINUTE },
    Tier { seconds: 10 * MINUTE, kept_for: 7 * HOUR },
    Tier { seconds: HOUR, kept_for: 3 * DAY },
    Tier { seconds: DAY, kept_for: 30 * DAY },
];
/// How long a stretch stays open for stragglers before it is rolled up.
pub const GRACE_SECONDS: u64 = 2;
/// What a file takes up at the least.
const FILE_BLOCK: u64 = 4096;

#[derive(Clone, Default)]
pub struct Catalog {
    blocks: BTreeMap<BlockId, Arc<Block>>,
    rolled_up: HashSet<BlockId>,
}

/// Blocks that hold each call of `window` once, and no other call.
pub struct Plan {
    pub window: Window,
    pub blocks: Vec<Arc<Block>>,
}

/// What the rules on dropping need to know of a file.
struct Candidate<'a> {
    file: &'a Arc<File>,
    tier: u8,
    end: u64,
    is_rolled_up: bool,
}

impl Catalog {
    pub fn insert(&mut self, block: Arc<Block>, is_rolled_up: bool) {
        self.rolled_up.extend(block.index.children.iter().filter(|child| self.blocks.contains_key(child)));
        self.rolled_up.extend(is_rolled_up.then_some(block.id));
        self.blocks.insert(block.id, block);
    }

    /// Returns the file's blocks that were roots.
    pub fn remove_file(&mut self, id: FileId) -> Vec<Arc<Block>> {
        let removed = self.blocks.extract_if((id, 0)..=(id, u32::MAX), |_, _| true);
        removed.filter(|(id, _)| !self.rolled_up.remove(id)).map(|(_, block)| block).collect()
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Arc<Block>> {
        self.blocks.values()
    }

    pub fn roots(&self) -> impl Iterator<Item = &Arc<Block>> {
        self.blocks().filter(|block| !self.rolled_up.contains(&block.id))
    }

    pub fn is_root(&self, id: &BlockId) -> bool {
        self.blocks.contains_key(id) && !self.rolled_up.contains(id)
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<File>> {
        self.blocks().filter(|block| block.id.1 == 0).map(|block| &block.file)
    }

    pub fn bytes(&self) -> u64 {
        self.files().map(|file| file.length.next_multiple_of(FILE_BLOCK)).sum()
    }

    pub fn span(&self) -> Option<Window> {
        self.roots().map(|block| block.index.window).reduce(Window::hull)
    }

    /// The window grows where it would cut through a block whose finer parts are gone.
    pub fn plan(&self, mut window: Window) -> Plan {
        loop {
            let (mut blocks, mut unseen, asked) = (Vec::new(), Vec::from_iter(self.roots()), window);
            while let Some(block) = unseen.pop() {
                let own = block.index.window;
                if asked.contains(own) {
                    blocks.push(block.clone());
                } else if asked.overlaps(own) {
                    match block.index.children.iter().map(|child| self.blocks.get(child)).collect::<Option<Vec<_>>>() {
                        Some(children) if !children.is_empty() => unseen.extend(children),
                        _ => window = window.hull(own),
                    }
                }
            }
            if window == asked {
                return Plan { window, blocks };
            }
        }
    }

    /// Sets of roots that are each ready to become one block of `tier`. None reaches across a mark, so that the totals
    /// between marks stay exact in every tier. `marks` are in order.
    pub fn due_for_roll_up(&self, tier: usize, sealed_until: u64, marks: &[u64]) -> Vec<Vec<Arc<Block>>> {
        let (mut sets, seconds) = (BTreeMap::<_, Vec<_>>::new(), TIERS[tier].seconds);
        for block in self.roots().filter(|block| usize::from(block.index.tier) + 1 == tier) {
            let from = block.index.window.from;
            if (from / seconds + 1) * seconds + GRACE_SECONDS <= sealed_until {
                sets.entry((from / seconds, marks.partition_point(|&mark| mark <= from)))
                    .or_default()
                    .push(block.clone());
            }
        }
        sets.into_values().collect()
    }

    /// Files past their tier's time, and then enough to get under the caps: the finest and oldest of those that have
    /// been rolled up, and only after all of these the oldest that have not.
    ///
    /// `downtime`, before this start, does not age a file: it may be no more than a clock that is wrong.
    pub fn due_for_dropping(&self, now: u64, downtime: Window, disk_cap: u64, memory_cap: u64) -> Vec<Arc<File>> {
        let blocks = Vec::from_iter(self.blocks());
        let describe = |blocks: &[&'_ Arc<Block>]| Candidate {
            file: &self.blocks[&blocks[0].id].file,
            tier: blocks[0].index.tier,
            end: blocks.iter().map(|block| block.index.window.to).max().unwrap_or(0),
            is_rolled_up: blocks.iter().all(|block| self.rolled_up.contains(&block.id)),
        };
        let mut candidates: Vec<_> = blocks.chunk_by(|a, b| a.id.0 == b.id.0).map(describe).collect();
        candidates.sort_by_key(|file| {
            (
                !file.is_expired(now, downtime),
                !file.is_rolled_up,
                if file.is_rolled_up { file.tier } else { 0 },
                file.end,
            )
        });
        let size = |candidate: &Candidate| candidate.file.length.next_multiple_of(FILE_BLOCK);
        let used = |on_disk| {
            candidates.iter().filter(|candidate| candidate.file.is_on_disk() == on_disk).map(size).sum::<u64>()
        };
        let mut excess = [used(false).saturating_sub(memory_cap), used(true).saturating_sub(disk_cap)];
        let is_due = |candidate: &&Candidate| {
            let excess = &mut excess[usize::from(candidate.file.is_on_disk())];
            let is_due = candidate.is_expired(now, downtime) || *excess > 0;
            *excess = excess.saturating_sub(size(candidate));
            is_due
        };
        candidates.iter().filter(is_due).map(|candidate| candidate.file.clone()).collect()
    }
}

impl Candidate<'_> {
    fn is_expired(&self, now: u64, downtime: Window) -> bool {
        let last = TIERS.len() - 1;
        let tier = if self.is_rolled_up { usize::from(self.tier).min(last) } else { last };
        self.end + TIERS[tier].kept_for + if self.end <= downtime.from { downtime.seconds() } else { 0 } <= now
    }
}
