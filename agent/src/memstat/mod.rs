//! Memstat: the heap by call stack. It reads the heap sampler where that is loaded, and else attaches uprobes to the
//! allocator, which cost the target microseconds a call.

mod allocator;
mod blocks;
mod code;
mod instruction;
mod ledger;
mod probed;
mod resident;
mod rows;
mod sampled;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use ubdiag::layout::board;
use ubdiag_protocol::report::{
    Findings, Frames, HeapProcess, HeapReport, HeapRequest, HeapSource, Subject, Threads, Usage,
};

use self::probed::Probed;
use self::resident::Mappings;
use self::rows::Rows;
use self::sampled::Sampled;
use crate::jobs::{EXECUTED, Observer};
use crate::process::Process;
use crate::process::board::Board;
use crate::stacks::{Namer, Place};

/// Reading `smaps` walks the target's page tables, and holds up its `mmap` meanwhile. It may take this share of the time.
const MAPPINGS_SHARE: u32 = 200;
/// Memory that appears with no call of the allocator is proof of another allocator.
const UNFOLLOWED_BYTES: u64 = 8 << 20;

/// One stack on one thread.
#[derive(Clone)]
pub struct Site {
    /// 0 for several.
    tid: u32,
    stack: Arc<[Place]>,
    usage: Usage,
    variance: f64,
}

#[derive(Default)]
pub struct Look {
    /// A site keeps its place from one look to the next.
    sites: Vec<Site>,
    /// Since the last look: a site, and its live bytes after each change.
    changes: Vec<(u32, u64)>,
    /// Changes before these are missing.
    has_gap: bool,
    /// Given if the sites' figures are estimates.
    sample_bytes: Option<u64>,
    exact_totals: Option<Usage>,
    /// Some addresses that blocks have had.
    places: Vec<u64>,
    dropped: u64,
}

enum Source {
    Probes { probed: Probed, at_attach: Mappings },
    Sampler(Sampled),
}

pub struct Memstat {
    process: Arc<Process>,
    source: Source,
    namer: Namer,
    rows: Rows,
    last: (Look, Option<HeapSource>),
    outer_tids: HashMap<u32, u32>,
    mappings: Mappings,
    mappings_due: Instant,
    has_missed_changes: bool,
    is_detached: bool,
}

impl Memstat {
    pub fn start(process: &Arc<Process>, request: &HeapRequest, max_overhead: Option<f64>) -> Result<Self> {
        if let Some(sampled) = Self::of_sampler(process)? {
            return Ok(sampled);
        }
        let at_attach = Mappings::parse(&process.read("smaps").map_err(|error| process.explain(&error))?);
        let probed = Probed::attach(process, request.sample_bytes, max_overhead)?;
        Ok(Self::new(process, Source::Probes { probed, at_attach }))
    }

    /// `None` if the process has not loaded it.
    pub fn of_sampler(process: &Arc<Process>) -> Result<Option<Self>> {
        // A Rust program with its own sampler may run under the preloaded one too, which then sees more.
        let board = Board::find(process, board::Subject::Heap, &[])?.into_iter().min_by_key(|board| board.inode);
        Ok(board.map(|board| Self::new(process, Source::Sampler(Sampled::new(board)))))
    }

    fn new(process: &Arc<Process>, source: Source) -> Self {
        Self {
            process: process.clone(),
            source,
            namer: Namer::default(),
            rows: Rows::default(),
            last: Default::default(),
            outer_tids: process.outer_tids(),
            mappings: Mappings::default(),
            mappings_due: Instant::now(),
            has_missed_changes: false,
            is_detached: false,
        }
    }

    pub fn is_probing(&self) -> bool {
        matches!(self.source, Source::Probes { .. })
    }

    pub fn rest(&mut self) {
        self.namer.rest();
    }

