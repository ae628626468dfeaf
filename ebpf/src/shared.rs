//! What the kernel programs and their loader both use. `programs/` includes this file.

use bytemuck::{Pod, Zeroable};

/// What a probed instruction means, and where its arguments are.
pub mod site {
    /// `malloc(size)`
    pub const MALLOC: u8 = 1;
    /// `calloc(count, size)`
    pub const CALLOC: u8 = 2;
    /// `memalign(alignment, size)`
    pub const MEMALIGN: u8 = 3;
    /// `posix_memalign(&block, alignment, size)`
    pub const POSIX_MEMALIGN: u8 = 4;
    /// `realloc(block, size)`
    pub const REALLOC: u8 = 5;
    /// `operator new(size)`, which may throw and so has no return probe.
    pub const NEW: u8 = 6;
    /// `free(block)`
    pub const FREE: u8 = 7;
    /// A return instruction of `operator new`.
    pub const NEW_RETURN: u8 = 8;
    /// A return probe.
    pub const RETURN: u8 = 9;
    /// The dynamic linker has loaded or unloaded a library.
    pub const LIBRARIES: u8 = 10;
    /// `dlclose`
    pub const UNLOAD: u8 = 11;
    /// The process has executed another program.
    pub const EXEC: u8 = 12;
    /// The USDT probes of MemPoint: `(key, size, address)`.
    pub const OBJECT_ENTER: u8 = 13;
    pub const OBJECT_LEAVE: u8 = 14;
    /// Of the scheduler: the current thread is the task at `address`; it blocks; it wakes that task.
    pub const TASK: u8 = 15;
    pub const BLOCK: u8 = 16;
    pub const WAKE: u8 = 17;
}

/// What a CPU is doing when it wakes a thread.
pub mod context {
    pub const THREAD: u8 = 0;
    pub const TIMER: u8 = 1;
    pub const INTERRUPT: u8 = 2;
    pub const SOFT_INTERRUPT: u8 = 3;
}

/// A value of the `SITES` map, whose keys are addresses in the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Site {
    pub kind: u8,
    /// The kernel cannot emulate the instruction, and steps over it at many times the cost.
    pub is_stepped: u8,
}

/// The registers that unwinding starts from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
    /// Only aarch64 has one.
    pub lr: u64,
}

/// A record in the ring. `stack_bytes` of the thread's stack follow it, from `registers.sp` up.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    pub site: Site,
    /// One of [`stack`]'s constants.
    pub stack: u16,
    /// In the pid namespace of the settings.
    pub tid: u32,
    pub pid: u32,
    /// One of [`context`]'s constants.
    pub context: u16,
    /// The low bits of `count::DROPPED`, which show where in the ring events are missing.
    pub dropped: u16,
    pub stack_bytes: u32,
    /// The time that the program took.
    pub spent_ns: u32,
    pub registers: Registers,
    pub address: u64,
    /// At a return: the block that `posix_memalign` stored. At a MemPoint: the key. Of the scheduler: the time.
    pub size: u64,
}

/// Whether an allocation comes with its stack.
pub mod stack {
    /// There was no room for one.
    pub const NONE: u16 = 0;
    pub const TAKEN: u16 = 1;
    /// Chosen with the probability `size / Settings::sample_bytes`.
    pub const SAMPLED: u16 = 2;
    pub const PASSED_OVER: u16 = 3;
}

/// The most stack that an event carries.
pub const MOST_STACK_BYTES: u64 = 64 << 10;
/// The `STACK_TOPS` map says, for each such page that a stack pointer was in, how far up unwinding has read.
pub const STACK_PAGE_BITS: u32 = 12;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// A pid namespace, or 0 for the first, and the target's pid there. With pid 0 all but `own_pid` are targets.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    pub pid: u32,
    pub own_pid: u32,
    pub reads_task_registers: u32,
    /// `sched_switch` has a fourth argument from Linux 5.18.
    pub reads_previous_state: u32,
    pub has_offspring: u32,
    pub sample_bytes: u32,
    /// With this many bytes waiting in the ring, stacks are sampled.
    pub backlog_to_sample: u64,
    /// With this many, none is taken. The rest of the ring keeps the totals exact.
    pub backlog_to_skip: u64,
}

/// Places in the `COUNTS` map.
pub mod count {
    /// Events for which the ring had no room.
    pub const DROPPED: u32 = 0;
    /// Calls of `dlclose` and `exec` so far, whether or not their events have been read.
    pub const CHANGES: u32 = 1;
    /// While it is 0 the uprobes report nothing, so that they all begin and end at one moment.
    pub const GATE: u32 = 2;
    pub const UNCOUNTED_SYSCALLS: u32 = 3;
}
