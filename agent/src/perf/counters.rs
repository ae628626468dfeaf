//! Counting events on threads, or on whole CPUs. Threads that start later inherit the counters of their parents.
//!
//! Each thread takes a descriptor for each event, which in a large server passes any limit. But the limit is one of a
//! table of descriptors, so the counters are kept by helper threads that each have a table of their own.
#![allow(unsafe_code)]

use std::io;
use std::sync::mpsc;

use anyhow::{Context, Result};
use perf_event::{Builder, Counter};
use rustix::process::{Resource, getrlimit};
use ubdiag_protocol::report::{Counters, Level, Software, Tally, Unavailable};

use super::events::{self, Event, Pmu};

const SOFTWARE: [Event; 4] = [Event::TASK_CLOCK, Event::PAGE_FAULTS, Event::CONTEXT_SWITCHES, Event::MIGRATIONS];

#[derive(Clone, Copy)]
pub enum Unit {
    /// With the threads that it starts.
    Family(u32),
    Thread(u32),
    Cpu(usize),
}

/// Up to three events that are counted together: references, misses and instructions.
type Group = [Option<Event>; 3];
type Reading = Vec<Result<Option<Tally>, Unavailable>>;

pub struct Counting {
    /// Each with why it is not counted. The others are the first groups, in order, and any software events follow.
    levels: Vec<(Level, Result<(), Unavailable>)>,
    helpers: Vec<(mpsc::Sender<()>, mpsc::Receiver<Reading>)>,
    pub with_kernel: bool,
    /// Before Linux 5.13, processes that it forks are counted too.
    pub counts_children: bool,
}

#[derive(Clone)]
struct Plan {
    groups: Vec<Group>,
    hardware_groups: usize,
    pmus: Vec<Pmu>,
    with_kernel: bool,
    counts_children: bool,
}

impl Counting {
    pub fn start(units: &[Unit], levels: &[Level], has_software: bool) -> Result<Self> {
        let (pmus, with_kernel) = (events::pmus(), events::may_see_kernel());
        let tried = Vec::from_iter(levels.iter().map(|&level| (level, supported(level, &pmus, with_kernel))));
        let mut groups = Vec::from_iter(tried.iter().flat_map(|(_, group)| *group));
        let hardware_groups = groups.len();
        groups.extend(SOFTWARE.into_iter().filter(|_| has_software).map(|event| [Some(event), None, None]));
        let counts_children = Event::DUMMY.builder(false).inherit(true).inherit_thread(true).build().is_err();
        let plan = Plan { groups, hardware_groups, pmus, with_kernel, counts_children };
        let room = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).saturating_sub(8) as usize;
        let units_of_a_helper = (room / (3 * plan.groups.len() * plan.pmus.len()).max(1)).max(1);
        let mut helpers = Vec::new();
        for units in units.chunks(units_of_a_helper).filter(|_| !plan.groups.is_empty()) {
            let (plan, units, (ask, asked), (answer, answered)) =
                (plan.clone(), units.to_vec(), mpsc::channel(), mpsc::channel());
            std::thread::Builder::new().name("counters".into()).spawn(move || {
                leave_shared_descriptors();
                let mut opened = Vec::from_iter((0..plan.groups.len()).map(|group| plan.open(group, &units)));
                while asked.recv().is_ok() && answer.send(opened.iter_mut().map(read).collect()).is_ok() {}
            })?;
            helpers.push((ask, answered));
        }
        Ok(Self {
            levels: tried.into_iter().map(|(level, group)| (level, group.map(drop))).collect(),
            helpers,
            with_kernel,
            counts_children,
        })
    }

    pub fn has_helpers(&self) -> bool {
        !self.helpers.is_empty()
    }

    /// The totals since the counters were opened, and why a software counter is missing.
    pub fn read(&self) -> Result<(Counters, Option<Unavailable>)> {
        let mut sums = Reading::new();
        for (ask, answered) in &self.helpers {
            let reading =
                ask.send(()).ok().and_then(|()| answered.recv().ok()).context("reading the counters has failed")?;
            sums.resize(reading.len(), Ok(None));
            for (sum, part) in sums.iter_mut().zip(reading) {
                *sum = sum.and_then(|sum| Ok(sum.into_iter().chain(part?).reduce(Tally::plus)));
            }
        }
        let mut sums = sums.into_iter().map(|sum| sum?.ok_or(Unavailable::Refused(libc::ESRCH)));
        let mut next = || sums.next().unwrap_or(Err(Unavailable::NotCollected));
        let levels = self.levels.iter().map(|&(level, tried)| (level, tried.and_then(|()| next()))).collect();
        let counts = SOFTWARE.map(|_| next());
        let [task_clock_ns, page_faults, context_switches, migrations] = counts.map(|count| count.ok()?.references);
        let software = Software { task_clock_ns, page_faults, context_switches, migrations, ..Software::default() };
        Ok((Counters { elapsed_ns: 0, software, levels }, counts.into_iter().find_map(Result::err)))
    }
}

