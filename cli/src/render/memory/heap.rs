//! `memstat`

use serde_json::{Value, json};
use ubdiag_protocol::report::{
    Doubt, Grouping, HeapProcess, HeapReport, HeapRow, HeapSource, Resident, Threads, Usage,
};

use super::{Style, usage_json};
use crate::render::observed::{build_id_lines, build_ids_json, origin_json, process_json};
use crate::render::units::{self, count};
use crate::render::{Column, Page, Report, Table, cut, object};

const LABEL_WIDTH: usize = 45;
/// Of each row, under `--detail`.
const STACKS_SHOWN: usize = 3;
const PROCESSES_SHOWN: usize = 10;

pub struct Heap<'a> {
    report: &'a HeapReport,
    style: Style<'a>,
}

/// What tells a row from the others, and stays the same from one report to the next.
fn name(row: &HeapRow, report: &HeapReport, grouping: Option<Grouping>) -> String {
    let tid = if let Threads::One(tid) = row.threads { tid } else { 0 };
    match (grouping, row.stacks.first()) {
        (Some(Grouping::Frame), _) => row.label(&report.frames),
        (Some(Grouping::Raw), Some((stack, _))) => {
            format!("{tid} {:?}", Vec::from_iter(stack.iter().map(|&frame| report.frames[frame].label())))
        }
        _ => format!("{tid} {}", row.label(&report.frames)),
    }
}

impl<'a> Heap<'a> {
    pub fn new(report: &'a mut HeapReport, style: Style<'a>) -> Self {
        let mut rows = std::mem::take(&mut report.rows);
        style.sort(
            &mut rows,
            |row| (&row.origin, row.label(&report.frames), row.usage),
            |row| name(row, report, style.options.group_by),
        );
        report.rows = rows;
        report.processes.sort_by_key(|process| std::cmp::Reverse(process.totals.current));
        Self { report, style }
    }

    fn is_raw(&self) -> bool {
        self.style.options.group_by == Some(Grouping::Raw)
    }

    fn shown(&self) -> &[HeapRow] {
        &self.report.rows[..self.report.rows.len().min(self.style.top())]
    }

    /// The lines that UbDiag writes on standard error.
    pub fn summary(&self) -> Vec<String> {
        let (rows, others) = (&self.report.rows, &self.report.rows[self.shown().len()..]);
        let [sum, rest] = [rows, others].map(|rows| Usage::sum(rows.iter().map(|row| &row.usage)));
        let records = rows.iter().fold(0_u64, |sum, row| sum.saturating_add(row.records));
        let (start, unit, peak) = match self.is_raw() {
            true => (format!("{} records", rows.len()), "records", "peak"),
            false => (format!("groups={} (from {records} raw records)", rows.len()), "groups", "peak*"),
        };
        let end = match self.style.options.bytes {
            true => format!("sum bytes={} allocs={} frees={}", sum.current, sum.allocs, sum.frees),
            false => {
                format!("sum={}, allocs={}, frees={}", units::bytes(sum.current), count(sum.allocs), count(sum.frees))
            }
        };
        let [current, total, highest] = [rest.current, rest.total, rest.peak].map(|bytes| self.style.size(bytes));
        let (allocs, frees, number) = (count(rest.allocs), count(rest.frees), others.len());
        let others = format!(
            "[others] ({number} {unit})  current={current}  total={total}  allocs={allocs}  frees={frees}  {peak}={highest}"
        );
        Some(others).filter(|_| number > 0).into_iter().chain([format!("[aggregator] {start}, {end}")]).collect()
    }

    fn table(&self) -> Table {
        let (style, has_estimates) = (&self.style, self.shown().iter().any(|row| row.doubt.is_some()));
        let has_threads = !style.is_of_cluster() || style.options.asks_for_threads();
        let ids =
            [(!style.is_of_cluster()).then(|| Column::number("PID", 5)), has_threads.then(|| Column::text("TID", 7))];
        let label = Column::text("CallStack", if style.is_of_cluster() { 0 } else { LABEL_WIDTH });
        let mut table =
            style.table(ids.into_iter().flatten().chain([label]), has_estimates.then(|| Column::number("Error", 10)));
        for row in self.shown() {
            let (mut cells, label) = (style.about.origin_cells(&row.origin.largest), row.label(&self.report.frames));
            cells.extend((!style.is_of_cluster()).then(|| row.origin.largest.pid.to_string()));
            if has_threads {
                cells.push(match row.threads {
                    Threads::One(tid) => tid.to_string(),
                    Threads::Many(0) => "(many)".into(),
                    Threads::Many(threads) => format!("({threads} threads)"),
                });
            }
            cells.push(if style.options.no_filter {
                label
            } else {
                cut(&label, if style.is_of_cluster() { 80 } else { LABEL_WIDTH })
            });
            cells.extend(style.cells(&row.origin, name(row, self.report, style.options.group_by), &row.usage));
            cells.extend(
                has_estimates
                    .then(|| row.doubt.map_or("exact".into(), |doubt| format!("±{}", style.size(doubt.bytes())))),
            );
            table.push_numbered(cells.into_iter().chain(style.spread_cells(&row.origin)));
        }
        table
    }

