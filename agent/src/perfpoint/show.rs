//! Reports on this host's segments, for `show` here or from afar.

use std::collections::HashMap;
use std::io::{self, ErrorKind};

use ubdiag::layout::control::ControlPage;
use ubdiag::layout::region::Region;
use ubdiag::layout::segment::{Loss, MAX_POINTS};
use ubdiag_protocol::report::{
    Group, LogLine, PointRow, ProcessReport, ProcessRow, Series, ShowReport, ShowRequest, View,
};
use ubdiag_protocol::summary::{Figures, Stats};

use super::baseline::Baseline;
use super::files::{self, SegmentFile};
use super::ledger::Reported;
use super::listing::Listing;
use super::reader::{Detail, Reader};
use super::snapshot::{Core, Extremes, LOGGED_CALLS, LoggedCall, Point, Snapshot};

/// Notes beyond these are counted.
const NOTES: usize = 20;

/// The points of all processes, merged by name.
pub struct Reading {
    page: ControlPage,
    /// The calls are apart from the rest. They stay packed while only one process has the point, since the fresh
    /// memory for thousands of open histograms would take longer than all else.
    points: foldhash::HashMap<Series, (Reported, Point)>,
    /// How many segments could not be used.
    pub skipped: usize,
    notes: Vec<String>,
}

impl Reading {
    /// It has the totals, and what `view` needs besides.
    pub(crate) fn take(region: &Region, page: &ControlPage, view: View) -> io::Result<Self> {
        let (mut reading, mut losses) =
            (Self { page: *page, points: Default::default(), skipped: 0, notes: Vec::new() }, Vec::new());
        let skipped = for_each_segment(region, Detail { view, epoch: Some(page.epoch()) }, |segment, snapshot| {
            if let Some(baseline) = Baseline::load(region, segment.name, page)? {
                baseline.subtract_from(snapshot, page)?;
            }
            losses.extend(describe_losses(snapshot));
            let program = snapshot.local_program();
            snapshot.points.iter().for_each(|point| reading.add(point.series(&program).without_peer(), point));
            Ok(())
        })?;
        let log_is_off = (view == View::PerfLog && page.perflog == 0)
            .then(|| "PerfLog is off; 'ubdiag restart --perflog' on that host turns it on".into());
        reading.skipped = skipped.len();
        reading.notes =
            abridge(files::warn_if_full().into_iter().chain(log_is_off).chain(losses).chain(skipped).collect());
        Ok(reading)
    }

    /// Adds the totals of processes whose segments are gone.
    pub(crate) fn add_departed(&mut self, totals: HashMap<Series, Stats>) {
        totals.into_iter().for_each(|(series, stats)| self.add(series, &Point { stats, ..Point::default() }));
    }

    fn add(&mut self, series: Series, point: &Point) {
        // The agent may have opened the gate wider than this view asked for.
        if point.stats.counts.ticks() == 0 || u16::from(point.stats.level) > self.page.gate {
            return;
        }
        let merging = self.points.entry(series).and_modify(|(calls, _)| calls.open().merge(&point.stats));
        let (_, merged) = merging.or_insert_with(|| (Reported::packed(&point.stats), Point::default()));
        merged.defined_as = merged.defined_as.max(point.defined_as);
        merged.extremes.merge(point.extremes);
        point.log.iter().for_each(|&call| merged.log_call(call));
        for (&cpu, core) in point.cores.iter().filter(|(_, core)| core.counts.ticks() > 0) {
            merged.cores.entry(shown_core(&self.page, cpu)).or_default().merge(core);
        }
    }

    /// Rows come by program, in the order of their definitions. With PerfLog they are the points of its lines.
    pub fn report(&self, ShowRequest { view, selection }: &ShowRequest) -> ShowReport {
        let mut points: Vec<_> = self.points.iter().filter(|(series, _)| selection.admits(series)).collect();
        points.sort_unstable_by_key(|(series, (_, point))| (&series.program, point.defined_as, *series));
        let mut report = ShowReport { notes: self.notes.clone(), ..ShowReport::default() };
        let stats = &mut Stats::default();
        for (series, (calls, Point { extremes, cores, log, .. })) in points {
            calls.copy_to(stats);
            let row =
                |group, figures| PointRow { series: series.clone(), group, level: stats.level, figures, spread: None };
            if *view != View::PerfLog && !selection.admits_level(stats.level) {
                continue;
            } else if *view == View::PerCore {
                let cores = cores.iter().filter(|(core, _)| selection.admits_core(**core));
                report.points.extend(cores.map(|(&number, core)| row(Group::Core(number), core_figures(core, stats))));
                continue;
            }
            report.points.push(row(Group::All, stats.figures(extremes.min_ns, extremes.max_ns)));
            let mut calls: Vec<_> = log.iter().filter(|_| *view == View::PerfLog).collect();
            calls.sort_by_key(|call| call.wall_ns);
            let lines = calls[calls.len().saturating_sub(LOGGED_CALLS)..].iter().map(|call| log_line(series, call));
            report.log.extend(lines.filter(|line| {
                selection.admits_level(line.level) && selection.admits_core(shown_core(&self.page, line.cpu))
            }));
        }
        report
    }
}

