//! MemPoint: memory by business object. The counts are read from the process's boards, at no cost to it. Only the
//! objects' ages need probes, on the USDT points.

mod ages;
mod counts;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ubdiag::layout::board;
use ubdiag_protocol::report::{
    DEFAULT_MAX_OVERHEAD, Findings, KeyRow, KeysReport, KeysRequest, Origin, Subject, merge_by_key,
};

use self::ages::Ages;
use crate::jobs::{EXECUTED, Observer};
use crate::process::Process;
use crate::process::board::Board;

pub struct MemPoint {
    process: Arc<Process>,
    boards: Vec<Board>,
    /// A process makes its board at its first object, so the search goes on, though ever more rarely.
    next_search: (Instant, Duration),
    /// `None` if they are not wanted, or there is nothing to attach to yet.
    ages: Option<Result<Ages>>,
    /// The budget for the probes, if ages are wanted.
    ages_budget: Option<f64>,
}

impl MemPoint {
    pub fn start(process: &Arc<Process>, request: &KeysRequest, max_overhead: Option<f64>) -> Result<Self> {
        let boards = Board::find(process, board::Subject::MemPoint, &[])?;
        // The counts need no probes, so the ages must not cost a busy program much unasked, even on this host.
        let ages_budget = request.leak_age.map(|_| max_overhead.unwrap_or(DEFAULT_MAX_OVERHEAD));
        let ages = ages_budget.and_then(|budget| Ages::attach(process, budget).transpose());
        Ok(Self {
            process: process.clone(),
            boards,
            next_search: (Instant::now(), Duration::from_millis(50)),
            ages,
            ages_budget,
        })
    }

    pub fn search(&mut self) {
        let known = Vec::from_iter(self.boards.iter().map(|board| board.inode));
        self.boards.extend(Board::find(&self.process, board::Subject::MemPoint, &known).unwrap_or_default());
        if let Some(budget) = self.ages_budget.filter(|_| self.ages.is_none() && self.boards.len() > known.len()) {
            self.ages = Ages::attach(&self.process, budget).transpose();
        }
    }

    pub fn rows(&mut self, request: &KeysRequest) -> Result<KeysReport> {
        let mut report = KeysReport { processes: vec![self.process.name.clone()], ..KeysReport::default() };
        // With several copies of the SDK in a process, the probes' key numbers are ambiguous.
        let ages = self.ages.as_ref().and_then(|ages| ages.as_ref().ok()).filter(|_| self.boards.len() == 1);
        let aged = ages.zip(request.leak_age).and_then(|(ages, age)| ages.older_than(age));
        for board in &mut self.boards {
            let (words, dropped) = board.read().context("cannot read the MemPoint counts")?;
            report.dropped = report.dropped.saturating_add(dropped);
            let with_ages = |(id, row)| KeyRow { aged: aged.as_ref().and_then(|aged| aged.get(&id).copied()), ..row };
            report.rows.extend(counts::rows(words).into_iter().map(with_ages));
        }
        merge_by_key(&mut report.rows, KeyRow::label, |own, other| {
            // The copies' peaks may or may not have coincided.
            let bound =
                own.peak_bound.saturating_add(other.peak_bound).saturating_add(own.usage.peak.min(other.usage.peak));
            own.merge(other);
            (own.peak_bound, own.usage.peak) = (bound, own.usage.peak.max(own.usage.current));
        });
        report.rows.retain(|row| request.filter.matches(&row.label()));
        report.rows.iter_mut().for_each(|row| row.origin = Origin::of(&self.process.name, row.usage.current));
        Ok(report)
    }
}

impl Observer for MemPoint {
    fn tick(&mut self) {
        let (due, pause) = self.next_search;
        if due <= Instant::now() {
            let began = Instant::now();
            self.search();
            let pause = if self.boards.is_empty() { pause } else { (pause * 2).min(Duration::from_secs(60)) };
            self.next_search = (began + pause.max(began.elapsed() * 200), pause);
        }
    }

    fn end(&self) -> Option<String> {
        self.process.end().or(self.boards.iter().any(Board::is_abandoned).then_some(EXECUTED)).map(String::from)
    }

    fn detach(&mut self) {
        self.ages.iter_mut().flatten().for_each(Ages::detach);
    }

    fn report(&mut self, subject: &Subject, notes: &mut Vec<String>) -> Result<Findings> {
        let Subject::Keys(request) = subject else { bail!("the job is of mempoint") };
        if self.boards.is_empty() {
            self.search();
        }
        notes.extend(self.boards.is_empty().then(|| "it has no MemPoint, or has not used one yet".into()));
        let problem = match &self.ages {
            _ if self.boards.len() > 1 && self.ages.is_some() => {
                Some("it has several copies of the SDK; link the shared library".into())
            }
            Some(Ok(ages)) => ages.problem(),
            Some(Err(error)) => Some(format!("{error:#}")),
            None => None,
        };
        notes.extend(problem.map(|problem| format!("the ages of objects are not measured: {problem}")));
        self.rows(request).map(Findings::Keys)
    }
}