    fn trees(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (number, row) in (1..).zip(self.shown()).filter(|_| self.style.options.detail) {
            for (stack, usage) in row.stacks.iter().take(STACKS_SHOWN) {
                let (current, total) = (self.style.size(usage.current), self.style.size(usage.total));
                lines.extend([
                    String::new(),
                    format!(" #{number}  current={current}  total={total}  allocs={}", count(usage.allocs)),
                ]);
                let chosen = stack.iter().position(|frame| row.frames.first() == Some(frame));
                for (place, &frame) in stack.iter().enumerate() {
                    let (branch, mark) = (
                        if place + 1 == stack.len() { "└─" } else { "├─" },
                        if Some(place) == chosen { '▶' } else { ' ' },
                    );
                    lines.push(format!("   {branch} {mark} {}", self.report.frames[frame].label()));
                }
            }
            let more = row.stacks.len().checked_sub(STACKS_SHOWN).filter(|&more| more > 0);
            lines.extend(more.map(|more| format!(" #{number}  has {more} more stacks; --no-filter gives each a row")));
        }
        lines
    }

    fn describe(&self, process: &HeapProcess) -> Vec<String> {
        let (size, totals) = (|bytes| self.style.size(bytes), &process.totals);
        let error = process.doubt.map_or(String::new(), |doubt| format!(" ±{}", size(doubt.bytes())));
        let (allocs, frees, name) = (count(totals.allocs), count(totals.frees), &process.name);
        let mut lines = vec![format!(
            "{name}: {}{error} live, peak {}, {allocs} allocs, {frees} frees",
            size(totals.current),
            size(totals.peak)
        )];
        lines.extend(process.resident.map(|Resident { total, live_heap, allocator_kept, files, shared, stacks, unexplained, heap_before_attach }| {
            let earlier = if heap_before_attach > 0 { format!(" ({} is heap from before the attach)", size(heap_before_attach)) } else { String::new() };
            format!(
                "  RSS {} = live heap {} + kept by the allocator {} + other mappings {} (files {}, shared {}, stacks {}) + unexplained {}{earlier}",
                size(total), size(live_heap), size(allocator_kept), size(files + shared + stacks), size(files), size(shared), size(stacks), size(unexplained),
            )
        }));
        lines.push(match process.source {
            HeapSource::Probes { spent_ns, calls, unknown_frees, .. } => {
                let earlier = if unknown_frees > 0 {
                    format!("; frees of earlier blocks: {}", count(unknown_frees))
                } else {
                    String::new()
                };
                let each =
                    spent_ns.checked_div(calls).map_or(String::new(), |ns| format!(", {} a call", units::short_ns(ns)));
                format!(
                    "  By probes, since the attach{earlier}. Cost to the target: {:.2}% of a core{each}",
                    100.0 * overhead(&process.source).unwrap_or_default()
                )
            }
            HeapSource::Sampler { sample_bytes } => {
                format!(
                    "  By the heap sampler, since the start, one sample in {}. Reading it costs the target nothing",
                    units::bytes(sample_bytes)
                )
            }
        });
        lines
    }

    fn processes_table(&self) -> Table {
        let sizes = [("Live", 0), ("RSS", 0), ("Kept", 1), ("Mapped", 3), ("Unexplained", 2)]
            .map(|(header, rank)| Column::number(header, 0).flexible(rank));
        let names = [Column::text("Node", 0), Column::text("Program", 0), Column::number("PID", 0)];
        let mut table = Table::numbered(names.into_iter().chain(sizes).chain([Column::text("Source", 0).uncut()]));
        for HeapProcess { name, source, totals, resident, .. } in self.report.processes.iter().take(PROCESSES_SHOWN) {
            let parts = resident.map(|parts| {
                [
                    parts.total,
                    parts.allocator_kept,
                    parts.files.saturating_add(parts.shared).saturating_add(parts.stacks),
                    parts.unexplained,
                ]
            });
            let parts = parts.map_or([(); 4].map(|()| "N/A".into()), |parts| parts.map(|bytes| self.style.size(bytes)));
            let source = overhead(source)
                .map_or("sampler".into(), |share| format!("probes, cost {:.2}% of a core", share * 100.0));
            let first =
                [name.node.clone(), name.program.clone(), name.pid.to_string(), self.style.size(totals.current)];
            table.push_numbered(first.into_iter().chain(parts).chain([source]));
        }
        table
    }

