//! `cachestat`

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use ubdiag_protocol::report::{Counters, CountersRequest, Findings, Level, ProcessName, Subject};

use super::{About, Reach, Style, View, unexpected};
use crate::args::observe::Caches;
use crate::render::Output;
use crate::render::counters::{Counted, Row};

pub struct Cachestat<'a> {
    options: &'a Caches,
    last: HashMap<ProcessName, Counters>,
}

impl<'a> Cachestat<'a> {
    pub fn new(options: &'a Caches) -> Self {
        Self { options, last: HashMap::new() }
    }
}

impl View for Cachestat<'_> {
    fn subject(&self, _: Reach, _: Option<Duration>) -> Subject {
        let asked = &self.options.cache_levels;
        Subject::Counters(CountersRequest {
            levels: if asked.is_empty() { Level::USUAL.into() } else { asked.clone() },
        })
    }

    fn style(&self) -> Style {
        Style { redraws: !self.options.delta, takes_threads: true, has_history: true, ..Style::REPEATING }
    }

    fn show(&mut self, findings: Option<Findings>, about: &About, output: &mut Output) -> Result<()> {
        let mut found = match findings {
            Some(Findings::Counters(report)) => report.rows,
            None => Vec::new(),
            Some(_) => return unexpected(),
        };
        found.sort_by(|a, b| {
            b.counters
                .software
                .task_clock_ns
                .cmp(&a.counters.software.task_clock_ns)
                .then_with(|| a.origin.largest.cmp(&b.origin.largest))
        });
        let rows = found.into_iter().map(|row| {
            let before =
                self.last.insert(row.origin.largest.clone(), row.counters.clone()).filter(|_| about.coverage.is_none());
            Row { last: before.map_or_else(|| row.counters.clone(), |before| row.counters.since(&before)), whole: row }
        });
        output.emit(&Counted {
            rows: rows.collect(),
            asked: &self.options.cache_levels,
            is_delta: self.options.delta,
            about,
        })
    }

    fn standing_advice(&self) -> &'static str {
        "count it with --program GLOB --duration 10s, or add a rule with 'cluster collect add'"
    }
}
