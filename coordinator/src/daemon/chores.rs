//! What a coordinator does by itself, over and over. Each chore returns only with an error, which ends the daemon.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use ubdiag_protocol::clock::{ClusterClock, Estimate, Estimator, SECOND_NS, SavedClock, monotonic_ns};
use ubdiag_protocol::files::{self, Format};
use ubdiag_protocol::link::{Endpoint, LinkError, Refusal};
use ubdiag_protocol::report::Window;
use ubdiag_protocol::trust::Role;

use crate::control;
use crate::history::History;
use crate::metrics::Exporter;
use crate::peers::{PeerError, PeerRequest};
use crate::serve::Coordinator;

const CLOCK: (&str, Format) = ("clock", Format { magic: *b"ubdiagTM", version: 1 });
const PULSE: Duration = Duration::from_millis(500);
/// How long after its spread a second's last batch is waited for. Later ones go into the next file.
const SEAL_DELAY: Duration = Duration::from_millis(200);

pub const SEALED_AHEAD_AT_SHUTDOWN: u64 = 3;

pub fn load_clock(directory: &Path) -> Estimate {
    let saved: Option<SavedClock> =
        CLOCK.1.load(&directory.join(CLOCK.0)).inspect_err(|error| tracing::warn!("{error:#}")).ok().flatten();
    saved.unwrap_or_default().restore()
}

/// After a reboot with a wall clock that is behind, cluster time still must not run into what is stored.
pub fn keep_clock_after(clock: &ClusterClock, stored: Option<Window>) {
    if let Some(Window { to, .. }) = stored.filter(|stored| stored.to > clock.second() + SEALED_AHEAD_AT_SHUTDOWN) {
        clock.set(Estimate::guess((to * SECOND_NS).wrapping_sub(monotonic_ns()) as i64));
    }
}

/// Keeps to the leader's clock, and catches up on control state when Raft cannot: a coordinator that was away does not
/// know the CA of a leader that joined meanwhile.
pub async fn follow_peers(coordinator: Arc<Coordinator>, directory: PathBuf) -> Result<()> {
    let Coordinator { clock, peers, state, control, .. } = &*coordinator;
    let (mut estimators, mut last_revision, mut saved_offset_ns) = (HashMap::<String, Estimator>::new(), 0, 0_u64);
    loop {
        let addresses = peers.addresses();
        estimators.retain(|address, _| addresses.contains(address));
        let ask = async |address: String| {
            (monotonic_ns(), timeout(2 * PULSE, peers.pulse(&address)).await, monotonic_ns(), address)
        };
        let revision = state.borrow().revision;
        let is_stuck = std::mem::replace(&mut last_revision, revision) == revision;
        for (sent_ns, answer, received_ns, address) in join_all(addresses.into_iter().map(ask)).await {
            let pulse = match answer {
                Ok(Ok(pulse)) => pulse,
                Ok(Err(PeerError::Link(error)))
                    if matches!(*error, LinkError::Refused { refusal: Refusal::Removed, .. }) =>
                {
                    bail!("{error}")
                }
                _ => continue,
            };
            let estimate = estimators.entry(address.clone()).or_default().observe(sent_ns, pulse.time, received_ns);
            if pulse.is_leader || estimate.is_measured() && !clock.estimate().is_measured() {
                clock.set(estimate);
            }
            if pulse.is_leader {
                *coordinator.led_at.lock() = Some(Instant::now());
            }
            if is_stuck
                && pulse.revision > state.borrow().revision
                && let Ok(Ok(newer)) = timeout(10 * PULSE, peers.call(&address, &PeerRequest::State)).await
            {
                control::publish(state, &newer);
            }
        }
        let offset_ns = clock.now_ns().wrapping_sub(monotonic_ns());
        if control.is_leader() {
            // The leader's clock is cluster time, and goes on from where it was as a follower.
            if clock.estimate().bound_ns != 0 {
                clock.set(Estimate { bound_ns: 0, ..Estimate::guess(offset_ns as i64) });
            }
            *coordinator.led_at.lock() = Some(Instant::now());
        }
        if offset_ns.abs_diff(saved_offset_ns) > SECOND_NS / 100 {
            let (path, bytes) = (directory.join(CLOCK.0), CLOCK.1.encode(&SavedClock::of(clock)));
            if spawn_blocking(move || files::replace(&path, &bytes)).await?.is_ok() {
                saved_offset_ns = offset_ns;
            }
        }
        sleep(if coordinator.led_at.lock().is_some() { PULSE } else { PULSE / 10 }).await;
    }
}