    /// Takes in what has happened since the last time.
    pub fn advance(&mut self) -> Result<()> {
        let (mut look, binaries, source) = match &mut self.source {
            Source::Probes { probed, .. } => probed.look(),
            Source::Sampler(sampled) => sampled.look(&self.process).context("cannot read the heap sampler")?,
        };
        let new_tids = || look.sites.iter().skip(self.rows.known()).map(|site| site.tid);
        if new_tids().any(|tid| !self.outer_tids.contains_key(&tid)) {
            self.outer_tids.extend(self.process.outer_tids());
            new_tids().for_each(|tid| _ = self.outer_tids.entry(tid).or_insert(tid));
        }
        for site in look.sites.iter().skip(self.rows.known()) {
            self.rows.add_site(site.tid, self.namer.stack(&binaries, &site.stack), &mut self.namer.frames);
        }
        self.rows.replay(&look);
        self.has_missed_changes |= look.has_gap;
        look.changes = Vec::new();
        self.last = (look, Some(source));
        Ok(())
    }

    /// The rows as of the last [`advance`](Self::advance).
    pub fn rows(&mut self, request: &HeapRequest) -> HeapReport {
        let mut rows = self.rows.report(&self.last.0, request, &self.process.name, &mut self.namer.frames);
        let mut frames = Frames::default();
        let mut adopt = frames.adopter(&self.namer.frames);
        for row in &mut rows {
            row.frames.iter_mut().chain(row.stacks.iter_mut().flat_map(|(stack, _)| stack)).for_each(&mut adopt);
            if let Threads::One(tid) = &mut row.threads {
                *tid = self.outer_tids.get(tid).copied().unwrap_or(*tid);
            }
        }
        drop(adopt);
        HeapReport { frames, rows, processes: Vec::new() }
    }

    fn read_mappings(&mut self) {
        let began = Instant::now();
        let mappings = Mappings::parse(&self.process.read("smaps").unwrap_or_default());
        if !mappings.is_empty() && self.end().is_none_or(|end| end != EXECUTED) {
            (self.mappings, self.mappings_due) = (mappings, began + began.elapsed() * MAPPINGS_SHARE);
        }
    }
}

impl Observer for Memstat {
    fn tick(&mut self) {
        let _ = self.advance();
        if self.mappings_due <= Instant::now() {
            self.read_mappings();
        }
    }

    fn end(&self) -> Option<String> {
        let own = match &self.source {
            Source::Probes { probed, .. } => probed.probes.state().end.clone(),
            Source::Sampler(sampled) => {
                sampled.board.is_abandoned().then(|| self.process.end().unwrap_or(EXECUTED).into())
            }
        };
        let advice = |end: String| match end.contains("--max-overhead") {
            true => end + ", or start the program under 'ubdiag run --heap'",
            false => end,
        };
        own.map(advice).or_else(|| self.process.end().map(String::from))
    }

    fn detach(&mut self) {
        self.is_detached = true;
        self.read_mappings();
        if let Source::Probes { probed, .. } = &mut self.source {
            probed.probes.detach();
        }
    }

    fn report(&mut self, subject: &Subject, notes: &mut Vec<String>) -> Result<Findings> {
        let Subject::Heap(request) = subject else { bail!("the job is of memstat") };
        self.advance()?;
        if self.mappings_due <= Instant::now() {
            self.read_mappings();
        }
        let (mut report, (look, source)) = (self.rows(request), &mut self.last);
        let ((totals, doubt), source) = (self.rows.totals(look), source.context("nothing has been read")?);
        let at_attach = if let Source::Probes { at_attach, .. } = &self.source { Some(at_attach) } else { None };
        look.places.sort_unstable();
        let resident =
            (!self.mappings.is_empty()).then(|| self.mappings.explain(&look.places, totals.current, at_attach));
        if let Source::Probes { probed, at_attach } = &self.source {
            notes.extend(probed.is_go.then(|| "it is a Go program: only what its C code allocates is counted".into()));
            let growth = self.mappings.growth_since(at_attach);
            if matches!(source, HeapSource::Probes { calls: 0, .. }) && growth >= UNFOLLOWED_BYTES {
                let problem = format!(
                    "its memory grew by {} MiB with no call of malloc, so it has an allocator that cannot be followed; count that one with MemPoint",
                    growth >> 20
                );
                ensure!(!self.is_detached, problem);
                notes.push(problem);
            }
        }
        report.processes.push(HeapProcess {
            name: self.process.name.clone(),
            source,
            totals,
            doubt,
            dropped: look.dropped,
            peaks_may_be_low: self.has_missed_changes,
            resident,
        });
        Ok(Findings::Heap(report))
    }
}
