//! What the probes cost their target.
//!
//! The kernel programs time themselves. The traps that lead to them cost more, and vary twentyfold between machines and
//! instructions, so they are timed once on functions of our own.
#![allow(unsafe_code)]

use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use ubdiag_ebpf::{Event, site};

use super::kernel::Links;
use crate::process::maps::Line;

#[derive(Clone, Copy)]
pub struct Traps {
    emulated_ns: u64,
    stepped_ns: u64,
    return_ns: u64,
}

#[unsafe(naked)]
extern "C" fn begins_with_a_jump() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("jmp 2f", "2: ret");
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("b 2f", "2: ret");
}

#[unsafe(naked)]
extern "C" fn begins_with_a_comparison() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("test rdi, rdi", "ret");
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("cmp x0, 0", "ret");
}

impl Traps {
    pub fn cost_ns(&self, event: &Event) -> u64 {
        let trap_ns = match event.site {
            site if site.kind == site::RETURN => self.return_ns,
            site if site.is_stepped != 0 => self.stepped_ns,
            _ => self.emulated_ns,
        };
        trap_ns + u64::from(event.spent_ns)
    }

    /// The programs ignore this process, so only the traps are timed.
    pub fn measure(programs: &mut super::Programs, links: &mut Links) -> Result<Self> {
        static MEASURED: Mutex<Option<Traps>> = Mutex::new(None);
        let mut measured = MEASURED.lock();
        if let Some(traps) = *measured {
            return Ok(traps);
        }
        let maps = std::fs::read("/proc/self/maps")?;
        let mut time_with = |name, function: extern "C" fn()| {
            let address = function as usize as u64;
            let line = Line::all(&maps).find(|line| line.range.contains(&address)).context("our code is not mapped")?;
            links.attach(
                programs,
                name,
                "/proc/self/exe".as_ref(),
                (address - line.range.start + line.offset, 0),
                std::process::id(),
            )?;
            anyhow::Ok(time(function))
        };
        let (emulated_ns, stepped_ns) =
            (time_with("at_site", begins_with_a_jump)?, time_with("at_site", begins_with_a_comparison)?);
        let return_ns = time_with("at_return", begins_with_a_jump)?.saturating_sub(emulated_ns);
        Ok(*measured.insert(Self { emulated_ns, stepped_ns, return_ns }))
    }
}

/// The median of several rounds, in this thread's CPU time.
fn time(function: extern "C" fn()) -> u64 {
    const CALLS: u64 = 32;
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let mut rounds = [(); 7].map(|()| {
        let began = now();
        (0..CALLS).for_each(|_| std::hint::black_box(function)());
        (now() - began).as_nanos() as u64 / CALLS
    });
    *rounds.select_nth_unstable(3).1
}
