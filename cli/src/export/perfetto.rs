//! Timelines and requests as Chrome trace JSON, which Perfetto opens. A thread has a track for its states and one for its stages.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Value, json};
use ubdiag_protocol::report::{Activity, ThreadState, Timeline, TraceReport};

use crate::render::requests::{end_ns, id_text, outcome_name, stage_name};
use crate::render::timeline::waker_text;
use crate::render::to_json;

/// Above any thread id. A track's number is its thread's, plus this for each further track.
const TRACK_STEP: u32 = 1 << 22;
const MOST_TRACKS: usize = 64;

/// Slices on one track must nest. It holds, for each track, the ends of those that are open.
#[derive(Default)]
struct Tracks(Vec<Vec<u64>>);

impl Tracks {
    /// Slices must come by their start, and of equal starts the longer first.
    fn place(&mut self, start_ns: u64, end_ns: u64) -> usize {
        self.0.iter_mut().for_each(|open| open.retain(|&end| end > start_ns));
        let track = self.0.iter().position(|open| open.last().is_none_or(|&end| end >= end_ns)).unwrap_or(self.0.len());
        self.0.resize(self.0.len().max(track + 1), Vec::new());
        self.0[track].push(end_ns);
        track
    }
}

pub fn write(timelines: &[Timeline], path: &Path) -> io::Result<()> {
    let (mut file, mut separator) = (BufWriter::new(File::create(path)?), "");
    file.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut put = |event: Value| {
        file.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
        serde_json::to_writer(&mut file, &event).map_err(io::Error::from)
    };
    timelines.iter().try_for_each(|timeline| events(timeline, &mut put))?;
    file.write_all(b"]}\n")?;
    file.flush()
}

fn events(timeline: &Timeline, put: &mut impl FnMut(Value) -> io::Result<()>) -> io::Result<()> {
    let threads: HashMap<_, _> = timeline.threads.iter().map(|thread| (thread.tid, thread)).collect();
    let waits: HashMap<_, _> = timeline.waits.iter().map(|wait| ((wait.tid, wait.start_ns), wait)).collect();
    put(
        json!({ "ph": "M", "name": "process_name", "pid": timeline.process.pid, "args": { "name": timeline.process.program } }),
    )?;
    let mut intervals = Vec::from_iter(&timeline.intervals);
    intervals.sort_by_key(|interval| (interval.tid, interval.start_ns, std::cmp::Reverse(interval.duration_ns)));
    for intervals in intervals.chunk_by(|a, b| a.tid == b.tid) {
        let Some(thread) = threads.get(&intervals[0].tid) else { continue };
        let (mut tracks, mut is_named) = (Tracks::default(), [false; MOST_TRACKS + 1]);
        for interval in intervals {
            let (category, name, track) = match interval.activity {
                Activity::State(state) => ("state", state_name(state), 1),
                Activity::Stage(stage) => {
                    let track = tracks.place(interval.start_ns, interval.start_ns.saturating_add(interval.duration_ns));
                    (
                        "stage",
                        timeline.stages.get(stage as usize).map_or("", String::as_str),
                        if track == 0 { 0 } else { MOST_TRACKS.min(track + 1) },
                    )
                }
            };
            let (pid, tid) = (thread.pid, thread.tid.wrapping_add(track as u32 * TRACK_STEP));
            if !std::mem::replace(&mut is_named[track], true) {
                let name = format!(
                    "{}{}",
                    thread.name,
                    [String::new(), format!(" {}: state", thread.tid)]
                        .get(track)
                        .unwrap_or(&format!(" {}: more stages", thread.tid))
                );
                put(json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": { "name": name } }))?;
                put(
                    json!({ "ph": "M", "name": "thread_sort_index", "pid": pid, "tid": tid, "args": { "sort_index": u64::from(thread.tid) * 128 + track as u64 } }),
                )?;
            }
            let (start, length) = (interval.start_ns as f64 / 1e3, interval.duration_ns as f64 / 1e3);
            let mut event =
                json!({ "ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": start, "dur": length });
            if let Some(wait) = waits
                .get(&(interval.tid, interval.start_ns))
                .filter(|_| interval.activity == Activity::State(ThreadState::Blocked))
            {
                event["args"] = json!({ "stack": timeline.frames.names(&wait.stack), "end": waker_text(&wait.waker) });
            }
            put(event)?;
        }
    }
    Ok(())
}

fn state_name(state: ThreadState) -> &'static str {
    ["Running", "Runnable (preempted)", "Runnable (woken)", "Blocked"][state as usize]
}

/// A request. Its parallel stages get tracks of their own.
pub fn of_request(report: &TraceReport) -> String {
    let mut stages = Vec::from_iter(report.traces.iter().flat_map(|trace| &trace.stages));
    stages.sort_by_key(|stage| (&stage.node, stage.pid, stage.start_ns, std::cmp::Reverse(stage.duration_ns)));
    let (origin_ns, mut events) = (stages.iter().map(|stage| stage.start_ns).min().unwrap_or(0), Vec::new());
    for (process, stages) in (1..).zip(stages.chunk_by(|a, b| (&a.node, a.pid) == (&b.node, b.pid))) {
        let name = format!("{} {} (pid {})", stages[0].node, stages[0].series.program, stages[0].pid);
        events.push(json!({ "ph": "M", "name": "process_name", "pid": process, "args": { "name": name } }));
        let mut tracks = Tracks::default();
        for stage in stages {
            let track = tracks.place(stage.start_ns, end_ns(stage));
            events.push(json!({
                "ph": "X", "name": stage_name(&stage.series), "pid": process, "tid": process * 1000 + track,
                "ts": (stage.start_ns - origin_ns) as f64 / 1e3, "dur": stage.duration_ns as f64 / 1e3,
                "args": { "request": id_text(report.id), "outcome": outcome_name(stage.outcome), "clock_bound_ns": stage.clock_bound_ns, "network_ns": stage.network_ns },
            }));
        }
    }
    to_json(&json!({ "displayTimeUnit": "ns", "traceEvents": events }))
}
