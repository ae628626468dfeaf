//! The agent's beat: each second, the changes become a batch in the spool and then go to the uplinks.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::broadcast;
use ubdiag_protocol::batch::{Batch, Incarnation, NameSet};
use ubdiag_protocol::clock::{ClusterClock, SECOND_NS, SavedClock};

use crate::perfpoint::collector::{Changes, Collector};
use crate::perfpoint::presence::Presence;
use crate::spool::{Sealed, Spool};

/// A second with more changes than this takes several batches, which keeps each under the frame limit.
const BATCH_BYTES: usize = 256 << 10;

pub struct Sealer {
    pub presence: Presence,
    pub collector: Collector,
    pub spool: Spool,
    pub clock: Arc<ClusterClock>,
    pub live: broadcast::Sender<Arc<Sealed>>,
    pub numbering: Numbering,
}

pub struct Numbering {
    incarnation: Incarnation,
    sequence: u64,
    last_second: Option<u64>,
}

impl Sealer {
    /// Runs until `stop` is dropped, and then seals what is left.
    pub fn run(mut self, stop: &mpsc::Receiver<()>, on_beat: fn()) {
        let (mut last_problem, mut has_saved_clock) = (String::new(), false);
        loop {
            on_beat();
            let is_last =
                stop.recv_timeout(self.clock.until_next(Duration::ZERO)) != Err(mpsc::RecvTimeoutError::Timeout);
            // The clock may have been corrected during the sleep, by a little in either direction.
            let ended = (self.clock.now_ns() + SECOND_NS / 10) / SECOND_NS - 1;
            let mut problems = self.seal(if is_last { self.clock.second() } else { ended });
            let is_measured = self.clock.estimate().is_measured();
            if self.spool.wants_new_file() || is_measured && !has_saved_clock {
                problems = self.checkpoint().and(problems);
                has_saved_clock = is_measured;
            }
            let problem = problems.err().map(|error| format!("{error:#}")).unwrap_or_default();
            if problem != last_problem && !problem.is_empty() {
                tracing::error!("{problem}");
            }
            last_problem = problem;
            if is_last {
                return;
            }
        }
    }

    pub fn checkpoint(&mut self) -> Result<()> {
        self.spool.begin_file(
            self.collector.ledgers(),
            self.numbering.last_second,
            Some(SavedClock::of(&self.clock)),
        )?;
        self.presence.set_spool_behind(false);
        Ok(())
    }

    fn seal(&mut self, second: u64) -> Result<()> {
        let (mut stage, mut outcome) = (ubdiag::start!("Agent", "Collect"), self.presence.maintain());
        let changes = self.collector.collect()?;
        stage.next(ubdiag::point!("Agent", "Spool"));
        for sealed in self.numbering.batches(changes, second) {
            // A node with a failing disk must still be heard. The mark keeps a restart from repeating the calls.
            outcome = outcome.and(self.spool.append(&sealed).inspect_err(|_| self.presence.set_spool_behind(true)));
            // With no uplink up, the batch waits in the spool.
            let _ = self.live.send(Arc::new(sealed));
        }
        self.collector.tidy();
        stage.end_with(&outcome);
        outcome
    }
}

impl Numbering {
    pub fn new(last_second: Option<u64>) -> Self {
        Self { incarnation: fastrand::u64(..), sequence: 0, last_second }
    }

    /// At least one, since a batch with no changes still says that the node is there.
    fn batches(&mut self, changes: Changes, second: u64) -> Vec<Sealed> {
        let seconds = self.last_second.replace(second).map_or(1, |last| second.saturating_sub(last));
        let (mut batches, mut bytes) = (vec![self.empty(second)], 0);
        batches[0].batch.is_partial = changes.is_partial;
        batches[0].batch.lost_calls = changes.losses.iter().fold(0, |sum, (_, calls)| sum.saturating_add(*calls));
        batches[0].origins.losses = changes.losses;
        for change in changes.parts {
            let size = 16 + change.part.rows.iter().map(|row| 16 + row.histogram.len()).sum::<usize>();
            if bytes > 0 && (bytes + size > BATCH_BYTES || batches[batches.len() - 1].names.len() == NameSet::KNOWN) {
                batches.push(self.empty(second));
                bytes = 0;
            }
            bytes += size;
            let last = batches.len() - 1;
            batches[last].batch.parts.push(change.part);
            batches[last].names.push(change.names);
            batches[last].origins.parts.push(change.origin);
        }
        batches.last_mut().into_iter().for_each(|last| last.batch.seconds = seconds.try_into().unwrap_or(u32::MAX));
        batches
    }

    fn empty(&mut self, second: u64) -> Sealed {
        let batch = Batch { incarnation: self.incarnation, sequence: self.sequence, second, ..Batch::default() };
        self.sequence += 1;
        Sealed { batch, ..Sealed::default() }
    }
}
