//! Faults to plant in a storage node or the master.

use std::time::{Duration, Instant};

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Sleeps in the Read stage, as behind a slow disk
    SlowRead,
    /// Sleeps in the Write stage
    SlowWrite,
    /// Burns CPU in the Read stage
    Spin,
    /// Sleeps while holding the lock, so that others wait in the Lock stage
    Contention,
    /// Delays one-sided reads, which only their callers can see
    SlowTarget,
    /// Fails requests
    Errors,
}

#[derive(clap::Args, Clone, Debug)]
pub struct Plan {
    /// The fault to plant
    #[arg(long)]
    fault: Option<Fault>,
    /// How long the fault holds a request up
    #[arg(long, default_value = "2ms", value_parser = humantime::parse_duration)]
    fault_delay: Duration,
    /// The share of requests that the fault strikes, from 0 to 1
    #[arg(long, default_value_t = 1.0)]
    fault_share: f64,
}

impl Plan {
    pub fn strikes(&self, fault: Fault) -> bool {
        self.fault == Some(fault) && fastrand::f64() < self.fault_share
    }

    pub fn maybe_delay(&self, fault: Fault) {
        if !self.strikes(fault) {
            return;
        }
        let until = Instant::now() + self.fault_delay;
        if fault != Fault::Spin {
            std::thread::sleep(self.fault_delay);
        }
        while Instant::now() < until {}
    }
}
