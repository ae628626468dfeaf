//! Timed sections (PerfPoints) and memory by object (MemPoints) for latency-critical programs.
//!
//! ```
//! # fn lookup() -> Result<u32, ()> { Ok(7) }
//! let mut stage = ubdiag::start!("Store", "Lookup");
//! let found = lookup();
//! stage.next(ubdiag::point!("Store", "Reply"));
//! stage.end_with(&found);
//! ```
//!
//! No section is recorded until `ubdiag start` has run or an agent is on the host. The SDK has no thread, signal handler
//! or output, and but for the heap sampler never allocates from the heap. If it cannot record, the program runs on.

mod board;
#[cfg(feature = "heap")]
pub mod heap;
mod level;
mod mempoint;
mod point;
mod recorder;
pub mod request;
mod span;
mod sys;
#[cfg(feature = "tracing")]
pub mod tracing;

#[doc(hidden)]
pub mod layout;

pub use level::Level;
pub use mempoint::{Field, FieldKind, MemKey, Tracked};
pub use point::{Guard, Peer, Point};

/// What the C ABI and the ubdiag tools build on. Not covered by semantic versioning.
#[doc(hidden)]
pub mod raw {
    pub use crate::mempoint::{count, fields};
    pub use crate::recorder::process::{
        Status, attach, detach, is_program_named, is_recording, name_program, register, register_all, register_peer,
        status, switch_off,
    };
    pub use crate::span::Span;
    pub use crate::sys::clock::{counter, monotonic_ns};

    /// `None` leaves the choice to the environment. Has no effect while attached.
    pub fn select_region(region: Option<crate::layout::region::Region>) {
        if crate::recorder::process::select_region(region) {
            count::follow_region();
        }
    }
}

const ENABLED: bool = !cfg!(feature = "disabled");

/// Sets the name in the Program column. Call it before the first point; after that it has no effect.
#[inline]
pub fn set_program_name(name: &str) {
    if ENABLED {
        raw::name_program(name.as_bytes());
    }
}
