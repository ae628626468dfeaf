//! Timelines: what each thread was doing, and why it was not running. Times count from the start of the observation.

use serde::{Deserialize, Serialize};

use super::{Frames, ProcessName, Stack};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimelineRequest {
    /// Keep every change of state and every PerfPoint call, for a file.
    pub wants_intervals: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ThreadState {
    Running,
    /// Runnable, and taken off its CPU.
    Preempted,
    /// Runnable, and not yet on a CPU since it was woken.
    Woken,
    Blocked,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ThreadRow {
    pub pid: u32,
    pub tid: u32,
    pub name: String,
    /// By [`ThreadState`]. They add up to the part of the observation in which it lived.
    pub ns: [u64; 4],
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
    pub syscalls: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Waker {
    Thread {
        pid: u32,
        tid: u32,
        name: String,
        stack: Stack,
    },
    Timer,
    /// As for a packet, or a disk's answer.
    Interrupt,
    /// It is still waiting.
    Nobody,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub tid: u32,
    pub start_ns: u64,
    pub duration_ns: u64,
    /// It had begun before the observation did.
    pub began_earlier: bool,
    /// Empty if it is not known.
    pub stack: Stack,
    pub waker: Waker,
}

impl Wait {
    pub fn end_ns(&self) -> u64 {
        self.start_ns.saturating_add(self.duration_ns)
    }

    pub fn waker_tid(&self) -> Option<u32> {
        if let Waker::Thread { tid: tid @ 1.., .. } = self.waker { Some(tid) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    State(ThreadState),
    /// By its place in [`Timeline::stages`].
    Stage(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub tid: u32,
    pub start_ns: u64,
    pub duration_ns: u64,
    pub activity: Activity,
}

/// How many of the process's threads were running or runnable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    /// That it may run on.
    pub cores: u32,
    pub most: u32,
    pub mean: f64,
    /// The time in which they were more than the cores.
    pub beyond_cores_ns: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Surroundings {
    /// Minor and major.
    pub page_faults: Option<[u64; 2]>,
    /// How often its cgroup's quota has stopped it, and for how long.
    pub cgroup_throttling: Option<[u64; 2]>,
    pub thermal_throttlings: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub process: ProcessName,
    pub elapsed_ns: u64,
    pub threads: Vec<ThreadRow>,
    /// The longest.
    pub waits: Vec<Wait>,
    pub frames: Frames,
    pub demand: Demand,
    pub surroundings: Surroundings,
    pub syscalls: Option<Vec<(String, u64)>>,
    pub lost: u64,
    pub intervals: Vec<Interval>,
    pub stages: Vec<String>,
}
