//! The live blocks, in a small table for each region of the address space. One large table would stall the reader of
//! the probes for a tenth of a second whenever it grew, and miss the cache at every call.

use foldhash::HashMap;

const REGION_BITS: u32 = 18;
/// Up to this many, a region is remembered after its last block has gone: it is still the allocator's.
const MOST_REMEMBERED: usize = 1 << 17;

struct Region<Block> {
    /// Of a block that it has had.
    address: u64,
    blocks: HashMap<u32, Block>,
}

pub struct Blocks<Block> {
    regions: HashMap<u64, Region<Block>>,
    count: usize,
}

impl<Block> Default for Blocks<Block> {
    fn default() -> Self {
        Self { regions: HashMap::default(), count: 0 }
    }
}

impl<Block> Blocks<Block> {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn insert(&mut self, address: u64, block: Block) -> Option<Block> {
        let region = self
            .regions
            .entry(address >> REGION_BITS)
            .or_insert_with(|| Region { address, blocks: HashMap::default() });
        let replaced = region.blocks.insert(address as u32, block);
        self.count += usize::from(replaced.is_none());
        replaced
    }

    pub fn remove(&mut self, address: u64) -> Option<Block> {
        let blocks = &mut self.regions.get_mut(&(address >> REGION_BITS))?.blocks;
        let removed = blocks.remove(&(address as u32))?;
        self.count -= 1;
        if blocks.is_empty() {
            blocks.shrink_to(7);
            if self.regions.len() > MOST_REMEMBERED {
                self.regions.remove(&(address >> REGION_BITS));
            }
        }
        Some(removed)
    }

    /// An address in each region.
    pub fn places(&self) -> Vec<u64> {
        self.regions.values().map(|region| region.address).collect()
    }
}
