//! `timeline`

use std::cmp::Reverse;

use serde_json::{Map, Value, json};
use ubdiag_protocol::report::{Demand, Surroundings, ThreadRow, Timeline, Wait, Waker};

use super::observed::{build_ids_json, process_json};
use super::units::{count, short_ns};
use super::{Column, Page, Report, Table, object};
use crate::observe::About;

const THREADS_SHOWN: usize = 20;
const WAITS_SHOWN: usize = 5;
const WAITS_IN_JSON: usize = 100;
const FRAMES_SHOWN: usize = 12;
const SYSCALLS_SHOWN: usize = 6;

pub struct Timelines<'a> {
    timelines: &'a [Timeline],
    top: Option<usize>,
    about: &'a About,
}

impl<'a> Timelines<'a> {
    pub fn new(timelines: &'a mut [Timeline], top: Option<usize>, about: &'a About) -> Self {
        for timeline in &mut *timelines {
            timeline.threads.sort_by_key(|ThreadRow { ns: [running, preempted, woken, _], tid, .. }| {
                (Reverse(running + preempted + woken), *tid)
            });
            timeline.syscalls.iter_mut().for_each(|syscalls| syscalls.sort_by_key(|&(_, calls)| Reverse(calls)));
        }
        Self { timelines, top, about }
    }
}

pub fn waker_text(waker: &Waker) -> String {
    match waker {
        Waker::Thread { tid: 0, .. } => "woken by a thread outside this pid namespace".into(),
        Waker::Thread { tid, name, .. } => format!("woken by {name} ({tid})"),
        Waker::Timer => "woken by a timer".into(),
        Waker::Interrupt => "woken by an interrupt, as for the network or a disk".into(),
        Waker::Nobody => "still waiting at the end".into(),
        Waker::Unknown => "its waker is not known".into(),
    }
}

/// What the waker was itself waiting for, and for how much of `wait`, if that is a good part of it.
fn cause<'a>(timeline: &'a Timeline, wait: &Wait) -> Option<(&'a Wait, u64)> {
    let of_waker = timeline.waits.iter().filter(|other| Some(other.tid) == wait.waker_tid());
    let overlaps = of_waker
        .map(|other| (other, other.end_ns().min(wait.end_ns()).saturating_sub(other.start_ns.max(wait.start_ns))));
    overlaps.max_by_key(|&(_, ns)| ns).filter(|&(_, ns)| ns >= wait.duration_ns / 4)
}

fn threads_table(threads: &[ThreadRow]) -> Table {
    let headers = [
        ("Running", 0),
        ("Preempted", 0),
        ("Woken", 1),
        ("Blocked", 0),
        ("Voluntary", 2),
        ("Involuntary", 3),
        ("Syscalls", 4),
    ];
    let figures = headers.map(|(header, rank)| Column::number(header, 0).flexible(rank));
    let mut table = Table::numbered([Column::number("TID", 0), Column::text("Thread", 0)].into_iter().chain(figures));
    for thread in threads {
        let counts = [Some(thread.voluntary_switches), Some(thread.involuntary_switches), thread.syscalls]
            .map(|number| number.map_or("N/A".into(), count));
        table.push_numbered(
            [thread.tid.to_string(), thread.name.clone()].into_iter().chain(thread.ns.map(short_ns)).chain(counts),
        );
    }
    table
}

fn wait_lines(timeline: &Timeline, number: usize, wait: &Wait) -> Vec<String> {
    let stack = |stack: &[u32]| {
        let more = (stack.len() > FRAMES_SHOWN).then(|| format!("({} more frames)", stack.len() - FRAMES_SHOWN));
        let labels = stack.iter().take(FRAMES_SHOWN).map(|&frame| timeline.frames[frame].label().into_owned());
        Vec::from_iter(labels.chain(more).map(|label| format!("         {label}")))
    };
    let name = timeline.threads.iter().find(|thread| thread.tid == wait.tid).map_or("", |thread| &thread.name);
    let from = if wait.began_earlier {
        "since before the start".into()
    } else {
        format!("from {} in", short_ns(wait.start_ns))
    };
    let mut lines =
        vec![format!("{number:>4}  {name} ({}) was blocked for {}, {from}", wait.tid, short_ns(wait.duration_ns))];
    lines.extend(stack(&wait.stack));
    lines.push(format!("      {}", waker_text(&wait.waker)));
    if let Waker::Thread { stack: theirs, .. } = &wait.waker {
        lines.extend(stack(theirs));
    }
    if let Some((theirs, ns)) = cause(timeline, wait) {
        lines.push(format!(
            "      which was itself blocked for {} of that time, and {}",
            short_ns(ns),
            waker_text(&theirs.waker)
        ));
        lines.extend(stack(&theirs.stack));
    }
    lines
}

fn switches(timeline: &Timeline) -> [u64; 2] {
    timeline
        .threads
        .iter()
        .fold([0; 2], |[own, forced], thread| [own + thread.voluntary_switches, forced + thread.involuntary_switches])
}