/// The events of a level that every kind of core has. One kind's counts cannot stand for another's.
fn supported(level: Level, pmus: &[Pmu], with_kernel: bool) -> Result<Group, Unavailable> {
    let open = |event: Event| {
        pmus.iter().map(|pmu| event.on(pmu).builder(with_kernel).build().map(|_| event)).reduce(Result::and)
    };
    let [references, misses] = Event::of_level(level).map(|event| event.and_then(open));
    match (&references, &misses) {
        (Some(Err(error)), None | Some(Err(_))) => Err(events::explain(error)),
        _ => Ok([references, misses, open(Event::INSTRUCTIONS)].map(|opened| opened?.ok())),
    }
}

/// For each unit, and each kind of core that has the group.
type Opened = Result<Vec<Vec<[Option<Counter>; 3]>>, Unavailable>;

impl Plan {
    fn open(&self, group: usize, units: &[Unit]) -> Opened {
        let (pmus, mut all) = (if group < self.hardware_groups { &self.pmus[..] } else { &self.pmus[..1] }, Vec::new());
        for &unit in units {
            let is_its = |pmu: &&Pmu| pmus.len() == 1 || !matches!(unit, Unit::Cpu(cpu) if !pmu.cpus.contains(&cpu));
            let (opened, failed): (Vec<_>, Vec<_>) = pmus
                .iter()
                .filter(is_its)
                .map(|pmu| self.open_on(self.groups[group], unit, pmu))
                .partition(Result::is_ok);
            match failed.into_iter().find_map(Result::err) {
                // The thread has exited.
                Some(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Some(error) => return Err(events::explain(&error)),
                None => {}
            }
            all.push(opened.into_iter().flatten().collect());
        }
        Ok(all)
    }

    fn open_on(&self, group: Group, unit: Unit, pmu: &Pmu) -> io::Result<[Option<Counter>; 3]> {
        let mut counters = [None, None, None];
        for (place, event) in group.into_iter().enumerate().filter_map(|(place, event)| Some((place, event?))) {
            let mut builder: Builder = event.on(pmu).builder(self.with_kernel || event.needs_kernel());
            match unit {
                Unit::Family(tid) => {
                    builder.observe_pid(tid as i32).inherit(true).inherit_thread(!self.counts_children)
                }
                Unit::Thread(tid) => builder.observe_pid(tid as i32),
                Unit::Cpu(cpu) => builder.any_pid().one_cpu(cpu),
            };
            counters[place] = Some(match counters.iter_mut().flatten().next() {
                Some(leader) => builder.enabled(true).build_with_group(leader)?,
                None => builder.build()?,
            });
        }
        // The members begin with their leader, so all have the same times.
        counters.iter_mut().flatten().next().map(Counter::enable).transpose()?;
        Ok(counters)
    }
}

fn read(opened: &mut Opened) -> Result<Option<Tally>, Unavailable> {
    let of_group = |counters: &mut [Option<Counter>; 3]| {
        let readings = counters.each_mut().map(|counter| counter.as_mut()?.read_count_and_time().ok());
        let (leader, [references, misses, instructions]) =
            (readings.iter().flatten().next()?, readings.each_ref().map(|reading| Some(reading.as_ref()?.count)));
        Some(Tally {
            references,
            misses,
            instructions,
            enabled_ns: leader.time_enabled,
            running_ns: leader.time_running,
        })
    };
    let units = opened.as_mut().map_err(|why| *why)?.iter_mut();
    Ok(units
        .filter_map(|kinds| kinds.iter_mut().filter_map(of_group).reduce(Tally::with_other_cores))
        .reduce(Tally::plus))
}

/// Where it cannot be done, the counters share the process's table, and its limit.
fn leave_shared_descriptors() {
    // SAFETY: this thread uses no descriptor but the standard three and those that it opens, and passes none on. The
    // call gives it a table of its own first, so what it closes are copies.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
}
