use std::io;

use openraft::alias::EntryOf;
use openraft::entry::RaftEntry;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::log::{ApplicationStoreBuilder, ApplicationSuite, StoreBuilder, Suite};
use openraft::testing::log_id;
use openraft::{EntryPayload, RaftLogReader, RaftSnapshotBuilder, StorageError, Vote};
use tempfile::TempDir;

use super::*;

fn open(path: &Path) -> (Log, Machine) {
    let log = Log::open(path).unwrap();
    (log.clone(), Machine::open(log, watch::Sender::default()).unwrap())
}

fn entry(index: u64, command: Command) -> EntryOf<Types> {
    RaftEntry::new(log_id::<Types>(1, 1, index), EntryPayload::Normal(command))
}

fn mark(index: u64) -> EntryOf<Types> {
    entry(index, Command::Mark { name: format!("m{index}"), second: index })
}

struct Builder;

impl StoreBuilder<Types, Log, Machine, TempDir> for Builder {
    async fn build(&self) -> Result<(TempDir, Log, Machine), StorageError<Types>> {
        let directory = tempfile::tempdir().unwrap();
        let (log, machine) = open(&directory.path().join("control"));
        Ok((directory, log, machine))
    }
}

impl ApplicationStoreBuilder<Types, Log, Machine, TempDir> for Builder {
    type State = Vec<String>;

    fn entries(&self) -> Vec<EntryOf<Types>> {
        vec![mark(0), mark(1), entry(2, Command::Revoke { name: "x".into() }), mark(3), mark(4)]
    }

    fn expected_responses(&self) -> Vec<Outcome> {
        vec![Ok(()), Ok(()), Err("nobody named \"x\" is enrolled".into()), Ok(()), Ok(())]
    }

    fn expected_state(&self) -> Vec<String> {
        ["m0", "m1", "m3", "m4"].map(String::from).into()
    }

    async fn read_state(&self, machine: &mut Machine) -> io::Result<Vec<String>> {
        Ok(machine.state().marks.keys().cloned().collect())
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suites() {
    Suite::test_all(Builder).await.unwrap();
    ApplicationSuite::test_all(&Builder).await.unwrap();
}

/// Writes, in the way that Raft does, until it is killed. It says each index once that is durable.
async fn write_until_killed(path: &Path) {
    let (mut log, mut machine) = open(path);
    let applied = machine.applied_state().await.unwrap().0.map_or(1, |id| id.index() + 1);
    let written = log.get_log_state().await.unwrap().last_log_id.map_or(0, |id| id.index());
    for index in applied.. {
        if index > written {
            log.save_vote(&Vote::new(index, 1)).await.unwrap();
            log.blocking_append([mark(index)]).await.unwrap();
            log.save_committed(Some(mark(index).log_id)).await.unwrap();
            println!("durable {index}");
        }
        machine.apply(futures_util::stream::iter([Ok((mark(index), None))])).await.unwrap();
        if index % 5 == 0 && index > written {
            machine.build_snapshot().await.unwrap();
            log.purge(mark(index - 2).log_id).await.unwrap();
        }
    }
}

#[tokio::test]
async fn what_was_acknowledged_survives_kill_9_at_any_moment() {
    const VARIABLE: &str = "UBDIAG_TEST_DATABASE";
    if let Some(path) = std::env::var_os(VARIABLE) {
        return write_until_killed(path.as_ref()).await;
    }
    let (directory, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let path = directory.path().join("control");
    for _ in 0..25 {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        let mut writer = command
            .args(["survives_kill_9", "--nocapture"])
            .env(VARIABLE, &path)
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        let lines = io::BufRead::lines(io::BufReader::new(writer.stdout.take().unwrap()));
        let mut said = lines.filter_map(|line| line.ok()?.rsplit_once("durable ")?.1.parse::<u64>().ok());
        let before_kill = said.nth(random.usize(..6)).unwrap();
        std::thread::sleep(Duration::from_micros(random.u64(..5000)));
        writer.kill().and_then(|()| writer.wait()).unwrap();
        let acknowledged = said.last().unwrap_or(before_kill);

        let (mut log, machine) = open(&path);
        assert!(log.read_vote().await.unwrap().unwrap() >= Vote::new(acknowledged, 1));
        assert!(log.get_log_state().await.unwrap().last_log_id.unwrap().index() >= acknowledged);
        let state = machine.replay().unwrap();
        assert!(
            state.revision >= acknowledged
                && (1..=state.revision).all(|index| state.marks.contains_key(&format!("m{index}")))
        );
    }
}
