//! From records, in the order of time, to what happened to the target's threads. Each process's code is followed
//! through its forks, `exec`s and mappings, so a stack is unwound by what was mapped at its moment.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::process::maps::Line;
use foldhash::HashMap;
use indexmap::IndexSet;
use ubdiag_ebpf::{Event, Registers, context, site};

use super::records::{Record, Timed};
use crate::probes::Maps;
use crate::process::Process;
use crate::stacks::{AddressSpace, Binaries, Binary, Cache, Place, Walk};

/// Further stacks are cut to their innermost frame.
const MOST_STACKS: usize = 500_000;
/// So are they past this many frames in all, which only deep recursion reaches first.
const MOST_FRAMES: usize = 12 << 20;
const MOST_PROCESSES: usize = 4096;
/// Of the processes outside the target that wake its threads.
const MOST_STRANGERS: usize = 64;

/// A place in [`Stacks`].
pub type StackId = u32;

#[derive(Clone, Debug, PartialEq)]
pub enum Woke {
    Thread { pid: u32, tid: u32, program: Arc<str>, stack: StackId },
    Timer,
    Interrupt,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Happening {
    Sample {
        weight: u64,
        stack: StackId,
    },
    Born {
        parent_tid: u32,
    },
    Named(String),
    Exited,
    Ran,
    Stopped {
        is_preempted: bool,
    },
    /// It is about to stop, here.
    Blocks(StackId),
    /// The kernel programs know it as this task.
    Is(u64),
    /// Not of the thread that the happening names, but of this task.
    Woken(u64, Woke),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Unwound {
    pub program: Arc<str>,
    pub places: Arc<[Place]>,
    pub is_whole: bool,
}

#[derive(Default)]
pub struct Stacks {
    pub all: IndexSet<Unwound, foldhash::fast::RandomState>,
    frames: usize,
    binaries: Binaries,
}

impl Stacks {
    pub fn binaries(&self) -> Vec<Arc<Binary>> {
        self.binaries.list.clone()
    }
}

#[derive(Clone, Default)]
struct Known {
    program: Arc<str>,
    space: AddressSpace,
    is_target: bool,
    threads: usize,
}

/// Which processes are the target.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    One,
    Offspring,
    Host,
}

pub struct Interpreter {
    pub stacks: Stacks,
    pub lost: u64,
    pub is_throttled: bool,
    reach: Reach,
    /// Finds the files of a process that has gone.
    first: Arc<Process>,
    processes: HashMap<u32, Known>,
    /// The oldest first. Their exits are not seen.
    strangers: std::collections::VecDeque<u32>,
    cache: Cache,
    places: Vec<Place>,
}

impl Interpreter {
    pub fn new(first: &Arc<Process>, reach: Reach) -> Self {
        let (stacks, processes) = Default::default();
        Self {
            stacks,
            lost: 0,
            is_throttled: false,
            reach,
            first: first.clone(),
            processes,
            strangers: Default::default(),
            cache: Cache::default(),
            places: Vec::new(),
        }
    }

    /// Reads what a running process has mapped. Records of what it maps later must be under way already.
    pub fn introduce(&mut self, process: &Process, is_target: bool) {
        let mut known = Known {
            program: process.name.program.as_str().into(),
            is_target,
            threads: process.threads().len(),
            ..Known::default()
        };
        known.space.update(process, &mut self.stacks.binaries, &process.read("maps").unwrap_or_default(), true);
        self.processes.insert(process.pid(), known);
    }

    pub fn is_target(&self, pid: u32) -> bool {
        let is_any = self.reach == Reach::Host && pid != 0 && pid != std::process::id();
        self.processes.get(&pid).map_or(is_any, |known| known.is_target)
    }

    fn meet(&mut self, pid: u32, is_target: bool) {
        if !self.processes.contains_key(&pid) && self.processes.len() < MOST_PROCESSES {
            self.strangers.extend((!is_target).then_some(pid));
            if self.strangers.len() > MOST_STRANGERS
                && let Some(oldest) = self.strangers.pop_front().filter(|&oldest| !self.is_target(oldest))
            {
                self.processes.remove(&oldest);
            }
            match Process::open(pid) {
                Ok(process) => self.introduce(&process, is_target),
                Err(_) => drop(
                    self.processes.insert(pid, Known { program: "[exited]".into(), is_target, ..Known::default() }),
                ),
            }
        }
    }

