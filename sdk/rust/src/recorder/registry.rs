//! The names of this process's points. They are copied, since the library that holds them may be unloaded.

use crate::layout::segment::MAX_POINTS;
use crate::layout::text::{Name, hash_pair};

/// The id of every point that did not fit. Its calls are counted as lost.
pub const OVERFLOW: u16 = MAX_POINTS as u16 + 1;

pub struct Registry {
    names: [(Name, Name); MAX_POINTS],
    count: u16,
    /// Open addressing; at most half full. 0 is empty.
    ids: [u16; 2 * MAX_POINTS],
}

impl Registry {
    pub const fn new() -> Self {
        Self { names: [(Name::EMPTY, Name::EMPTY); MAX_POINTS], count: 0, ids: [0; 2 * MAX_POINTS] }
    }

    /// Ids count from 1, and equal names have one id.
    pub fn register(&mut self, module: Name, point: Name) -> u16 {
        let mut place = hash_pair(&module, &point) as usize % self.ids.len();
        while let Some(known) = self.name(self.ids[place]) {
            if *known == (module, point) {
                return self.ids[place];
            }
            place = (place + 1) % self.ids.len();
        }
        let Some(free) = self.names.get_mut(usize::from(self.count)) else { return OVERFLOW };
        *free = (module, point);
        self.count += 1;
        self.ids[place] = self.count;
        self.count
    }

    pub fn name(&self, id: u16) -> Option<&(Name, Name)> {
        self.names.get(..usize::from(self.count))?.get(usize::from(id).checked_sub(1)?)
    }
}
