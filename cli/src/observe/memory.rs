//! `memstat` and `mempoint`.

use std::time::Duration;

use anyhow::Result;
use ubdiag_protocol::report::{Findings, Grouping, HeapReport, HeapRequest, KeysRequest, Subject};

use super::{About, Reach, View, unexpected};
use crate::args::observe::Memory;
use crate::export::{Measure as Exported, Stacks};
use crate::render::memory::{Heap, Keys, Measure, Rates, Style};
use crate::render::{self, Output};

const DEFAULT_LEAK_AGE: Duration = Duration::from_secs(300);

pub struct Memstat<'a>(&'a Memory, Rates);

impl<'a> Memstat<'a> {
    pub fn new(options: &'a Memory) -> Self {
        Self(options, Rates::default())
    }
}

impl View for Memstat<'_> {
    fn subject(&self, reach: Reach, _: Option<Duration>) -> Subject {
        let options = self.0;
        let usual = if reach == Reach::Cluster { Grouping::Frame } else { Grouping::ThreadAndFrame };
        let at_least = |rows: u32| Some(rows.max(options.top.unwrap_or(0).min(100_000) as u32));
        Subject::Heap(HeapRequest {
            grouping: options.group_by.unwrap_or(usual),
            is_unfiltered: options.no_filter,
            filter: options.filter[..].into(),
            most_rows: match reach {
                Reach::Here => None,
                Reach::Node => at_least(5000),
                Reach::Cluster => at_least(100),
            },
            sample_bytes: options.sample_bytes,
        })
    }

    fn style(&self) -> super::Style {
        super::Style::REPEATING
    }

    fn show(&mut self, findings: Option<Findings>, about: &About, output: &mut Output) -> Result<()> {
        let mut report = match findings {
            Some(Findings::Heap(report)) => report,
            None => HeapReport::default(),
            Some(_) => return unexpected(),
        };
        let heap = Heap::new(&mut report, Style::new(self.0, about, &mut self.1));
        let shown = output.emit(&heap);
        if !output.is_json() {
            heap.summary().iter().for_each(|line| render::print_to_stderr(&format!("{line}\n")));
        }
        match self.0.output.as_ref().filter(|_| about.is_last) {
            Some(destination) => {
                destination.write(&stacks(&report, self.0.sort.as_ref().and_then(|order| order.first()))).and(shown)
            }
            None => shown,
        }
    }

    fn exports(&self) -> bool {
        self.0.output.is_some()
    }

    fn standing_advice(&self) -> &'static str {
        "probe it with --program GLOB --duration 10s, start it under 'ubdiag run --heap', or add a rule with 'cluster collect add'"
    }
}

/// The formats that hold one measure get live bytes, or what the rows are sorted by.
fn stacks(report: &HeapReport, sorted_by: Option<Measure>) -> Stacks<'_> {
    const MEASURES: [Exported; 4] =
        [("alloc_objects", "count"), ("alloc_space", "bytes"), ("inuse_objects", "count"), ("inuse_space", "bytes")];
    let all = report.rows.iter().flat_map(|row| &row.stacks);
    let samples = all.map(|(stack, usage)| {
        (&stack[..], vec![usage.allocs, usage.total, usage.allocs.saturating_sub(usage.frees), usage.current])
    });
    let main =
        [Measure::Allocs, Measure::Total, Measure::Leaked].iter().position(|&measure| Some(measure) == sorted_by);
    Stacks {
        frames: &report.frames,
        measures: &MEASURES,
        main: main.unwrap_or(3),
        samples: samples.collect(),
        duration: None,
    }
}

pub struct MemPoint<'a>(&'a Memory, Rates);

impl<'a> MemPoint<'a> {
    pub fn new(options: &'a Memory) -> Self {
        Self(options, Rates::default())
    }
}

impl View for MemPoint<'_> {
    fn subject(&self, reach: Reach, duration: Option<Duration>) -> Subject {
        // Ages take probes: not from another host unasked, since viewers may not, and not if no object could get that old.
        let by_default = reach == Reach::Here && duration.is_none_or(|duration| duration > DEFAULT_LEAK_AGE);
        let leak_age = self.0.leak_age.or(by_default.then_some(DEFAULT_LEAK_AGE));
        Subject::Keys(KeysRequest { filter: self.0.filter[..].into(), leak_age })
    }

    fn style(&self) -> super::Style {
        super::Style::REPEATING
    }

    fn show(&mut self, findings: Option<Findings>, about: &About, output: &mut Output) -> Result<()> {
        let mut report = match findings {
            Some(Findings::Keys(report)) => report,
            None => Default::default(),
            Some(_) => return unexpected(),
        };
        if report.rows.is_empty() && !output.is_json() && about.coverage.is_none() {
            // UbDiag prints nothing until an event arrives.
            let advice = self.0.filter.first().map(|_| "no MemPoint key matches the filter");
            about.notes.iter().map(String::as_str).chain(advice).filter(|_| about.is_last).for_each(render::warn);
            return Ok(());
        }
        output.emit(&Keys::new(&mut report, Style::new(self.0, about, &mut self.1)))
    }

    fn standing_advice(&self) -> &'static str {
        "a program shows here once an object has entered a MemPoint"
    }
}
