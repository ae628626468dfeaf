//! From registers and a copy of a stack to named frames, for code with or without frame pointers. It all happens on
//! the node, so raw stack memory never leaves it.

mod binary;
mod mapped;
mod names;
mod space;

pub use binary::{Binaries, Binary, Elf, hex, short_build_id};
pub use names::Namer;
pub use space::{AddressSpace, Cache, Place, Walk};