pub async fn renew_own_certificate(coordinator: Arc<Coordinator>, endpoint: Endpoint) -> Result<()> {
    let mut issued = coordinator.clock.second();
    loop {
        sleep(Duration::from_secs(1)).await;
        let now = coordinator.clock.second();
        if now.abs_diff(issued) > 3600 {
            endpoint.set_server_config(Some(coordinator.identity.server_config(now)?));
            issued = now;
        }
    }
}

pub async fn guard_access(coordinator: Arc<Coordinator>) -> Result<()> {
    let (mut changes, identity) = (coordinator.state.subscribe(), &coordinator.identity);
    loop {
        if !changes.borrow_and_update().is_enrolled(Role::Coordinator, identity.address(), &identity.public_key) {
            bail!("the coordinator {} has been removed from the cluster", identity.address());
        }
        coordinator.turn_out_the_unwelcome();
        // Thousands of enrolments must not cost a pass over all connections each.
        sleep(Duration::from_millis(100)).await;
        changes.changed().await?;
    }
}

pub async fn seal(
    coordinator: Arc<Coordinator>,
    history: Arc<History>,
    exporter: Option<Arc<Exporter>>,
    on_beat: fn(),
) -> Result<()> {
    loop {
        on_beat();
        let delay = SEAL_DELAY + Duration::from_millis(coordinator.nodes.spread_ms().into());
        sleep(coordinator.clock.until_next(delay)).await;
        let (coordinator, history, exporter) = (coordinator.clone(), history.clone(), exporter.clone());
        let seal = move || {
            let (until, mut stage) = (coordinator.clock.second(), ubdiag::start!("History", "Seal"));
            let blocks = history.seal(until);
            let losses = *history.losses().borrow();
            if let Some(exporter) = exporter {
                stage.next(ubdiag::point!("Metrics", "Count"));
                exporter.count(&coordinator, blocks, losses, until);
            }
            stage.end();
        };
        spawn_blocking(seal).await?;
    }
}

pub async fn roll_up(coordinator: Arc<Coordinator>, history: Arc<History>) -> Result<()> {
    let (mut view, mut last_round) = (history.watch(), 0);
    loop {
        last_round = History::roll_up_round(
            view.wait_for(|view| History::roll_up_round(view.sealed_until) != last_round).await?.sealed_until,
        );
        let (history, mut marks) =
            (history.clone(), Vec::from_iter(coordinator.state.borrow().marks.values().copied()));
        marks.sort();
        let roll_up = move || {
            let stage = ubdiag::start!("History", "RollUp");
            history.roll_up(&marks);
            stage.end();
        };
        spawn_blocking(roll_up).await?;
    }
}

pub async fn keep_vitals(coordinator: Arc<Coordinator>, directory: PathBuf) -> Result<()> {
    loop {
        sleep(Duration::from_secs(300)).await;
        let (coordinator, directory) = (coordinator.clone(), directory.clone());
        spawn_blocking(move || save_vitals(&coordinator, &directory)).await?;
    }
}

pub fn save_vitals(coordinator: &Coordinator, directory: &Path) {
    let enrolled = HashSet::<String>::from_iter(coordinator.state.borrow().identities.keys().cloned());
    if let Err(error) = coordinator.vitals.save(directory, |name| enrolled.contains(name), coordinator.clock.second()) {
        tracing::error!("{error:#}");
    }
}

/// Agents learn what a coordinator lacks when they connect.
pub async fn ask_for_resending(coordinator: Arc<Coordinator>, history: Arc<History>) -> Result<()> {
    let mut losses = history.losses();
    loop {
        losses.changed().await?;
        for connection in coordinator.nodes.connections() {
            Refusal::Unavailable.close(&connection, "the coordinator has lost some batches, and asks for them again");
        }
    }
}
