//! The names of this process's points and peers. They are copied, since the library that holds them may be unloaded.
//!
//! A point that is called with a peer gets a further id for that pair, and from there on is a point like any other.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::layout::segment::{MAX_PAIRS, MAX_PEERS, MAX_POINTS};
use crate::layout::text::{Name, hash_pair};

/// The id of every point that did not fit. Its calls are counted as lost.
pub const OVERFLOW: u16 = MAX_POINTS as u16 + 1;
/// One more than the highest id of a point or a pair.
pub const IDS: usize = OVERFLOW as usize + 1 + 2 * MAX_PAIRS;
/// The id of every peer that did not fit.
const OTHER_PEERS: u16 = MAX_PEERS as u16 + 1;

/// Each entry is a point, a peer and their pair's id, 16 bits each. Open addressing, at most half full. It is written
/// under the process's lock and read without.
static PAIRS: [AtomicU64; 4 * MAX_PAIRS] = [const { AtomicU64::new(0) }; _];
/// Whether new pairs go under [`OTHER_PEERS`], and whether not even that has room.
static IS_FULL: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

pub struct Registry {
    points: Table<(Name, Name), MAX_POINTS, { 2 * MAX_POINTS }>,
    peers: Table<Name, MAX_PEERS, { 2 * MAX_PEERS }>,
    pairs: [(u16, u16); 2 * MAX_PAIRS],
    pair_count: usize,
}

struct Table<T, const NAMES: usize, const PLACES: usize> {
    names: [T; NAMES],
    count: u16,
    /// Open addressing. 0 is empty.
    ids: [u16; PLACES],
}

impl<T: PartialEq, const NAMES: usize, const PLACES: usize> Table<T, NAMES, PLACES> {
    /// Ids count from 1, and equal names have one id.
    fn register(&mut self, name: T, hash: u32) -> Option<u16> {
        let mut place = hash as usize % PLACES;
        while let Some(known) = self.name(self.ids[place]) {
            if *known == name {
                return Some(self.ids[place]);
            }
            place = (place + 1) % PLACES;
        }
        *self.names.get_mut(usize::from(self.count))? = name;
        self.count += 1;
        self.ids[place] = self.count;
        Some(self.count)
    }

    fn name(&self, id: u16) -> Option<&T> {
        self.names.get(..usize::from(self.count))?.get(usize::from(id).checked_sub(1)?)
    }
}

/// The pair's id, or else the place where it would be entered.
#[inline(always)]
pub fn find_pair(point: u16, peer: u16) -> Result<u16, usize> {
    let key = u32::from(point) << 16 | u32::from(peer);
    let mut place = (key.wrapping_mul(0x9e37_79b1) >> (32 - PAIRS.len().ilog2())) as usize;
    loop {
        match PAIRS[place].load(Relaxed) {
            entry if entry >> 16 == u64::from(key) => return Ok(entry as u16),
            0 => return Err(place),
            _ => place = (place + 1) % PAIRS.len(),
        }
    }
}

/// The id to use for a pair that is not entered, if that is settled without the lock.
pub fn stand_in(point: u16) -> Option<u16> {
    let other = || find_pair(point, OTHER_PEERS).ok().or(IS_FULL[1].load(Relaxed).then_some(point));
    if (1..OVERFLOW).contains(&point) { IS_FULL[0].load(Relaxed).then(other).flatten() } else { Some(point) }
}

impl Registry {
    pub const fn new() -> Self {
        Self {
            points: Table { names: [(Name::EMPTY, Name::EMPTY); _], count: 0, ids: [0; _] },
            peers: Table { names: [Name::EMPTY; _], count: 0, ids: [0; _] },
            pairs: [(0, 0); _],
            pair_count: 0,
        }
    }

    pub fn register(&mut self, module: Name, point: Name) -> u16 {
        self.points.register((module, point), hash_pair(&module, &point)).unwrap_or(OVERFLOW)
    }

    /// The empty name is no peer, and has the id 0.
    pub fn register_peer(&mut self, name: Name) -> u16 {
        match name.as_bytes() {
            b"" => 0,
            b"(other)" => OTHER_PEERS,
            _ => self.peers.register(name, hash_pair(&name, &Name::EMPTY)).unwrap_or(OTHER_PEERS),
        }
    }

    /// Past the limit on pairs, that of the point and its other peers; past that too, the point alone.
    pub fn register_pair(&mut self, point: u16, peer: u16) -> u16 {
        let place = match find_pair(point, peer) {
            _ if peer == 0 || point == OVERFLOW => return point,
            Ok(id) => return id,
            Err(_) if peer != OTHER_PEERS && self.pair_count >= MAX_PAIRS => {
                return self.register_pair(point, OTHER_PEERS);
            }
            Err(place) => place,
        };
        let Some(free) = self.pairs.get_mut(self.pair_count) else { return point };
        *free = (point, peer);
        self.pair_count += 1;
        let id = OVERFLOW + self.pair_count as u16;
        PAIRS[place].store(u64::from(point) << 32 | u64::from(peer) << 16 | u64::from(id), Relaxed);
        IS_FULL[0].store(self.pair_count >= MAX_PAIRS, Relaxed);
        IS_FULL[1].store(self.pair_count == self.pairs.len(), Relaxed);
        id
    }

    /// The id of the point alone, and the module's, the point's and the peer's names.
    pub fn describe(&self, id: u16) -> Option<(u16, [Name; 3])> {
        let (point, peer) = match id.checked_sub(OVERFLOW + 1) {
            Some(place) => *self.pairs.get(usize::from(place))?,
            None => (id, 0),
        };
        let peer = self
            .peers
            .name(peer)
            .copied()
            .unwrap_or_else(|| if peer == 0 { Name::EMPTY } else { Name::new(b"(other)") });
        self.points.name(point).map(|&(module, name)| (point, [module, name, peer]))
    }
}
