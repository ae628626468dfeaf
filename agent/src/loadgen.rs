//! Simulated nodes, for sizing. Each has its own identity and connections, and runs the agent's real uplink.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::{Semaphore, broadcast, watch};
use tokio::task::JoinSet;
use ubdiag_protocol::batch::{Batch, NameSet, NamesId, Part, Row};
use ubdiag_protocol::clock::{ClusterClock, SECOND_NS};
use ubdiag_protocol::message::{Hello, Request};
use ubdiag_protocol::report::{Labels, check_labels};
use ubdiag_protocol::summary::Stats;
use ubdiag_protocol::trust::{Credentials, Role, Token};
use ubdiag_protocol::{RELEASE, files, link};

use crate::spool::Sealed;
use crate::uplink::{self, Node};

pub const POINTS: usize = 120;
pub const CALLS_PER_SECOND: usize = 100;
const SIGMA: f64 = 0.5;
/// Distinct seconds that are encoded in advance and replayed.
const RECORDINGS: usize = 61;
const ENROLMENTS_AT_ONCE: usize = 64;
/// A socket for each node would take gigabytes of buffers.
const NODES_PER_SOCKET: usize = 20;

/// The reference workload: 120 points, each called 100 times a second, with log-normal latencies.
pub struct Workload {
    names: Vec<(NamesId, Arc<NameSet>)>,
    seconds: Vec<Vec<Part>>,
}

/// One latency of the reference workload's `point`. The medians run from 10 µs to 8 ms.
pub fn reference_latency_ns(point: usize, random: &mut fastrand::Rng) -> u64 {
    let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
    (10_000.0 * ((point % 20) as f64 * 0.35 + SIGMA * normal).exp()) as u64
}

impl Workload {
    pub fn reference() -> Self {
        let all_names: Vec<_> =
            (0..POINTS).map(|point| [format!("Module{}", point / 8), format!("Point{point}"), String::new()]).collect();
        let name_set = |points: &[_]| NameSet { program: "loadgen".into(), points: points.to_vec() };
        let names: Vec<_> =
            all_names.chunks(NameSet::CAPACITY).map(name_set).map(|set| (set.id(), Arc::new(set))).collect();
        let mut random = fastrand::Rng::with_seed(1);
        let mut row = |point| {
            Row::new(point, &Stats::of((0..CALLS_PER_SECOND).map(|_| reference_latency_ns(point, &mut random))))
        };
        let mut part = |(index, (id, set)): (usize, &(NamesId, Arc<NameSet>))| Part {
            names: *id,
            pid: 1,
            rows: (index * NameSet::CAPACITY..).take(set.points.len()).map(&mut row).collect(),
        };
        let seconds = (0..RECORDINGS).map(|_| names.iter().enumerate().map(&mut part).collect()).collect();
        Self { names, seconds }
    }

