//! Opening the events of a recording, which all write to one ring for each CPU.
//!
//! An event either follows a thread and its offspring, which takes one for each thread and CPU, or watches a whole CPU,
//! which takes privilege. A clock that watches CPUs also sees threads that live for less than its period.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result, anyhow};
use perf_event::{Builder, Clock, Counter, ReadFormat, SampleFlag, Sampler};
use rustix::process::{Resource, getrlimit};

use super::events::{self, Event, Pmu};
use super::records::{self, REGISTERS, Record, SAMPLE_FIELDS, Timed};

const STACK_BYTES: u32 = 32 << 10;
/// Of all rings together.
const MOST_BYTES: usize = 256 << 20;
const MOST_EVENTS: usize = 8192;
/// More than a ring holds. A drain stops there, so that a fast writer cannot keep the reader.
pub const MOST_RECORDS: usize = 1 << 20;
const SET_OUTPUT: libc::Ioctl = 0x2405;

#[derive(Clone, Copy)]
pub struct Wanted {
    /// With its frequency. Without one, context switches are recorded.
    pub sampled: Option<(Event, u32)>,
    pub has_kernel_stacks: bool,
    pub with_kernel: bool,
}

pub struct Rings {
    /// With their CPUs, and the kind of each.
    rings: Vec<(Sampler, usize, Pmu)>,
    events: Vec<Counter>,
    wanted: Wanted,
    /// In order. Empty while whole CPUs are watched.
    followed: Vec<u32>,
}

impl Rings {
    pub fn new(wanted: Wanted) -> Result<Self> {
        let cpus = Vec::from_iter(
            events::pmus().into_iter().flat_map(|pmu| pmu.cpus.clone().into_iter().map(move |cpu| (cpu, pmu.clone()))),
        );
        // Room for a fifth of a second. An ordinary user may lock less.
        let needed = match wanted.sampled {
            Some(_) if wanted.period().is_some() => 32 << 20,
            Some((_, frequency)) => frequency as usize * STACK_BYTES as usize / 5,
            None => 4 << 20,
        };
        let mut bytes = needed.next_power_of_two().clamp(1 << 20, 1 << (MOST_BYTES / cpus.len()).ilog2().max(20));
        loop {
            let open = |(cpu, pmu): &(usize, Pmu)| {
                let owner = Event::DUMMY.builder(false).one_cpu(*cpu).clockid(Clock::MONOTONIC).build()?;
                io::Result::Ok((owner.sampled(bytes)?, *cpu, pmu.clone()))
            };
            match cpus.iter().map(open).collect() {
                Ok(rings) => return Ok(Self { rings, events: Vec::new(), wanted, followed: Vec::new() }),
                Err(_) if bytes > 128 << 10 => bytes /= 2,
                Err(error) => return Err(anyhow!("cannot record: {}", events::explain(&error))),
            }
        }
    }

    /// How many threads can be followed one by one.
    pub fn most_threads(&self) -> usize {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize / 2;
        (descriptors.min(MOST_EVENTS) / self.rings.len()).max(1)
    }

    /// `filter` is a kernel program that chooses the samples.
    pub fn watch_cpus(&mut self, filter: Option<BorrowedFd>) -> io::Result<()> {
        self.open(None, filter).inspect_err(|_| self.events.clear())
    }

    pub fn has_bursts(&self) -> bool {
        self.wanted.period().is_some()
    }

    pub fn sees(&self, tid: u32) -> bool {
        self.followed.is_empty() || self.followed.binary_search(&tid).is_ok()
    }

    pub fn follow(&mut self, threads: &[u32]) -> io::Result<()> {
        self.followed = threads.to_vec();
        self.followed.sort();
        let has_exited = |error: &io::Error| error.raw_os_error() == Some(libc::ESRCH);
        threads.iter().try_for_each(|&tid| {
            self.open(Some(tid), None).or_else(|error| if has_exited(&error) { Ok(()) } else { Err(error) })
        })
    }

    fn open(&mut self, tid: Option<u32>, filter: Option<BorrowedFd>) -> io::Result<()> {
        let (before, mut lacking) = (self.events.len(), None);
        for (ring, cpu, pmu) in &self.rings {
            let mut builder = self.wanted.builder(pmu);
            match tid {
                Some(tid) => builder.observe_pid(tid as i32).inherit(true),
                None => builder.any_pid(),
            };
            // Linux 6.0 added the count.
            let counting_losses = builder.one_cpu(*cpu).clone().read_format(ReadFormat::LOST).build();
            let mut event = match counting_losses.or_else(|_| builder.build()) {
                // An event of one kind of core.
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => {
                    lacking = Some(error);
                    continue;
                }
                opened => opened?,
            };
            filter.map(|filter| event.set_bpf(filter.as_raw_fd())).transpose()?;
            // SAFETY: the request takes a descriptor, and touches no memory.
            if unsafe { libc::ioctl(event.as_raw_fd(), SET_OUTPUT, ring.as_raw_fd()) } != 0 {
                return Err(io::Error::last_os_error());
            }
            self.events.push(event);
        }
        lacking.filter(|_| self.events.len() == before).map_or(Ok(()), Err)
    }

    pub fn enable(&mut self) -> Result<()> {
        self.events.iter_mut().try_for_each(Counter::enable).context("cannot start recording")
    }

    /// The rings keep what they have.
    pub fn disable(&mut self) {
        self.events.iter_mut().for_each(|event| drop(event.disable()));
    }

    /// A ring tells of a loss only with its next record, which may never come.
    pub fn lost(&mut self) -> u64 {
        self.events.iter_mut().filter_map(|event| event.read_full().ok()?.lost()).sum()
    }

    pub fn drain(&mut self, mut take: impl FnMut(Timed<Record>)) {
        for (ring, ..) in &mut self.rings {
            for _ in 0..MOST_RECORDS {
                let Some(record) = ring.next_record() else { break };
                records::parse(record.ty(), record.misc(), &record.to_contiguous(), self.wanted.period())
                    .into_iter()
                    .for_each(&mut take);
            }
        }
    }
}

impl Wanted {
    fn period(self) -> Option<u64> {
        self.sampled.and_then(|(event, frequency)| event.fixed_period(frequency))
    }

    fn builder(self, pmu: &Pmu) -> Builder<'static> {
        let event = self.sampled.map_or(Event::DUMMY, |(event, _)| event);
        let mut builder = event.on(pmu).builder(self.with_kernel || event.needs_kernel());
        // Asked for the period of a software event that has a fixed one, the kernel samples every single event.
        let fields = if self.period().is_some() { SAMPLE_FIELDS - SampleFlag::PERIOD } else { SAMPLE_FIELDS };
        builder.sample(fields).sample_regs_user(REGISTERS).sample_stack_user(STACK_BYTES).sample_id_all(true);
        builder
            .exclude_callchain_user(true)
            .exclude_callchain_kernel(!self.has_kernel_stacks)
            .clockid(Clock::MONOTONIC);
        builder.mmap(true).mmap2(true).comm(true).comm_exec(true).task(true);
        match self.sampled {
            Some((event, frequency)) => match event.fixed_period(frequency) {
                Some(period) => builder.sample_period(period),
                None => builder.sample_frequency(frequency.into()).exclude_idle(event.is_clock()),
            },
            None => builder.context_switch(true),
        };
        builder
    }
}