pub(crate) fn processes(region: &Region) -> io::Result<ProcessReport> {
    let mut processes = Vec::new();
    let notes = for_each_segment(region, Detail::default(), |segment, snapshot| {
        processes.push(ProcessRow {
            pid: segment.outer_pid(snapshot.pid),
            program: snapshot.cluster_program().to_owned(),
            running: !segment.hold_if_dead()?,
            points: std::collections::HashSet::<_>::from_iter(snapshot.points.iter().map(|point| point.defined_as))
                .len() as u32,
            shared_bytes: snapshot.bytes,
            lost_calls: snapshot.lost_calls(),
        });
        Ok(())
    })?;
    processes.sort_by_key(|process| process.pid);
    Ok(ProcessReport { processes, notes: abridge(files::warn_if_full().into_iter().chain(notes).collect()) })
}

/// Returns a note for each segment that could not be used.
fn for_each_segment(
    region: &Region,
    detail: Detail,
    mut visit: impl FnMut(&SegmentFile, &mut Snapshot) -> io::Result<()>,
) -> io::Result<Vec<String>> {
    let (mut reader, mut notes) = (Reader::new(), Vec::new());
    for name in Listing::of(region)?.segments {
        let segment = SegmentFile::open(region, name);
        match segment.and_then(|segment| visit(&segment, reader.read_steadily(&segment.file, detail)?)) {
            Err(error) if error.kind() != ErrorKind::NotFound => notes.push(files::explain(region, name, &error)),
            _ => {}
        }
    }
    Ok(notes)
}

fn abridge(mut notes: Vec<String>) -> Vec<String> {
    if notes.len() > NOTES {
        let more = notes.drain(NOTES - 1..).count();
        notes.push(format!("{more} more notes like these are left out"));
    }
    notes
}

fn describe_losses(snapshot: &Snapshot) -> impl Iterator<Item = String> {
    let causes = [
        (Loss::NoSpace, "there was no room in /dev/shm, or under its limits on file size or address space".to_owned()),
        (Loss::TooManyPoints, format!("it has more than {MAX_POINTS} points")),
    ];
    causes.into_iter().filter(|&(loss, _)| snapshot.lost[loss as usize] > 0).map(|(loss, cause)| {
        let (program, calls) = (snapshot.local_program(), snapshot.lost[loss as usize]);
        format!("{program} (pid {}) could not record {calls} calls: {cause}", snapshot.pid)
    })
}

fn shown_core(page: &ControlPage, cpu: u16) -> u16 {
    u32::from(cpu).checked_rem(page.cores).map_or(cpu, |core| core as u16)
}

/// Histograms are not kept by core, so percentiles are known only for a point that ran on one.
fn core_figures(core: &Core, whole: &Stats) -> Figures {
    let Extremes { min_ns, max_ns } = core.extremes;
    if core.counts == whole.counts {
        return whole.figures(min_ns, max_ns);
    }
    // Extremes that do not span the mean are of part of the calls only.
    let avg_ns = core.counts.avg_ns();
    let are_whole = min_ns.is_some() && min_ns <= avg_ns && avg_ns <= max_ns;
    Figures::without_histogram(&core.counts, min_ns.filter(|_| are_whole), max_ns.filter(|_| are_whole))
}

fn log_line(series: &Series, call: &LoggedCall) -> LogLine {
    LogLine {
        series: series.clone(),
        wall_ns: call.wall_ns,
        pid: (call.thread >> 32) as u32,
        tid: call.thread as u32,
        cpu: call.tag.cpu().unwrap_or_default(),
        level: call.tag.level(),
        duration_ns: call.duration_ns,
    }
}
