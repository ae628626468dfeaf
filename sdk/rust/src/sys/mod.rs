//! What the SDK needs from the processor and the kernel. All that runs after load time is async-signal-safe, leaves
//! `errno` alone unless it says so, and is no cancellation point.
#![allow(unsafe_code)]

pub mod arena;
pub mod beacon;
pub mod clock;
pub mod lock;
pub mod memory;
pub mod os;
#[cfg(feature = "heap")]
pub mod stack;
pub mod tls;
pub mod usdt;
