//! Wall clocks that are wrong, and that step.

use std::process::Command;

use crate::{Host, Process};

impl Host {
    /// Runs a daemon with a wall clock that the file `clock` sets, and that can be changed while it runs.
    pub fn with_wall_clock(&self, mut daemon: Command) -> Process {
        let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
        assert!(std::fs::exists(&library).unwrap(), "install faketime");
        daemon
            .env("LD_PRELOAD", library)
            .env("FAKETIME_TIMESTAMP_FILE", self.path("clock"))
            .env("FAKETIME_CACHE_DURATION", "1");
        // Its semaphore is named after a pid, which repeats on a test host.
        Process::spawn(
            daemon
                .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
                .env("FAKETIME_FORCE_MONOTONIC_FIX", "0")
                .env("FAKETIME_DISABLE_SHM", "1"),
        )
    }

    pub fn set_wall_clock(&self, offset_seconds: i32) {
        std::fs::write(self.path("clock.new"), format!("{offset_seconds:+}\n")).unwrap();
        std::fs::rename(self.path("clock.new"), self.path("clock")).unwrap();
    }
}
