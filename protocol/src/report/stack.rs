//! Call stacks, named on the node that took them.

use std::borrow::Cow;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

/// Places in a [`Frames`], innermost first.
pub type Stack = Vec<u32>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// Empty if the file has no symbol there.
    pub function: String,
    /// By the form of its symbol.
    pub is_rust: bool,
    /// The source file and line.
    pub source: Option<(String, u32)>,
    /// The file name of the program or library.
    pub module: String,
    /// For a frame without a function: the module's build id, and the address that `addr2line` takes.
    pub address: Option<(String, u64)>,
}

impl Frame {
    /// Stands for what is no code, such as `(other)`.
    pub fn called(name: &str) -> Self {
        Self { function: name.into(), ..Self::default() }
    }

    /// `function` or `module+0xoffset`.
    pub fn name(&self) -> Cow<'_, str> {
        match &self.address {
            Some((_, address)) => format!("{}+{address:#x}", self.module).into(),
            None => (&self.function).into(),
        }
    }

    /// With ` @ file:line` where that is known.
    pub fn label(&self) -> Cow<'_, str> {
        match &self.source {
            Some((path, line)) => format!("{} @ {}:{line}", self.name(), file_name(path)).into(),
            None => self.name(),
        }
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Each frame of a report, once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Frames(IndexSet<Frame, foldhash::fast::RandomState>);

impl Frames {
    pub fn add(&mut self, frame: Frame) -> u32 {
        self.0.insert_full(frame).0 as u32
    }

    /// The place here of the frame that `other` has at `place`.
    pub fn adopt(&mut self, other: &Self, place: u32) -> u32 {
        let frame = &other[place];
        self.0.get_index_of(frame).map_or_else(|| self.add(frame.clone()), |place| place as u32)
    }

    /// Translates places in `other`, and looks each up only once.
    pub fn adopter<'a>(&'a mut self, other: &'a Self) -> impl FnMut(&mut u32) + 'a {
        let mut known = foldhash::HashMap::default();
        move |place| *place = *known.entry(*place).or_insert_with(|| self.adopt(other, *place))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Frame> {
        self.0.iter()
    }

    pub fn names(&self, stack: &[u32]) -> Vec<Cow<'_, str>> {
        stack.iter().map(|&place| self[place].name()).collect()
    }
}

impl std::ops::Index<u32> for Frames {
    type Output = Frame;

    /// Places come from other hosts, so a wrong one must not panic.
    fn index(&self, place: u32) -> &Frame {
        static UNKNOWN: std::sync::LazyLock<Frame> = std::sync::LazyLock::new(|| Frame::called("(unknown)"));
        self.0.get_index(place as usize).unwrap_or(&UNKNOWN)
    }
}
