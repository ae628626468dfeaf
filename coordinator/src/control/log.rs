//! Raft's log, vote and snapshot, in redb. Every write is durable on return.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use openraft::RaftLogReader;
use openraft::alias::{EntryOf, LogIdOf, SnapshotMetaOf, VoteOf};
use openraft::storage::{IOFlushed, LogState, RaftLogStorage};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use serde::Serialize;
use serde::de::DeserializeOwned;
use ubdiag_protocol::files::Format;

use super::{State, Types};

/// Each value carries this, so that damage and other versions are noticed wherever they are.
const FORMAT: Format = Format { magic: *b"ubdiagRF", version: 2 };
const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
const VALUES: TableDefinition<&str, &[u8]> = TableDefinition::new("values");
const CACHE_BYTES: usize = 4 << 20;

const VOTE: &str = "vote";
const COMMITTED: &str = "committed";
const PURGED: &str = "purged";
const SNAPSHOT: &str = "snapshot";

type StoredSnapshot = (SnapshotMetaOf<Types>, State);

#[derive(Clone)]
pub struct Log {
    database: Arc<Database>,
    path: Arc<PathBuf>,
}

type Fallible<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

impl Log {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let open = || -> Fallible<Database> {
            let database =
                Database::builder().set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).create(path)?;
            let transaction = database.begin_write()?;
            drop((transaction.open_table(ENTRIES)?, transaction.open_table(VALUES)?));
            transaction.commit()?;
            Ok(database)
        };
        let database =
            open().map_err(anyhow::Error::from_boxed).with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { database: Arc::new(database), path: Arc::new(path.to_owned()) })
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> io::Result<Option<T>> {
        self.explain(|| {
            let table = self.database.begin_read()?.open_table(VALUES)?;
            Ok(table.get(key)?.map(|bytes| FORMAT.decode(bytes.value())).transpose()?)
        })
    }

    async fn put(&self, key: &'static str, value: &impl Serialize) -> io::Result<()> {
        let bytes = FORMAT.encode(value);
        self.write(move |transaction| Ok(transaction.open_table(VALUES)?.insert(key, &*bytes).map(drop)?)).await
    }

    pub fn entries(&self, range: (Bound<u64>, Bound<u64>)) -> io::Result<Vec<EntryOf<Types>>> {
        self.explain(|| {
            let table = self.database.begin_read()?.open_table(ENTRIES)?;
            table.range(range)?.map(|entry| Ok(FORMAT.decode(entry?.1.value())?)).collect()
        })
    }

    pub fn committed(&self) -> io::Result<Option<LogIdOf<Types>>> {
        self.get(COMMITTED).map(Option::flatten)
    }

    pub fn snapshot(&self) -> io::Result<Option<StoredSnapshot>> {
        self.get(SNAPSHOT)
    }

    /// A snapshot that was being built while a newer one was installed must not replace it.
    pub async fn save_snapshot(&self, meta: &SnapshotMetaOf<Types>, state: &State) -> io::Result<()> {
        let (position, bytes) = (meta.last_log_id, FORMAT.encode(&(meta, state)));
        self.write(move |transaction| {
            let mut values = transaction.open_table(VALUES)?;
            let stored: Option<StoredSnapshot> =
                values.get(SNAPSHOT)?.map(|bytes| FORMAT.decode(bytes.value())).transpose()?;
            if stored.is_none_or(|(stored, _)| stored.last_log_id <= position) {
                values.insert(SNAPSHOT, &*bytes)?;
            }
            Ok(())
        })
        .await
    }

    async fn write(&self, change: impl FnOnce(&WriteTransaction) -> Fallible<()> + Send + 'static) -> io::Result<()> {
        let log = self.clone();
        let commit = move || {
            log.explain(|| {
                let mut transaction = log.database.begin_write()?;
                // Otherwise damage to the last commit reads as a torn write, and a vote is silently forgotten.
                transaction.set_two_phase_commit(true);
                change(&transaction)?;
                Ok(transaction.commit()?)
            })
        };
        tokio::task::spawn_blocking(commit).await?
    }

    fn explain<T>(&self, access: impl FnOnce() -> Fallible<T>) -> io::Result<T> {
        access().map_err(|error| io::Error::other(format!("{}: {error}", self.path.display())))
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        self.entries((range.start_bound().cloned(), range.end_bound().cloned()))
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.get(VOTE)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last: Option<EntryOf<Types>> = self.explain(|| {
            let table = self.database.begin_read()?.open_table(ENTRIES)?;
            Ok(table.last()?.map(|(_, bytes)| FORMAT.decode(bytes.value())).transpose()?)
        })?;
        let last_purged_log_id = self.get(PURGED)?;
        Ok(LogState { last_purged_log_id, last_log_id: last.map(|entry| entry.log_id).or(last_purged_log_id) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.put(VOTE, vote).await
    }

    /// A coordinator that restarts without a quorum must still know who is enrolled, and who is revoked.
    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.put(COMMITTED, &committed).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        self.committed()
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>> + Send>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let entries: Vec<_> = entries.into_iter().map(|entry| (entry.log_id.index(), FORMAT.encode(&entry))).collect();
        let insert_all = move |transaction: &WriteTransaction| {
            let mut table = transaction.open_table(ENTRIES)?;
            Ok(entries.iter().try_for_each(|(index, bytes)| table.insert(index, &**bytes).map(drop))?)
        };
        self.write(insert_all).await.inspect(|()| flushed.io_completed(Ok(())))
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let first = last.map_or(0, |last| last.index() + 1);
        self.write(move |transaction| Ok(transaction.open_table(ENTRIES)?.retain_in(first.., |_, _| false)?)).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.write(move |transaction| {
            transaction.open_table(VALUES)?.insert(PURGED, &*FORMAT.encode(&last))?;
            Ok(transaction.open_table(ENTRIES)?.retain_in(..=last.index(), |_, _| false)?)
        })
        .await
    }
}