fn summary(timeline: &Timeline) -> Vec<String> {
    let (Demand { cores, most, mean, beyond_cores_ns }, [voluntary, involuntary]) =
        (timeline.demand, switches(timeline));
    let Surroundings { page_faults, cgroup_throttling, thermal_throttlings } = timeline.surroundings;
    let syscalls = timeline.syscalls.as_ref().map(|syscalls| {
        let busiest = Vec::from_iter(
            syscalls.iter().take(SYSCALLS_SHOWN).map(|(name, calls)| format!("; {name} {}", count(*calls))),
        );
        count(syscalls.iter().map(|(_, calls)| calls).sum()) + &busiest.concat()
    });
    let beyond = 100.0 * beyond_cores_ns as f64 / timeline.elapsed_ns.max(1) as f64;
    let lines = [
        (
            "Running or runnable",
            Some(format!(
                "{mean:.2} threads on average and {most} at most, for {cores} cores; more than the cores {beyond:.0}% of the time"
            )),
        ),
        ("Context switches", Some(format!("{} voluntary, {} involuntary", count(voluntary), count(involuntary)))),
        ("Page faults", page_faults.map(|[minor, major]| format!("{} minor, {} major", count(minor), count(major)))),
        ("System calls", syscalls),
        (
            "Throttled by its cgroup",
            cgroup_throttling.map(|[times, ns]| {
                if times == 0 { "never".into() } else { format!("{} times, for {}", count(times), short_ns(ns)) }
            }),
        ),
        (
            "Thermal throttling",
            thermal_throttlings
                .map(|times| if times == 0 { "never".into() } else { format!("{} times", count(times)) }),
        ),
    ];
    let lost = (timeline.lost > 0)
        .then(|| format!("{} records were lost, so some states and waits are wrong.", count(timeline.lost)));
    lines
        .into_iter()
        .map(|(title, text)| format!("{title}: {}", text.as_deref().unwrap_or("not measured")))
        .chain(lost)
        .collect()
}

fn wait_json(timeline: &Timeline, wait: &Wait) -> Value {
    let (kind, name, stack) = match &wait.waker {
        Waker::Thread { name, stack, .. } => ("thread", Some(name), Some(timeline.frames.names(stack))),
        Waker::Timer => ("timer", None, None),
        Waker::Interrupt => ("interrupt", None, None),
        Waker::Nobody => ("nobody", None, None),
        Waker::Unknown => ("unknown", None, None),
    };
    let theirs = cause(timeline, wait)
        .map(|(theirs, ns)| json!({ "duration_ns": ns, "stack": timeline.frames.names(&theirs.stack) }));
    json!({
        "tid": wait.tid, "start_ns": wait.start_ns, "duration_ns": wait.duration_ns, "began_earlier": wait.began_earlier,
        "stack": timeline.frames.names(&wait.stack), "waker": kind, "waker_tid": wait.waker_tid(), "waker_name": name, "waker_stack": stack,
        "waker_wait": theirs,
    })
}

fn process(timeline: &Timeline) -> Map<String, Value> {
    let (Surroundings { page_faults, cgroup_throttling, thermal_throttlings }, mut json) =
        (&timeline.surroundings, process_json(&timeline.process));
    let syscalls = timeline
        .syscalls
        .as_ref()
        .map(|all| Vec::from_iter(all.iter().map(|(name, calls)| json!({ "name": name, "calls": calls }))));
    json.extend(object(json!({
        "elapsed_ns": timeline.elapsed_ns, "lost": timeline.lost, "demand": timeline.demand, "context_switches": switches(timeline).iter().sum::<u64>(),
        "page_faults": page_faults.map(|[minor, major]| minor + major), "major_faults": page_faults.map(|[_, major]| major), "syscalls": syscalls,
        "throttlings": cgroup_throttling.map(|[times, _]| times), "throttled_ns": cgroup_throttling.map(|[_, ns]| ns),
        "thermal_throttlings": thermal_throttlings, "build_ids": build_ids_json(timeline.frames.iter()),
    })));
    json
}

impl Report for Timelines<'_> {
    fn page(&self) -> Page {
        let mut page = Page::new("ubdiag_timeline");
        for timeline in self.timelines {
            let (threads, shown) = (&timeline.threads, timeline.threads.len().min(self.top.unwrap_or(THREADS_SHOWN)));
            let more = if shown < threads.len() {
                format!("; the busiest {shown} of {} threads", threads.len())
            } else {
                String::new()
            };
            page = page.line(format!("{}, over {}{more}", timeline.process, short_ns(timeline.elapsed_ns))).line("");
            page = page.table(threads_table(&threads[..shown])).lines(summary(timeline)).line("");
            let waits = (1..)
                .zip(&timeline.waits)
                .take(self.top.unwrap_or(WAITS_SHOWN))
                .flat_map(|(number, wait)| wait_lines(timeline, number, wait));
            page = page
                .line(if timeline.waits.is_empty() { "No thread was blocked." } else { "The longest waits:" })
                .lines(waits);
        }
        page.lines(self.about.note_lines())
    }

    /// The first process's figures are at the top too.
    fn json(&self) -> String {
        let thread = |thread: &ThreadRow| {
            let [running, preempted, woken, blocked] = thread.ns;
            json!({
                "pid": thread.pid, "tid": thread.tid, "name": thread.name, "running_ns": running, "runnable_ns": preempted + woken, "blocked_ns": blocked,
                "preempted_ns": preempted, "woken_ns": woken, "voluntary_switches": thread.voluntary_switches,
                "involuntary_switches": thread.involuntary_switches, "syscalls": thread.syscalls,
            })
        };
        let waits = |timeline: &Timeline| {
            Vec::from_iter(
                timeline.waits.iter().take(self.top.unwrap_or(WAITS_IN_JSON)).map(|wait| wait_json(timeline, wait)),
            )
        };
        let mut json = self.timelines.first().map(process).unwrap_or_default();
        json.extend(object(json!({
            "threads": Vec::from_iter(self.timelines.iter().flat_map(|timeline| &timeline.threads).map(thread)),
            "waits": Vec::from_iter(self.timelines.iter().flat_map(waits)),
            "processes": Vec::from_iter(self.timelines.iter().map(process)),
        })));
        self.about.json(json.into())
    }
}
