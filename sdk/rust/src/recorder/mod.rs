//! From an ended call to the counters in this process's segment.

mod adoption;
mod attachment;
mod fold;
pub mod process;
mod registry;
mod ring;
mod seats;
mod segment;
mod settings;
mod slots;
mod thread;

pub use thread::record;
