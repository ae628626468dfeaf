//! What the nodes have reported, on disk, in ever coarser tiers under a cap in bytes.

mod block;
mod build;
mod catalog;
mod columns;
mod file;
mod recovery;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::watch;
use ubdiag_protocol::batch::Receipts;
use ubdiag_protocol::report::Window;

pub use block::{Attendance, Block, NodeInfo, Sections, Source};
pub use build::Accepted;
use catalog::TIERS;
pub use catalog::{Catalog, Plan};
use file::Draft;
pub use file::{FileId, ReadError, path_of};

/// What is kept of new data while the disk takes none.
const MEMORY_CAP: u64 = 256 << 20;
/// A roll-up of much late data is cut into files of about this size.
const LARGE_FILE: usize = 64 << 20;
/// Bounds what one node's restarts and outages can make the coordinator remember.
const RANGES_PER_NODE: usize = 1 << 16;

type ReceiptsByNode = HashMap<String, Receipts>;

pub struct History {
    directory: PathBuf,
    pub cap_bytes: u64,
    /// Held for each change of the files. Taken before `intake`.
    writer: Mutex<Writer>,
    intake: Mutex<Intake>,
    view: watch::Sender<View>,
    /// Counts the times that batches were lost after they had been accepted. Agents should then send them again.
    losses: watch::Sender<u64>,
}

/// What queries see. It does not change under them.
#[derive(Clone, Default)]
pub struct View {
    pub catalog: Arc<Catalog>,
    /// The seconds before this one have been sealed.
    pub sealed_until: u64,
    /// What is wrong with the disk, by kind.
    pub problems: BTreeMap<&'static str, String>,
}

struct Writer {
    next_file: FileId,
    buffer: Vec<u8>,
    /// Set while the disk takes nothing, if data has had to be dropped from memory.
    owes_resending: bool,
    downtime: Option<Window>,
}

#[derive(Default)]
struct Intake {
    /// The batches that are in a root or in `waiting`.
    held: ReceiptsByNode,
    waiting: Vec<Accepted>,
    /// By [`Timeliness`], the size of `waiting`.
    waiting_bytes: [usize; 2],
    /// History before this second has been dropped, and is not taken in again.
    dropped_until: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timeliness {
    Live,
    /// From a backlog.
    Late,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("this node's batches come from more than {RANGES_PER_NODE} separate runs")]
pub struct TooFragmented;

impl History {
    pub fn open(directory: &Path, cap_bytes: u64) -> Result<Self> {
        let recovery::Loaded { catalog, held, next_file, damage } = recovery::load(directory)?;
        let problems = damage.map(|problem| ("damage", problem)).into_iter().collect();
        Ok(Self {
            directory: directory.to_owned(),
            cap_bytes,
            writer: Mutex::new(Writer { next_file, buffer: Vec::new(), owes_resending: false, downtime: None }),
            intake: Mutex::new(Intake { held, ..Intake::default() }),
            view: watch::Sender::new(View { catalog: Arc::new(catalog), sealed_until: 0, problems }),
            losses: watch::Sender::new(0),
        })
    }

    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    /// Has every report say so.
    pub fn report_problem(&self, kind: &'static str, problem: String) {
        tracing::error!("{problem}");
        self.view.send_modify(|view| _ = view.problems.insert(kind, problem));
    }

    pub fn watch(&self) -> watch::Receiver<View> {
        self.view.subscribe()
    }

    pub fn losses(&self) -> watch::Receiver<u64> {
        self.losses.subscribe()
    }

    pub fn held(&self, node: &str) -> Receipts {
        self.intake.lock().held.get(node).cloned().unwrap_or_default()
    }

    /// Whether queries see all that has arrived of the seconds before `second`.
    pub fn has_sealed(&self, second: u64) -> bool {
        let Some(_no_seal_is_under_way) = self.writer.try_lock() else { return false };
        self.view.borrow().sealed_until >= second
            && self.intake.lock().waiting.iter().all(|batch| batch.second() >= second)
    }

