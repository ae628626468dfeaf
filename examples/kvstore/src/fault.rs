//! Faults to plant in a storage node or the master.

use std::path::PathBuf;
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
    /// Keeps 16 copies of each value that is written
    Leak,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(clap::ValueEnum::to_possible_value(self).ok_or(std::fmt::Error)?.get_name())
    }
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
    /// The fault strikes only while this file exists
    #[arg(long, value_name = "FILE")]
    fault_switch: Option<PathBuf>,
}

impl Plan {
    pub fn strikes(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
            && fastrand::f64() < self.fault_share
            && self.fault_switch.as_ref().is_none_or(|file| file.exists())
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