    fn dropped(&self) -> u64 {
        self.report.processes.iter().fold(0, |sum, process| sum.saturating_add(process.dropped))
    }

    fn footnotes(&self) -> Vec<String> {
        let has_estimates = self.report.rows.iter().any(|row| row.doubt.is_some());
        let has_exact_totals =
            self.report.processes.iter().all(|process| process.doubt.is_none() && process.dropped == 0);
        let may_be_low = self.report.processes.iter().any(|process| process.peaks_may_be_low);
        let caveat =
            if may_be_low { " Here it may read low: some changes were too early or too fast to replay." } else { "" };
        let totals = if has_exact_totals { " The process's totals are exact." } else { "" };
        let lines = [
            has_estimates.then(|| format!("Rows are estimates, from stacks sampled by bytes. Current is within Error of the truth 997 times in 1,000.{totals}")),
            Some(self.dropped()).filter(|&dropped| dropped > 0).map(|dropped| format!("{} events were dropped, so the figures are not exact.", count(dropped))),
            (!self.is_raw()).then(|| format!("* Peak in aggregated views is the true peak of each row: the most that it held at once.{}{caveat}", self.style.merged_peaks())),
        ];
        lines.into_iter().flatten().collect()
    }
}

fn overhead(source: &HeapSource) -> Option<f64> {
    let HeapSource::Probes { spent_ns, elapsed_ns, .. } = *source else { return None };
    Some(spent_ns as f64 / elapsed_ns.max(1) as f64)
}

impl Report for Heap<'_> {
    fn page(&self) -> Page {
        let (style, processes) = (&self.style, &self.report.processes);
        let page =
            style.about.page(["ubdiag_memstat", "ubdiag_cluster_memstat"]).table(self.table()).lines(self.trees());
        let page = match style.is_of_cluster() {
            true if processes.is_empty() => page,
            true => page.line(format!("The largest heaps, of {}:", processes.len())).table(self.processes_table()),
            false => page.line("").lines(processes.iter().flat_map(|process| self.describe(process))),
        };
        let in_trees = self
            .shown()
            .iter()
            .flat_map(|row| &row.stacks)
            .flat_map(|(stack, _)| stack)
            .filter(|_| style.options.detail);
        let shown =
            self.shown().iter().flat_map(|row| &row.frames).chain(in_trees).map(|&frame| &self.report.frames[frame]);
        page.lines(build_id_lines(shown)).lines(style.about.note_lines()).lines(self.footnotes())
    }

    fn csv_table(&self) -> Option<Table> {
        Some(self.table())
    }

    fn json(&self) -> String {
        let frames = &self.report.frames;
        let rows = self.style.json_rows(&self.report.rows, |row| {
            let stack = row.stacks.first().map(|(stack, _)| frames.names(stack)).unwrap_or_default();
            let mut json = object(json!({ "frame": row.label(frames), "stack": stack }));
            json.extend(usage_json(&row.usage));
            let tid = if let Threads::One(tid) = row.threads { Some(tid) } else { None };
            json.extend(object(
                json!({ "estimated": row.doubt.is_some(), "error": row.doubt.map_or(0, Doubt::bytes), "tid": tid }),
            ));
            json.extend(origin_json(&row.origin));
            json.into()
        });
        let processes = Vec::from_iter(self.report.processes.iter().map(process));
        let (exact, build_ids) = (self.report.is_exact(), build_ids_json(frames.iter()));
        self.style.about.json(json!({ "exact": exact, "dropped": self.dropped(), "rows": rows, "processes": processes, "build_ids": build_ids }))
    }
}

fn process(process: &HeapProcess) -> Value {
    let mut json = process_json(&process.name);
    json.extend(usage_json(&process.totals));
    json.extend(object(
        json!({ "error": process.doubt.map_or(0, Doubt::bytes), "dropped": process.dropped, "peak_may_be_low": process.peaks_may_be_low, "rss": process.resident }),
    ));
    json.extend(object(match process.source {
        HeapSource::Probes { spent_ns, calls, unknown_frees, .. } => {
            json!({ "source": "probes", "cost_ns": spent_ns, "overhead": overhead(&process.source), "calls": calls, "unknown_frees": unknown_frees })
        }
        HeapSource::Sampler { sample_bytes } => json!({ "source": "sampler", "sample_bytes": sample_bytes }),
    }));
    json.into()
}