    fn batch(&self, incarnation: u64, sequence: u64, second: u64) -> Sealed {
        let parts = self.seconds[incarnation.wrapping_add(sequence) as usize % RECORDINGS].clone();
        let batch = Batch { incarnation, sequence, second, seconds: 1, parts, ..Batch::default() };
        Sealed { batch, names: self.names.iter().map(|(_, set)| set.clone()).collect(), ..Sealed::default() }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub calls: u64,
    /// Batches that a coordinator was too slow for, counted once for each coordinator.
    pub lost_batches: u64,
}

/// Enrols `count` nodes, runs them until `stop`, and retires them.
///
/// `stop` is first polled when all have enrolled; `interrupt` ends the run at any time.
pub async fn run(
    token: Token,
    count: usize,
    labels: Labels,
    stop: impl Future<Output = ()>,
    interrupt: impl Future<Output = ()>,
) -> Result<Outcome> {
    ensure!(
        token.role == Role::Agent,
        "this token is for the role {}; loadgen needs one made with --role agent",
        token.role
    );
    files::raise_descriptor_limit();
    let (workload, run) = (Arc::new(Workload::reference()), fastrand::u16(..));
    let (turns, (running, enrolled)) =
        (Arc::new(Semaphore::new(ENROLMENTS_AT_ONCE)), (watch::Sender::new(true), watch::Sender::new(0)));
    let (mut nodes, mut sockets) = (JoinSet::new(), Arc::default());
    for number in 0..count {
        if number % NODES_PER_SOCKET == 0 {
            sockets = Arc::<link::Sockets>::default();
        }
        let mut labels = labels.clone();
        labels.entry("zone".into()).or_insert_with(|| ["a", "b"][number % 2].into());
        labels.entry("rack".into()).or_insert_with(|| format!("r{}", number / 40));
        check_labels(&labels).map_err(anyhow::Error::msg)?;
        let name = format!("load-{run:04x}-{number:04}");
        let node = Simulated {
            token: token.clone(),
            name,
            labels,
            workload: workload.clone(),
            turns: turns.clone(),
            sockets: sockets.clone(),
        };
        nodes.spawn(node.run(enrolled.clone(), running.subscribe()));
    }
    let whole_run = async {
        let _ = enrolled.subscribe().wait_for(|&enrolled| enrolled == count).await;
        tracing::info!("{count} nodes have enrolled");
        stop.await;
    };
    let mut sum = tokio::select! {
        () = whole_run => Ok(Outcome::default()),
        () = interrupt => Ok(Outcome::default()),
        Some(failed) = nodes.join_next() => failed?,
    };
    running.send_replace(false);
    while let Some(ended) = nodes.join_next().await {
        sum = sum.and_then(|sum| {
            let own = ended??;
            Ok(Outcome { calls: sum.calls + own.calls, lost_batches: sum.lost_batches + own.lost_batches })
        });
    }
    sum
}

struct Simulated {
    token: Token,
    name: String,
    labels: Labels,
    workload: Arc<Workload>,
    turns: Arc<Semaphore>,
    sockets: Arc<link::Sockets>,
}

impl Simulated {
    async fn run(self, enrolled: watch::Sender<usize>, mut running: watch::Receiver<bool>) -> Result<Outcome> {
        let mut credentials = Credentials::unenrolled(Role::Agent, self.name.clone(), self.token.members.clone())?;
        let turn = self.turns.acquire().await?;
        if !*running.borrow() {
            return Ok(Outcome::default());
        }
        let time =
            tokio::time::timeout(Duration::from_secs(30), link::enrol_patiently(&self.token, &mut credentials)).await;
        let clock = Arc::new(ClusterClock::new(time.map_err(|_| anyhow::anyhow!("cannot join the cluster"))??));
        drop(turn);
        enrolled.send_modify(|enrolled| *enrolled += 1);
        let (live, subscription) = broadcast::channel(2);
        let hello = Hello::Agent { name: self.name, labels: self.labels, version: RELEASE.into(), aliases: Vec::new() };
        let node = Arc::new(Node {
            hello,
            sockets: self.sockets,
            credentials: watch::Sender::new(credentials),
            clock: clock.clone(),
            live: subscription,
            overrun: 0.into(),
            host: None,
        });
        let uplinks = tokio::spawn(uplink::run(node.clone()));
        let (incarnation, mut sequence, mut last_second) = (fastrand::u64(..), 0, 0);
        while tokio::time::timeout(clock.until_next(Duration::ZERO), running.wait_for(|running| !running))
            .await
            .is_err()
        {
            let second = (clock.now_ns() + SECOND_NS / 10) / SECOND_NS - 1;
            // With no spool, a batch is lost unless an uplink is up, besides the node's own subscription.
            if second > std::mem::replace(&mut last_second, second) && live.receiver_count() > 1 {
                let _ = live.send(Arc::new(self.workload.batch(incarnation, sequence, second)));
                sequence += 1;
            }
        }
        drop(live);
        let _ = tokio::time::timeout(Duration::from_secs(3), uplinks).await;
        let (_turn, credentials) = (self.turns.acquire().await?, node.credentials.borrow().clone());
        let session = link::dial_any(&credentials.members.addresses, &credentials, &Hello::Client).await?;
        link::call(&session.connection, &Request::Leave).await?.map_err(anyhow::Error::msg)?;
        Ok(Outcome { calls: sequence * (POINTS * CALLS_PER_SECOND) as u64, lost_batches: node.overrun.load(Relaxed) })
    }
}