    /// Changes when more may be due for [`roll_up`](Self::roll_up).
    pub fn roll_up_round(sealed_until: u64) -> u64 {
        sealed_until.saturating_sub(catalog::GRACE_SECONDS) / TIERS[1].seconds
    }

    pub fn waiting_bytes(&self, timeliness: Timeliness) -> usize {
        self.intake.lock().waiting_bytes[timeliness as usize]
    }

    /// A batch that is here already is ignored, so batches may be replayed in any order.
    pub fn accept(&self, batch: Accepted, timeliness: Timeliness) -> Result<(), TooFragmented> {
        let intake = &mut *self.intake.lock();
        if !intake.held.contains_key(&batch.node.name) {
            intake.held.insert(batch.node.name.clone(), Receipts::default());
        }
        let Some(held) = intake.held.get_mut(&batch.node.name) else { return Ok(()) };
        if batch.second() < intake.dropped_until || held.contains(batch.incarnation, batch.sequence) {
            return Ok(());
        }
        let extends_a_range =
            batch.sequence.checked_sub(1).is_some_and(|previous| held.contains(batch.incarnation, previous));
        if !extends_a_range && held.ranges().nth(RANGES_PER_NODE).is_some() {
            return Err(TooFragmented);
        }
        held.insert(batch.incarnation, batch.sequence..batch.sequence + 1);
        intake.waiting_bytes[timeliness as usize] += batch.bytes();
        intake.waiting.push(batch);
        Ok(())
    }

    /// Makes blocks of the batches before the second `until`, shows them to queries, and returns them.
    ///
    /// The file is not synced. If a crash takes it, its receipts go with it, and the agents send those batches again.
    pub fn seal(&self, until: u64) -> Vec<Arc<Block>> {
        let (mut writer, mut blocks) = (self.writer.lock(), Vec::new());
        writer
            .downtime
            .get_or_insert_with(|| Window { from: self.view().catalog.span().map_or(0, |span| span.to), to: until });
        let mut batches = {
            let intake = &mut *self.intake.lock();
            let due: Vec<_> = intake.waiting.extract_if(.., |batch| batch.second() < until).collect();
            intake.waiting_bytes = [intake.waiting.iter().map(Accepted::bytes).sum(), 0];
            due
        };
        if !batches.is_empty() {
            batches.sort_by_key(Accepted::second);
            let mut draft = Draft::new(std::mem::take(&mut writer.buffer));
            batches
                .chunk_by(|a, b| a.second() == b.second())
                .for_each(|batches| build::from_batches(&mut draft, batches));
            let written = draft.write(&self.directory, false);
            let file = written.and_then(|file| self.name(file, &writer));
            self.report_write(file.as_ref().err());
            if file.is_ok() && std::mem::take(&mut writer.owes_resending) {
                self.losses.send_modify(|losses| *losses += 1);
            }
            blocks = self.publish(&mut draft, file.ok(), &mut writer);
            writer.buffer = draft.bytes;
        }
        self.view.send_modify(|view| view.sealed_until = until);
        self.drop_old(&mut writer);
        blocks
    }

    /// Sums the blocks of each finished stretch into one of the next tier. `marks` are in order.
    pub fn roll_up(&self, marks: &[u64]) {
        for tier in 1..TIERS.len() {
            let View { catalog, sealed_until, .. } = self.view();
            let mut sets = catalog.due_for_roll_up(tier, sealed_until, marks).into_iter().peekable();
            while sets.peek().is_some() {
                let mut draft = Draft::new(Vec::new());
                while let Some(children) = sets.next_if(|_| draft.bytes.len() < LARGE_FILE) {
                    if let Err(error) = build::from_blocks(&mut draft, &children) {
                        self.set_aside(&error);
                        return;
                    }
                }
                if let Err(error) = self.commit_roll_up(&mut draft) {
                    return self.report_write(Some(&error));
                }
            }
        }
    }

    /// Runs `read`, and again without any file that it finds damaged.
    pub fn read<T>(&self, read: impl Fn(&View) -> Result<T, ReadError>) -> Result<T, ReadError> {
        loop {
            match read(&self.view()) {
                Err(error) if self.set_aside(&error) => {}
                outcome => return outcome,
            }
        }
    }

