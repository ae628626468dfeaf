//! The batches that the agent has sealed, on disk, under a cap in bytes.
//!
//! A batch is written here before it is sent, and stays until the cap pushes it out. A coordinator says on connecting
//! which batches it has, and gets the rest. So there are no acknowledgements to lose.
//!
//! The spool also says what has been reported of each segment: the checkpoint has the ledgers as they stood when one
//! file began, and the batches from that file on complete them. Batches are not synced, since a crash of the host
//! takes the segments with it.

mod file;

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use ubdiag_protocol::batch::{Batch, Incarnation, NameSet, NamesId, Receipts};
use ubdiag_protocol::clock::SavedClock;
use ubdiag_protocol::files::{self, Format, FormatError};

use crate::perfpoint::ledger::{Ledgers, Origins};

const CHECKPOINT_FORMAT: Format = Format { magic: *b"ubdiagCK", version: 1 };
const CHECKPOINT: &str = "checkpoint";
/// A file is read whole, so it is kept small.
const LARGEST_FILE: u64 = 1 << 20;

/// A batch with all that is needed to send it or to book it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sealed {
    pub batch: Batch,
    /// For each part.
    pub names: Vec<Arc<NameSet>>,
    pub origins: Origins,
}

#[derive(Serialize, Deserialize)]
struct Checkpoint<L> {
    first_file: u64,
    last_second: Option<u64>,
    clock: Option<SavedClock>,
    ledgers: L,
}

/// What an earlier run left.
#[derive(Default)]
pub struct Recovered {
    /// `None` if it is not known what has been reported.
    pub ledgers: Option<Ledgers>,
    pub last_second: Option<u64>,
    pub clock: Option<SavedClock>,
}

#[derive(Clone, Default)]
struct Entry {
    bytes: u64,
    incarnation: Incarnation,
    sequences: Range<u64>,
}

/// The side of the spool that uplinks read.
#[derive(Clone)]
pub struct Backlog {
    directory: PathBuf,
    files: Arc<Mutex<BTreeMap<u64, Entry>>>,
}

pub struct Spool {
    backlog: Backlog,
    cap_bytes: u64,
    /// The file being written, and the names in it. `None` after a failure.
    open: Option<(u64, File, HashSet<NamesId>)>,
}

impl Backlog {
    /// The batches of the newest file that `held` lacks some of, which are then added to `held`.
    pub fn take_missing(&self, held: &mut Receipts) -> Option<Vec<Sealed>> {
        let is_missing = |(_, entry): &(&u64, &Entry)| !held.covers(entry.incarnation, &entry.sequences);
        let (number, entry) =
            self.files().iter().rev().find(is_missing).map(|(&number, entry)| (number, entry.clone()))?;
        let mut batches = std::fs::read(self.path(number)).map(|bytes| file::read(&bytes).0).unwrap_or_default();
        batches.retain(|Sealed { batch, .. }| {
            entry.sequences.contains(&batch.sequence) && !held.contains(batch.incarnation, batch.sequence)
        });
        held.insert(entry.incarnation, entry.sequences);
        Some(batches)
    }

    fn files(&self) -> MutexGuard<'_, BTreeMap<u64, Entry>> {
        self.files.lock()
    }

    fn path(&self, number: u64) -> PathBuf {
        self.directory.join(format!("{number:010}.batches"))
    }
}

impl Entry {
    fn add(&mut self, batch: &Batch) {
        let first = if self.sequences.is_empty() { batch.sequence } else { self.sequences.start };
        (self.incarnation, self.sequences) = (batch.incarnation, first..batch.sequence + 1);
    }
}

