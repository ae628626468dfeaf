//! What the agents have said about their processes.
//!
//! A process's samples are thinned as they age, so that each is at most a sixth of its age from the next: 30 days are
//! about a hundred. They are kept in memory, and saved now and then.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use ubdiag_protocol::files::{self, Format};
use ubdiag_protocol::report::{Counters, WatchedRow, Window};
use ubdiag_protocol::vitals::{
    Ceiling, HolderName, Levels, MOST_HOLDERS, MOST_PROCESSES, MOST_RULES, ProcessVitals, RuleStatus, Vitals,
};

const FILE: (&str, Format) = ("vitals", Format { magic: *b"ubdiagVT", version: 2 });
const THINNING: u64 = 6;
const KEPT_SECONDS: u64 = 30 * 86_400;
/// Of each node's processes that have exited, the latest are kept: one of them may be the one that ran out of memory.
const MOST_EXITED: usize = 8;
/// Running, in the whole cluster.
const MOST_TRACKS: usize = 40_000;
const MOST_NAME_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Store(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    nodes: BTreeMap<String, Arc<Node>>,
    tracks: usize,
    /// Nodes with the same programs share one copy.
    names: HashSet<Arc<HolderName>>,
    name_bytes: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Node {
    pub tracks: Vec<Track>,
    pub rules: Vec<RuleStatus>,
    /// Processes that the node or this coordinator had no room for.
    pub unwatched: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Track {
    pub pid: u32,
    life: u32,
    pub program: String,
    pub build: Option<u64>,
    pub ceiling: Option<Ceiling>,
    pub has_exited: bool,
    /// Of the holders in the last sample.
    pub names: HashMap<u32, Arc<HolderName>>,
    /// Never empty.
    pub samples: Vec<Sample>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sample {
    pub second: u64,
    pub levels: Levels,
    pub holders: Box<[(u32, u64)]>,
    counters: Option<Counters>,
}

impl Store {
    pub fn take(&self, name: &str, mut vitals: Vitals, now: u64) {
        let mut contents = self.0.lock();
        let (name, mut shared) = contents.nodes.remove_entry(name).unwrap_or_else(|| (name.to_owned(), Arc::default()));
        let node = Arc::make_mut(&mut shared);
        vitals.rules.truncate(MOST_RULES);
        (node.rules, node.unwatched) = (vitals.rules, vitals.unwatched);
        contents.tracks -= node.running();
        node.tracks.iter_mut().for_each(|track| track.has_exited = true);
        for process in vitals.processes.into_iter().take(MOST_PROCESSES) {
            let mut place = node.tracks.iter().position(|track| (track.pid, track.life) == (process.pid, process.life));
            if place.is_none() && contents.tracks + node.running() < MOST_TRACKS {
                place = Some(node.tracks.len());
                node.tracks.push(Track::new(&process));
            }
            match place {
                Some(place) => node.tracks[place].add(process, now, &mut contents),
                None => node.unwatched = node.unwatched.saturating_add(1),
            }
        }
        // The longest lived go last, so that a run of short ones does not push out a service.
        node.tracks.sort_by_key(|track| {
            (track.has_exited, std::cmp::Reverse(2 * track.last().second - track.samples[0].second))
        });
        node.tracks.truncate(node.tracks.partition_point(|track| !track.has_exited) + MOST_EXITED);
        contents.tracks += node.running();
        contents.nodes.insert(name, shared);
    }

    pub fn nodes(&self) -> BTreeMap<String, Arc<Node>> {
        self.0.lock().nodes.clone()
    }

    pub fn watched(&self, name: &str, window: Window) -> Vec<WatchedRow> {
        let node = self.0.lock().nodes.get(name).cloned().unwrap_or_default();
        let row = |track: &Track| WatchedRow {
            pid: track.pid,
            program: track.program.clone(),
            levels: track.last().levels,
            counters: track.counters(window),
            samples: track.within(window).iter().map(|sample| (sample.second, sample.levels)).collect(),
            holders: track
                .last()
                .holders
                .iter()
                .filter_map(|(id, bytes)| Some((track.names.get(id)?.clone(), *bytes)))
                .collect(),
        };
        node.tracks.iter().filter(|track| !track.has_exited).map(row).collect()
    }

    pub fn load(&self, directory: &Path) -> Result<()> {
        let (mut nodes, mut contents): (BTreeMap<String, Node>, _) =
            (FILE.1.load(&directory.join(FILE.0))?.unwrap_or_default(), self.0.lock());
        for track in nodes.values_mut().flat_map(|node| &mut node.tracks) {
            track.names = track.names.drain().filter_map(|(id, name)| Some((id, contents.share(name)?))).collect();
            contents.tracks += usize::from(!track.has_exited);
        }
        contents.nodes = nodes.into_iter().map(|(name, node)| (name, Arc::new(node))).collect();
        Ok(())
    }

    /// Also forgets the nodes that are no longer enrolled, and what is too old.
    pub fn save(&self, directory: &Path, is_enrolled: impl Fn(&str) -> bool, now: u64) -> Result<()> {
        {
            let mut contents = self.0.lock();
            contents.nodes.retain(|name, node| {
                Arc::make_mut(node).tracks.retain(|track| track.last().second + KEPT_SECONDS > now);
                is_enrolled(name)
            });
            contents.tracks = contents.nodes.values().map(|node| node.running()).sum();
            contents.names.retain(|name| Arc::strong_count(name) > 1);
            contents.name_bytes = contents.names.iter().map(|name| name.bytes()).sum();
        }
        files::replace(&directory.join(FILE.0), &FILE.1.encode(&self.nodes()))
    }
}

impl Node {
    fn running(&self) -> usize {
        self.tracks.iter().filter(|track| !track.has_exited).count()
    }
}

impl Contents {
    fn share(&mut self, name: Arc<HolderName>) -> Option<Arc<HolderName>> {
        if !self.names.contains(&name) && name.bytes() <= HolderName::MOST_BYTES && self.name_bytes < MOST_NAME_BYTES {
            self.name_bytes += name.bytes();
            self.names.insert(name.clone());
        }
        self.names.get(&name).cloned()
    }
}

impl Track {
    fn new(&ProcessVitals { pid, life, build, .. }: &ProcessVitals) -> Self {
        Self {
            pid,
            life,
            build,
            program: String::new(),
            ceiling: None,
            has_exited: false,
            names: HashMap::new(),
            samples: Vec::new(),
        }
    }

    pub fn last(&self) -> &Sample {
        &self.samples[self.samples.len() - 1]
    }

    pub fn within(&self, window: Window) -> &[Sample] {
        let place = |second| self.samples.partition_point(|sample| sample.second < second);
        &self.samples[place(window.from)..place(window.to).max(place(window.from))]
    }

    /// The part of `window` in which it is known to have run.
    pub fn life_in(&self, window: Window) -> Option<Window> {
        let life = Window { from: self.samples[0].second.max(window.from), to: self.last().second.min(window.to) };
        (life.from <= life.to).then_some(life)
    }

    /// From the first sample in the window to the last, without the stretches in which the counting began anew.
    pub fn counters(&self, window: Window) -> Option<Counters> {
        let all = Vec::from_iter(self.within(window).iter().filter_map(|sample| sample.counters.as_ref()));
        let runs = all.chunk_by(|a, b| a.elapsed_ns <= b.elapsed_ns && a.levels.len() == b.levels.len());
        let changes = runs.map(|run| run[run.len() - 1].since(run[0])).filter(|change| change.elapsed_ns > 0);
        changes.reduce(|earlier, later| later.then(&earlier))
    }

    fn add(&mut self, mut process: ProcessVitals, now: u64, contents: &mut Contents) {
        process.program.truncate(process.program.floor_char_boundary(255));
        process.holders.truncate(MOST_HOLDERS);
        let counters = process.counters.filter(|counters| counters.levels.len() <= 8);
        (self.program, self.ceiling, self.has_exited) = (process.program, process.ceiling, false);
        let holders: Box<[_]> = process.holders.iter().map(|holder| (holder.id, holder.bytes)).collect();
        self.names.retain(|known, _| holders.iter().any(|(id, _)| id == known));
        self.names
            .extend(process.holders.into_iter().filter_map(|holder| Some((holder.id, contents.share(holder.name?)?))));
        self.samples.retain(|sample| sample.second < now && sample.second + KEPT_SECONDS > now);
        self.samples.push(Sample { second: now, levels: process.levels, holders, counters });
        let is_dense = |three: &[Sample]| (three[2].second - three[0].second) * THINNING <= now - three[2].second;
        if let Some(place) = self.samples.windows(3).position(is_dense) {
            self.samples.remove(place + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_of_samples_stays_small_keeps_its_ends_and_survives_a_restart() {
        let (store, directory, week) = (Store::default(), tempfile::tempdir().unwrap(), 7 * 86_400);
        for second in (0..=week).step_by(10) {
            store.take("n", Vitals { processes: vec![ProcessVitals::default()], ..Vitals::default() }, second);
        }
        store.save(directory.path(), |_| true, week).unwrap();
        let loaded = Store::default();
        loaded.load(directory.path()).unwrap();
        let seconds = Vec::from_iter(loaded.nodes()["n"].tracks[0].samples.iter().map(|sample| sample.second));
        assert!(seconds.len() < 130 && (seconds[0], seconds[seconds.len() - 1]) == (0, week), "{seconds:?}");
        assert!(seconds.windows(2).all(|pair| pair[1] - pair[0] <= ((week - pair[1]) / THINNING).max(10)));
    }
}
