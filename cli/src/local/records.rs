//! The records of `ubdiag history`: one for each `show`.
//!
//! The newest is `history.bin`. Older ones are `history.N.bin`, so adding one rewrites none.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use ubdiag_protocol::files::{self, Format};
use ubdiag_protocol::report::PointRow;
use ubdiag_protocol::summary::Figures;

use crate::config::Config;
use crate::render;

const FORMAT: Format = Format { magic: *b"ubdiagLH", version: 1 };
const NEWEST: &str = "history.bin";

#[derive(Serialize, Deserialize)]
struct Record<Rows> {
    timestamp_ns: u64,
    /// Totals begin anew with each view.
    view: u64,
    totals: Rows,
    /// For each row, its Good, Bad and Not calls and its total in the record before.
    before: Vec<([u64; 3], u128)>,
}

pub struct Store {
    directory: PathBuf,
    _lock: File,
}

impl Store {
    pub fn open(config: &Config) -> Result<Self> {
        let uid = rustix::process::geteuid().as_raw();
        let mut personal = config.data_dir.components().as_path().as_os_str().to_owned();
        personal.push(format!("-uid-{uid}"));
        let directory = match PathBuf::from(personal) {
            personal if config.is_region_private => {
                claim(&personal, uid).and_then(|_| claim(&personal.join(config.region.name()), uid))?
            }
            personal => claim(&config.data_dir, uid).or_else(|error| claim(&personal, uid).or(Err(error)))?,
        };
        let lock = File::open(&directory)?;
        lock.lock()?;
        Ok(Self { directory, _lock: lock })
    }

    pub fn add(&self, view: u64, totals: &[PointRow], kept: u32) -> Result<()> {
        let newest = self.directory.join(NEWEST);
        let previous =
            FORMAT.load::<Record<Vec<PointRow>>>(&newest).ok().flatten().filter(|record| record.view == view);
        let earlier: HashMap<_, _> =
            previous.iter().flat_map(|record| &record.totals).map(|row| (&row.series, &row.figures)).collect();
        let sums = |figures: &&Figures| ([figures.good, figures.bad, figures.not], figures.total_ns);
        let before = totals.iter().map(|row| earlier.get(&row.series).map(sums).unwrap_or_default()).collect();
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(&FORMAT.encode(&Record { timestamp_ns: ubdiag::raw::monotonic_ns(), view, totals, before }))?;
        let mut older = self.older()?;
        let next = older.last().map_or(0, |last| last + 1);
        if std::fs::rename(&newest, self.path_of(next)).is_ok() {
            older.push(next);
        }
        file.persist(&newest)?;
        older
            .iter()
            .rev()
            .skip(kept as usize - 1)
            .try_for_each(|&number| Ok(std::fs::remove_file(self.path_of(number))?))
    }

    /// Each record's time and rows. Counts and totals are the changes since the record before.
    pub fn newest_first(&self) -> Result<Vec<(u64, Vec<PointRow>)>> {
        let load = |path: PathBuf| {
            FORMAT.load(&path).inspect_err(|error| render::warn(&format!("warning: {error:#}"))).ok().flatten()
        };
        Ok(self.paths()?.filter_map(load).map(changes).collect())
    }

    pub fn clear(&self) -> Result<()> {
        self.paths()?.filter(|path| path.exists()).try_for_each(|path| Ok(std::fs::remove_file(path)?))
    }

    fn paths(&self) -> Result<impl Iterator<Item = PathBuf>> {
        Ok([self.directory.join(NEWEST)]
            .into_iter()
            .chain(self.older()?.into_iter().rev().map(|number| self.path_of(number))))
    }

    fn path_of(&self, number: u64) -> PathBuf {
        self.directory.join(format!("history.{number}.bin"))
    }

    fn older(&self) -> Result<Vec<u64>> {
        let number = |name: &str| name.strip_prefix("history.")?.strip_suffix(".bin")?.parse().ok();
        let mut numbers: Vec<u64> = std::fs::read_dir(&self.directory)?
            .flatten()
            .filter_map(|entry| number(entry.file_name().to_str()?))
            .collect();
        numbers.sort();
        Ok(numbers)
    }
}

/// The default is in /tmp, where another user may have put a directory or a link first.
fn claim(directory: &Path, uid: u32) -> Result<PathBuf> {
    let directory = directory.components().as_path();
    files::create_private_directory(directory)?;
    let (link, target) = std::fs::symlink_metadata(directory)
        .and_then(|link| Ok((link, directory.metadata()?)))
        .with_context(|| directory.display().to_string())?;
    if ![0, uid].contains(&link.uid()) || target.uid() != uid {
        bail!("{} belongs to another user; choose another with --data-dir", directory.display());
    }
    Ok(directory.to_owned())
}

fn changes(Record { timestamp_ns, mut totals, before, .. }: Record<Vec<PointRow>>) -> (u64, Vec<PointRow>) {
    for (PointRow { figures, .. }, (counts, total_ns)) in totals.iter_mut().zip(before) {
        let [good, bad, not] = [(figures.good, counts[0]), (figures.bad, counts[1]), (figures.not, counts[2])]
            .map(|(now, then)| now.saturating_sub(then));
        let sums = ubdiag_protocol::summary::Counts {
            timed: good + bad,
            bad,
            abandoned: not,
            total_ns: figures.total_ns.saturating_sub(total_ns),
        };
        *figures = Figures {
            percentiles_ns: figures.percentiles_ns,
            ..Figures::without_histogram(&sums, figures.min_ns, figures.max_ns)
        };
    }
    totals.retain(|row| row.figures.ticks > 0);
    (timestamp_ns, totals)
}
