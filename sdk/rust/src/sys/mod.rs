//! What the SDK needs from the processor and the kernel. All of it is async-signal-safe, leaves `errno` alone and is
//! no cancellation point.
#![allow(unsafe_code)]

pub mod clock;
pub mod lock;
pub mod memory;
pub mod os;
pub mod tls;