impl Spool {
    pub fn open(directory: &Path, cap_bytes: u64) -> Result<(Self, Recovered)> {
        files::create_private_directory(directory)?;
        let backlog = Backlog { directory: directory.to_owned(), files: Arc::default() };
        let checkpoint: Option<Checkpoint<Ledgers>> = match CHECKPOINT_FORMAT.load(&directory.join(CHECKPOINT)) {
            Err(error) if error.downcast_ref() == Some(&FormatError::Damaged) => {
                tracing::error!("{error:#}; calls made while the agent was not running are left out");
                None
            }
            loaded => loaded?,
        };
        let first_file = checkpoint.as_ref().map_or(u64::MAX, |checkpoint| checkpoint.first_file);
        let mut recovered =
            checkpoint.map_or_else(Recovered::default, |Checkpoint { last_second, clock, ledgers, .. }| Recovered {
                ledgers: Some(ledgers),
                last_second,
                clock,
            });
        for number in file_numbers(directory)? {
            let path = backlog.path(number);
            let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let (batches, outcome) = file::read(&bytes);
            match outcome {
                Err(FormatError::Damaged) => {
                    tracing::error!("{} is damaged; {} batches of it could be read", path.display(), batches.len());
                    // The lost batches may have been sent. To leave calls out is better than to repeat them.
                    recovered.ledgers.take_if(|_| number >= first_file);
                }
                outcome => outcome.with_context(|| format!("cannot read {}", path.display()))?,
            }
            let mut entry = Entry { bytes: bytes.len() as u64, ..Entry::default() };
            for Sealed { batch, origins, .. } in &batches {
                entry.add(batch);
                if let Some(ledgers) = recovered.ledgers.as_mut().filter(|_| number >= first_file) {
                    ledgers.replay(&batch.parts, origins);
                    recovered.last_second = Some(batch.second);
                }
            }
            backlog.files().insert(number, entry);
        }
        Ok((Self { backlog, cap_bytes, open: None }, recovered))
    }

    pub fn backlog(&self) -> Backlog {
        self.backlog.clone()
    }

    pub fn wants_new_file(&self) -> bool {
        let size = self.open.as_ref().and_then(|(number, ..)| Some(self.backlog.files().get(number)?.bytes));
        size.is_none_or(|size| size >= LARGEST_FILE.min(self.cap_bytes / 8))
    }

    /// Saves the ledgers, which must be those after the last batch, and begins a file.
    pub fn begin_file(&mut self, ledgers: &Ledgers, last_second: Option<u64>, clock: Option<SavedClock>) -> Result<()> {
        self.open = None;
        let number = self.backlog.files().last_key_value().map_or(0, |(last, _)| last + 1);
        let checkpoint = Checkpoint { first_file: number, last_second, clock, ledgers };
        files::replace(&self.backlog.directory.join(CHECKPOINT), &CHECKPOINT_FORMAT.encode(&checkpoint))?;
        let path = self.backlog.path(number);
        let file = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
        self.backlog.files().insert(number, Entry::default());
        self.open = Some((number, file, HashSet::new()));
        self.enforce_cap();
        Ok(())
    }

    /// After a failure the spool takes nothing more until it has begun a new file.
    pub fn append(&mut self, sealed: &Sealed) -> Result<()> {
        self.try_append(sealed).inspect_err(|_| self.open = None)
    }

    fn try_append(&mut self, sealed: &Sealed) -> Result<()> {
        let (number, file, known_names) = self.open.as_mut().context("no spool file is open")?;
        let is_first = self.backlog.files().get(number).is_none_or(|entry| entry.bytes == 0);
        let bytes = file::encode(sealed, known_names, is_first);
        file.write_all(&bytes).with_context(|| format!("cannot write {}", self.backlog.path(*number).display()))?;
        let mut files = self.backlog.files();
        let entry = files.entry(*number).or_default();
        entry.bytes += bytes.len() as u64;
        entry.add(&sealed.batch);
        Ok(())
    }

    /// Leaves room for the file just begun.
    fn enforce_cap(&self) {
        let mut files = self.backlog.files();
        let mut bytes =
            files.values().map(|entry| entry.bytes.max(4096)).sum::<u64>() + LARGEST_FILE.min(self.cap_bytes / 8);
        while bytes > self.cap_bytes
            && files.len() > 1
            && let Some((number, entry)) = files.pop_first()
        {
            bytes -= entry.bytes.max(4096);
            let _ = std::fs::remove_file(self.backlog.path(number));
        }
    }
}

fn file_numbers(directory: &Path) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.strip_suffix(".batches")?.parse::<u64>().ok()));
    }
    numbers.sort();
    Ok(numbers)
}

#[cfg(test)]
mod tests;