    pub fn record(&mut self, Timed { pid, tid, what, .. }: Timed<Record>) -> Option<Happening> {
        match what {
            Record::Lost(records) => self.lost += records,
            Record::Throttled => self.is_throttled = true,
            Record::Forked { parent_pid, .. }
                if pid != parent_pid && self.reach != Reach::One && self.is_target(parent_pid) =>
            {
                self.meet(parent_pid, true);
                let child = self.processes.get(&parent_pid).map(|parent| Known { threads: 0, ..parent.clone() });
                self.processes
                    .extend(child.filter(|_| self.processes.len() < MOST_PROCESSES).map(|child| (pid, child)));
            }
            _ => {}
        }
        if !self.is_target(pid) {
            return None;
        }
        self.meet(pid, true);
        Some(match (what, self.processes.get_mut(&pid)) {
            (Record::Sample { weight, kernel, user }, _) => {
                let user = user.as_ref().map(|(registers, stack)| (*registers, &stack[..]));
                Happening::Sample { weight, stack: self.unwind(pid, &kernel, user).0 }
            }
            (Record::Mapped { range, offset, inode, path }, Some(known)) => {
                let (path, opened) = (path.strip_suffix(b" (deleted)").unwrap_or(&path), Process::open(pid).ok());
                let (line, binaries) = (Line { range, access: b"x", offset, inode, path }, &mut self.stacks.binaries);
                let mut binary = opened.map(|process| binaries.of_mapping(&process, &line));
                // It may have gone, even while its file was being opened.
                binary.take_if(|binary| inode != 0 && binaries.list[*binary as usize].contents.is_none());
                let binary = binary.or_else(|| {
                    Some(binaries.of_mapping(&self.first, &line))
                        .filter(|&binary| binaries.list[binary as usize].contents.is_some())
                });
                let binary =
                    binary.or_else(|| Some(binaries.of_mapping(&Process::open(std::process::id()).ok()?, &line)));
                known.space.add(binaries, &line, binary.unwrap_or(Binaries::UNKNOWN));
                return None;
            }
            (Record::Named { name, is_exec }, known) => {
                known.filter(|_| is_exec).into_iter().for_each(|known| {
                    (known.program, known.space, known.threads) = (name.as_str().into(), AddressSpace::default(), 1)
                });
                Happening::Named(name)
            }
            (Record::Forked { parent_tid, .. }, known) => {
                known.into_iter().for_each(|known| known.threads += 1);
                Happening::Born { parent_tid }
            }
            (Record::Exited, known) => {
                let is_last = known.is_some_and(|known| {
                    known.threads = known.threads.saturating_sub(1);
                    known.threads == 0
                });
                // Its pid may be used again. The count may be short, so a process that is still there stays.
                if is_last && pid != self.first.pid() && (tid == pid || Process::open(pid).is_err()) {
                    self.processes.remove(&pid);
                }
                Happening::Exited
            }
            (Record::SwitchedIn, _) => Happening::Ran,
            (Record::SwitchedOut { is_preempted }, _) => Happening::Stopped { is_preempted },
            _ => return None,
        })
    }

    /// An event of the kernel programs.
    pub fn event(&mut self, event: &Event, stack: &[u8], maps: &mut Maps) -> Option<Happening> {
        let mut unwind = |own: &mut Self| {
            let (id, walk) = own.unwind(event.pid, &[], Some((event.registers, stack)).filter(|_| event.stack != 0));
            walk.into_iter().for_each(|walk| maps.learn_top(event, Some(walk)));
            id
        };
        Some(match (event.site.kind, event.context as u8) {
            (site::TASK, _) => Happening::Is(event.address),
            (site::BLOCK, _) => Happening::Blocks(unwind(self)),
            (site::WAKE, context::THREAD) => {
                self.meet(event.pid, self.is_target(event.pid));
                let stack = unwind(self);
                let program = self.stacks.all[stack as usize].program.clone();
                Happening::Woken(event.address, Woke::Thread { pid: event.pid, tid: event.tid, program, stack })
            }
            (site::WAKE, context) => {
                Happening::Woken(event.address, if context == context::TIMER { Woke::Timer } else { Woke::Interrupt })
            }
            _ => return None,
        })
    }

    /// The stack of a thread that is blocked now. `/proc` lacks its frame pointer, so the stack may end early.
    pub fn of_blocked(&mut self, process: &Process, tid: u32) -> Option<StackId> {
        let read = || process.text(&format!("task/{tid}/syscall")).ok();
        let state = read()?;
        let mut words =
            state.split_whitespace().rev().map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        let (registers, mut stack) =
            (Registers { ip: words.next()??, sp: words.next()??, ..Registers::default() }, vec![0; 32 << 10]);
        let length = std::fs::File::open(process.path("mem")).ok()?.read_at(&mut stack, registers.sp).ok()?;
        (read()? == state).then(|| self.unwind(process.pid(), &[], Some((registers, &stack[..length]))).0)
    }

    fn unwind(&mut self, pid: u32, kernel: &[u64], user: Option<(Registers, &[u8])>) -> (StackId, Option<Walk>) {
        self.places.clear();
        // All but the first are return addresses.
        self.places.extend(
            (0..)
                .zip(kernel)
                .map(|(place, address)| Place { binary: Binaries::KERNEL, address: address - place.min(1) }),
        );
        let known = self.processes.get(&pid);
        let walk = user
            .zip(known)
            .map(|((registers, stack), known)| known.space.unwind(&mut self.cache, registers, stack, &mut self.places));
        let program = known.map_or_else(|| "[unknown]".into(), |known| known.program.clone());
        let mut unwound =
            Unwound { program, places: self.places[..].into(), is_whole: walk.is_none_or(|walk| walk.is_whole) };
        if (self.stacks.all.len() >= MOST_STACKS || self.stacks.frames >= MOST_FRAMES)
            && !self.stacks.all.contains(&unwound)
        {
            let kept = usize::from(self.stacks.all.len() < 2 * MOST_STACKS).min(self.places.len());
            unwound = Unwound { places: self.places[..kept].into(), is_whole: false, ..unwound };
        }
        let (frames, (id, is_new)) = (unwound.places.len(), self.stacks.all.insert_full(unwound));
        self.stacks.frames += if is_new { frames } else { 0 };
        (id as StackId, walk)
    }
}
