//! Reports on this host's segments, for `show` here or from afar.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};

use ubdiag::layout::control::ControlPage;
use ubdiag::layout::region::Region;
use ubdiag::layout::segment::{Loss, MAX_POINTS};
use ubdiag_protocol::report::{
    Group, LogLine, PointRow, ProcessReport, ProcessRow, Series, ShowReport, ShowRequest, View,
};
use ubdiag_protocol::summary::{Figures, Stats};

use super::baseline::Baseline;
use super::files::{self, Listing, SegmentFile};
use super::reader::{Detail, Reader};
use super::snapshot::{Core, Extremes, LOGGED_CALLS, LoggedCall, Point, Snapshot};

/// Notes beyond these are counted.
const NOTES: usize = 20;

/// `departed` are the totals of processes whose segments are gone.
pub fn report(
    region: &Region,
    page: &ControlPage,
    request: &ShowRequest,
    departed: impl IntoIterator<Item = (Series, Stats)>,
) -> io::Result<ShowReport> {
    let mut merged = Merged { page, request, order: HashMap::new(), points: Vec::new() };
    let mut losses = Vec::new();
    let detail = Detail { view: request.view, epoch: Some(page.epoch()) };
    let mut notes = for_each_segment(region, detail, |segment, snapshot| {
        if let Some(baseline) = Baseline::load(region, segment.name, page)? {
            baseline.subtract_from(snapshot, page)?;
        }
        losses.extend(describe_losses(snapshot));
        let program = snapshot.local_program();
        snapshot.points.iter().for_each(|point| merged.add(point.series(&program), point));
        Ok(())
    })?;
    for (series, stats) in departed {
        merged.add(series, &Point { stats, ..Point::default() });
    }
    notes.extend(losses);
    if request.view == View::PerfLog && page.perflog == 0 {
        notes.push("PerfLog is off; 'ubdiag restart --perflog' turns it on".into());
    }
    Ok(ShowReport { notes: abridge(notes), ..merged.finish() })
}

pub fn processes(region: &Region) -> io::Result<ProcessReport> {
    let mut processes = Vec::new();
    let notes = for_each_segment(region, Detail::default(), |segment, snapshot| {
        processes.push(ProcessRow {
            pid: snapshot.pid,
            program: snapshot.cluster_program().to_owned(),
            running: !segment.hold_if_dead()?,
            points: snapshot.points.len() as u32,
            shared_bytes: snapshot.bytes,
            lost_calls: snapshot.lost_calls(),
        });
        Ok(())
    })?;
    processes.sort_by_key(|process| process.pid);
    Ok(ProcessReport { processes, notes: abridge(notes) })
}

/// Returns a note for each segment that could not be used.
fn for_each_segment(
    region: &Region,
    detail: Detail,
    mut visit: impl FnMut(&SegmentFile, &mut Snapshot) -> io::Result<()>,
) -> io::Result<Vec<String>> {
    let (mut reader, mut notes) = (Reader::new(), Vec::from_iter(files::warn_if_full()));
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

/// The points of all processes, merged by name, in the order in which they were first met.
struct Merged<'a> {
    page: &'a ControlPage,
    request: &'a ShowRequest,
    order: HashMap<Series, usize>,
    points: Vec<MergedPoint>,
}

#[derive(Default)]
struct MergedPoint {
    stats: Stats,
    extremes: Extremes,
    cores: BTreeMap<u16, Core>,
    log: Vec<LoggedCall>,
}

impl Merged<'_> {
    fn add(&mut self, series: Series, point: &Point) {
        let (selection, level) = (&self.request.selection, point.stats.level);
        // The agent may have opened the gate wider than this view asked for.
        let passes_gate = u16::from(level) <= self.page.gate;
        if point.stats.counts.ticks() == 0 || !passes_gate || !selection.admits(&series) {
            return;
        }
        let place = *self.order.entry(series).or_insert(self.points.len());
        if place == self.points.len() {
            self.points.push(MergedPoint::default());
        }
        let merged = &mut self.points[place];
        merged.stats.merge(&point.stats);
        merged.extremes.merge(point.extremes);
        merged.log.extend(&point.log);
        for (&cpu, core) in point.cores.iter().filter(|(_, core)| core.counts.ticks() > 0) {
            merged.cores.entry(shown_core(self.page, cpu)).or_default().merge(core);
        }
    }

    fn finish(mut self) -> ShowReport {
        let mut order: Vec<_> = self.order.into_iter().collect();
        order.sort_by(|(a, a_place), (b, b_place)| (&a.program, a_place).cmp(&(&b.program, b_place)));
        let (mut report, selection) = (ShowReport::default(), &self.request.selection);
        for (series, place) in order {
            let MergedPoint { stats, extremes, cores, mut log } = std::mem::take(&mut self.points[place]);
            let row = |group, figures| PointRow { series: series.clone(), group, level: stats.level, figures, spread: None };
            match self.request.view {
                View::Summary | View::PerCore if !selection.admits_level(stats.level) => {}
                View::Summary => report.points.push(row(Group::All, stats.figures(extremes.min_ns, extremes.max_ns))),
                View::PerCore => {
                    let cores = cores.iter().filter(|(core, _)| selection.admits_core(**core));
                    report.points.extend(cores.map(|(&number, core)| row(Group::Core(number), core_figures(core, &stats))));
                }
                View::PerfLog => {
                    log.sort_by_key(|call| call.wall_ns);
                    let lines = log[log.len().saturating_sub(LOGGED_CALLS)..].iter().map(|call| log_line(&series, call));
                    let is_selected = |line: &LogLine| selection.admits_level(line.level) && selection.admits_core(shown_core(self.page, line.cpu));
                    report.log.extend(lines.filter(is_selected));
                }
            }
        }
        report
    }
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
