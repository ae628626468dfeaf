//! What goes into a new control page. The clock is measured here so that programs never have to wait for that.

use std::time::Duration;

use ubdiag::layout::control::ControlPage;
use ubdiag::raw::{counter, monotonic_ns};

const KERNEL_CLOCK: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
const COUNTER_NAME: &str = if cfg!(target_arch = "x86_64") { "tsc" } else { "arch_sys_counter" };

/// How programs are asked to record.
#[derive(Clone, Copy, Debug)]
pub struct Recording {
    pub gate: u8,
    pub perflog: bool,
    /// CPU numbers are shown modulo this. By default they are shown as they are.
    pub cores: Option<u32>,
    /// False keeps programs on `CLOCK_MONOTONIC` even where the kernel trusts the cycle counter.
    pub allow_counter: bool,
}

impl Default for Recording {
    fn default() -> Self {
        Self { gate: ubdiag::Level::Debug as u8, perflog: false, cores: None, allow_counter: true }
    }
}

impl Recording {
    pub(crate) fn trusts_counter(&self) -> bool {
        self.allow_counter && std::fs::read_to_string(KERNEL_CLOCK).is_ok_and(|name| name.trim() == COUNTER_NAME)
    }

    pub(super) fn page(&self) -> ControlPage {
        let scale = if self.trusts_counter() { counter_scale() } else { 0 };
        ControlPage::new(
            fastrand::u64(..),
            scale,
            self.cores.or_else(highest_cpu_plus_one).unwrap_or(0),
            self.gate,
            self.perflog,
        )
    }
}

fn highest_cpu_plus_one() -> Option<u32> {
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").ok()?;
    online.trim().rsplit([',', '-']).next()?.parse::<u32>().ok()?.checked_add(1)
}

/// Each reading is good to some 30 ns, so 10 ms between them gives a few parts per million.
fn counter_scale() -> u64 {
    let (ticks_before, ns_before) = paired_reading();
    std::thread::sleep(Duration::from_millis(10));
    let (ticks, ns) = paired_reading();
    (u128::from(ns - ns_before) << 32).checked_div(ticks.saturating_sub(ticks_before).into()).unwrap_or(0) as u64
}

/// The tightest of several tries, since any one may be interrupted.
fn paired_reading() -> (u64, u64) {
    let bracket = |_| (counter(), monotonic_ns(), counter());
    let (before, ns, after) =
        (0..32).map(bracket).min_by_key(|&(before, _, after)| after.wrapping_sub(before)).unwrap_or_default();
    (before.midpoint(after), ns)
}