    /// Durably, since the finer blocks may be dropped as soon as this one exists.
    fn commit_roll_up(&self, draft: &mut Draft) -> std::io::Result<()> {
        let written = draft.write(&self.directory, true)?;
        let mut writer = self.writer.lock();
        let catalog = self.view().catalog;
        // A child that was lost meanwhile may be sent again, and must then not be counted here as well.
        if draft.indexes.iter().flat_map(|index| &index.children).all(|child| catalog.is_root(child)) {
            let file = self.name(written, &writer)?;
            let synced = std::fs::File::open(&self.directory).and_then(|directory| directory.sync_all());
            self.publish(draft, Some(file), &mut writer);
            self.drop_old(&mut writer);
            synced?;
        }
        Ok(())
    }

    fn name(&self, written: tempfile::NamedTempFile, writer: &Writer) -> std::io::Result<std::fs::File> {
        written.persist(path_of(&self.directory, writer.next_file)).map_err(|error| error.error)
    }

    fn publish(&self, draft: &mut Draft, file: Option<std::fs::File>, writer: &mut Writer) -> Vec<Arc<Block>> {
        let blocks = draft.finish(&self.directory, writer.next_file, file);
        writer.next_file += 1;
        self.view.send_modify(|view| {
            blocks.iter().for_each(|block| Arc::make_mut(&mut view.catalog).insert(block.clone(), false))
        });
        blocks
    }

    fn drop_old(&self, writer: &mut Writer) {
        let View { catalog, sealed_until, .. } = self.view();
        let files =
            catalog.due_for_dropping(sealed_until, writer.downtime.unwrap_or_default(), self.cap_bytes, MEMORY_CAP);
        drop(catalog);
        for file in files {
            let mut roots = Vec::new();
            self.view.send_modify(|view| roots = Arc::make_mut(&mut view.catalog).remove_file(file.id));
            for root in roots {
                let (receipts, intake) = (root.receipts().unwrap_or_default(), &mut *self.intake.lock());
                for ((node, _), receipts) in root.index.nodes.iter().zip(receipts) {
                    let Some(held) = intake.held.get_mut(&node.name) else { continue };
                    receipts.ranges().for_each(|(incarnation, sequences)| held.remove(incarnation, sequences));
                    if held.ranges().next().is_none() {
                        intake.held.remove(&node.name);
                    }
                }
                if file.is_on_disk() {
                    intake.dropped_until = intake.dropped_until.max(root.index.window.to);
                } else {
                    writer.owes_resending = true;
                }
            }
            let _ = std::fs::remove_file(&file.path);
        }
    }

    /// Takes a damaged file out of use. False if `error` is of another kind.
    fn set_aside(&self, error: &ReadError) -> bool {
        if !error.is_damage() {
            tracing::error!("{error}");
            return false;
        }
        let _writer = self.writer.lock();
        let catalog = self.view().catalog;
        if catalog.files().any(|file| file.id == error.id) {
            let blocks = catalog.blocks().filter(|block| block.id.0 != error.id).cloned().collect();
            let problem = recovery::set_aside(&self.directory, error);
            let (catalog, mut held, _) = recovery::assemble(&self.directory, blocks);
            let mut intake = self.intake.lock();
            for batch in &intake.waiting {
                held.entry(batch.node.name.clone())
                    .or_default()
                    .insert(batch.incarnation, batch.sequence..batch.sequence + 1);
            }
            intake.held = held;
            self.view.send_modify(|view| {
                view.catalog = Arc::new(catalog);
                view.problems.insert("damage", problem);
            });
            self.losses.send_modify(|losses| *losses += 1);
        }
        true
    }

    fn report_write(&self, error: Option<&std::io::Error>) {
        self.view.send_if_modified(|view| {
            let Some(error) = error else { return view.problems.remove("write").is_some() };
            let problem = format!(
                "cannot write history in {}: {error}; new data is kept in memory for now",
                self.directory.display()
            );
            if !view.problems.contains_key("write") {
                tracing::error!("{problem}");
            }
            view.problems.insert("write", problem).is_none()
        });
    }
}

#[cfg(test)]
mod tests;
