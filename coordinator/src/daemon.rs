//! `ubdiag coordinator`: founding or joining a cluster, and the chores that keep it running.

mod chores;
mod copy;
mod recovery;

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;
use ubdiag_protocol::clock::ClusterClock;
use ubdiag_protocol::link::{self, Endpoint, Refusal};
use ubdiag_protocol::trust::{Credentials, Role, Token};
use ubdiag_protocol::{codec, files};

use crate::control::{self, Change, ChangeError, Command, Control, State};
use crate::history::History;
use crate::identity::{Identity, default_address};
use crate::metrics::{Exporter, MetricsOptions};
use crate::peers::{PeerRequest, Peers};
use crate::serve::Coordinator;

const ADMIN_FILE: &str = "admin.toml";
const DATABASE: &str = "control.redb";
/// The state that a recovery begins from, kept until it is in the new database.
const SALVAGED: (&str, files::Format) = ("salvaged", files::Format { magic: *b"ubdiagSV", version: 2 });

pub struct Options {
    pub data_dir: PathBuf,
    pub listen: String,
    pub advertise: Option<String>,
    pub token: Option<Token>,
    pub history_bytes: u64,
    pub metrics: Option<MetricsOptions>,
    /// Only prepares this coordinator to be the sole member of the cluster that its data directory describes.
    pub recover: bool,
    /// Writes a usable admin file, for when all operators' files are lost.
    pub new_admin: bool,
    /// Called once the coordinator serves, and then each second that it does.
    pub on_beat: fn(),
}

pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    files::raise_descriptor_limit();
    let directory = &options.data_dir;
    let _claim = files::claim_directory(directory)?;
    let listen = link::with_default_port(&options.listen);
    let socket = UdpSocket::bind(&listen).with_context(|| format!("cannot listen on {listen}"))?;
    let advertised = options.advertise.as_deref().map(link::with_default_port);
    let is_wildcard = |address: &String| address.parse().is_ok_and(|address: SocketAddr| address.ip().is_unspecified());
    ensure!(
        !advertised.as_ref().is_some_and(is_wildcard),
        "others cannot dial a wildcard; advertise one of this host's addresses"
    );
    if options.recover {
        let address = advertised.map_or_else(|| default_address(socket.local_addr()?), Ok)?;
        return recovery::prepare(directory, address).await;
    }
    let metrics = options.metrics.as_ref().map(Exporter::bind).transpose()?;
    tokio::pin!(stop);
    let (identity, clock) = tokio::select! {
        identified = identify(&options, &socket) => identified?,
        () = &mut stop => return Ok(()),
    };
    let state = watch::Sender::new(State::default());
    let peers = Arc::new(Peers::new(identity.clone(), state.subscribe(), clock.clone()));
    let endpoint =
        link::listen(socket, identity.server_config(clock.second())?, &codec::encode(&identity.credentials.key))?;
    let control = Control::open(&directory.join(DATABASE), identity.raft_id(), peers.clone(), state.clone()).await?;
    if let Some(token) = &options.token {
        let is_ours = identity.credentials.is_of_cluster(&token.members) || state.borrow().knows_any_of(&token.members);
        ensure!(
            is_ours,
            "the token is for another cluster than the one in {}; to join it, use a new --data-dir",
            directory.display()
        );
    }
    let coordinator = Arc::new(Coordinator::new(identity, clock, state, control, peers));
    if let Err(error) = coordinator.vitals.load(directory) {
        tracing::warn!("{error:#}; the processes' history of memory begins anew");
    }
    let accepting = tokio::spawn(coordinator.clone().accept(endpoint.clone()));
    let outcome = tokio::select! {
        failed = serve(&coordinator, &endpoint, metrics, &options) => failed,
        () = stop => Ok(()),
    };
    // Lets the answer out, if this coordinator has just removed itself.
    if outcome.is_err() {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    accepting.abort();
    endpoint.close((Refusal::Unavailable as u32).into(), b"the coordinator is shutting down");
    if let Some((history, _)) = coordinator.history.get() {
        tokio::task::block_in_place(|| {
            history.seal(coordinator.clock.second() + chores::SEALED_AHEAD_AT_SHUTDOWN);
            chores::save_vitals(&coordinator, directory);
        });
    }
    coordinator.control.shut_down().await;
    let _ = tokio::time::timeout(Duration::from_millis(200), endpoint.wait_idle()).await;
    outcome
}

async fn identify(options: &Options, socket: &UdpSocket) -> Result<(Arc<Identity>, Arc<ClusterClock>)> {
    let (directory, advertised) = (&options.data_dir, options.advertise.as_deref().map(link::with_default_port));
    if let Some(token) = &options.token {
        ensure!(
            token.role == Role::Coordinator,
            "this token is for the role {}; a coordinator needs one made with --role coordinator",
            token.role
        );
    }
    // redb would take an empty file for a new database.
    let has_database = directory.join(DATABASE).metadata().is_ok_and(|file| file.len() > 0);
    let address = || advertised.clone().map_or_else(|| default_address(socket.local_addr()?), Ok);
    let mut identity = match Identity::load(directory)? {
        Some(identity) if has_database || directory.join(SALVAGED.0).exists() => identity,
        // Without its log it might vote twice in one term, or undo what it had promised.
        Some(identity) if directory.join("history").exists() => bail!(
            "{} is missing or empty; run 'ubdiag cluster remove {}', and join again with an empty --data-dir",
            directory.join(DATABASE).display(),
            identity.address()
        ),
        Some(identity) if identity.is_joiner() && identity.address() == address()? => identity,
        None if has_database => bail!("{} is missing", directory.join("identity.toml").display()),
        _ => Identity::create(directory, address()?, options.token.as_ref().map(|token| token.members.clone()))?,
    };
    let own = identity.address();
    let port = own.rsplit(':').next().and_then(|port| port.parse().ok());
    if advertised.as_ref().is_some_and(|advertised| advertised != own)
        || advertised.is_none() && port != Some(socket.local_addr()?.port())
    {
        bail!(
            "the cluster knows this coordinator as {own}; listen there, or pass --advertise {own} if that leads here. To change it, remove the coordinator and join anew, or if it is the only one, use --recover"
        );
    }
    let clock = Arc::new(ClusterClock::new(chores::load_clock(directory)));
    if identity.is_joiner() && identity.credentials.certificate.is_none() {
        let token =
            options.token.as_ref().context("this coordinator has not joined its cluster yet; pass --join TOKEN")?;
        if !identity.credentials.is_of_cluster(&token.members) {
            identity.credentials.members = token.members.clone();
        }
        clock.set(link::enrol_patiently(token, &mut identity.credentials).await?);
        identity.credentials.save(&identity.path)?;
    }
    Ok((Arc::new(identity), clock))
}

/// Returns only with an error.
async fn serve(
    coordinator: &Arc<Coordinator>,
    endpoint: &Endpoint,
    metrics: Option<(Arc<Exporter>, TcpListener)>,
    options: &Options,
) -> Result<()> {
    let (directory, identity) = (&options.data_dir, &coordinator.identity);
    let mut chores = JoinSet::new();
    chores.spawn(chores::follow_peers(coordinator.clone(), directory.clone()));
    chores.spawn(chores::renew_own_certificate(coordinator.clone(), endpoint.clone()));
    let starting = async {
        if identity.is_joiner() {
            join(coordinator).await?;
        } else {
            found(coordinator, directory).await?;
        }
        let history = copy::open_history(coordinator, &directory.join("history"), options.history_bytes).await?;
        begin_ingest(coordinator, history.clone());
        let lacks_admin = !identity.is_joiner() && coordinator.state.borrow().with_role(Role::Admin).next().is_none();
        if options.new_admin || lacks_admin {
            write_admin_file(coordinator, &directory.join(ADMIN_FILE)).await?;
        }
        anyhow::Ok(history)
    };
    let history = tokio::select! {
        history = starting => history?,
        Some(failed) = chores.join_next() => return failed?,
    };
    tracing::info!("coordinator is listening on {} as {}", endpoint.local_addr()?, identity.address());
    chores.spawn(chores::guard_access(coordinator.clone()));
    chores.spawn(crate::capture::run(coordinator.clone()));
    let exporter = metrics.as_ref().map(|(exporter, _)| exporter.clone());
    chores.spawn(chores::seal(coordinator.clone(), history.clone(), exporter, options.on_beat));
    if let Some((exporter, listener)) = metrics {
        chores.spawn(exporter.serve(coordinator.clone(), listener));
    }
    chores.spawn(chores::roll_up(coordinator.clone(), history.clone()));
    chores.spawn(chores::keep_vitals(coordinator.clone(), directory.clone()));
    chores.spawn(chores::ask_for_resending(coordinator.clone(), history));
    chores.join_next().await.context("no chore is running")??
}

async fn found(coordinator: &Coordinator, directory: &Path) -> Result<()> {
    let (identity, salvaged) = (&coordinator.identity, directory.join(SALVAGED.0));
    if coordinator.state.borrow().revision == 0 {
        let state: State = SALVAGED.1.load(&salvaged)?.unwrap_or_default();
        let state = state.with_sole_coordinator(
            identity.address(),
            identity.public_key,
            identity.authority.certificate(),
            coordinator.clock.second(),
        );
        coordinator.control.found(identity.address(), state).await?;
    }
    let _ = std::fs::remove_file(salvaged);
    Ok(())
}

/// Each step can be repeated, so a coordinator that was killed while joining goes on at its next start.
async fn join(coordinator: &Coordinator) -> Result<()> {
    let Coordinator { identity, control, peers, state, .. } = coordinator;
    let address = identity.address().to_owned();
    while !control.is_settled_voter() {
        let attempt = async {
            if !state.borrow().trusts(identity.authority.certificate()) {
                let authority = identity.authority.certificate().to_vec().into();
                control.command(&address, Command::Trust { coordinator: address.clone(), authority }).await?;
            }
            // Raft is not talking to this coordinator yet, and it has to know the leader's CA before it can.
            for peer in peers.addresses() {
                if let Ok(Ok(theirs)) =
                    tokio::time::timeout(Duration::from_secs(1), peers.call(&peer, &PeerRequest::State)).await
                {
                    control::publish(state, &theirs);
                }
            }
            control.change(&address, Change::AddCoordinator { id: control.id, address: address.clone() }).await
        };
        let outcome: Result<(), ChangeError> = attempt.await;
        match outcome {
            Ok(()) => break,
            Err(error) => tracing::warn!("cannot join the cluster yet: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(200..1000))).await;
    }
    Ok(())
}

fn begin_ingest(coordinator: &Coordinator, history: Arc<History>) {
    let view = history.view();
    chores::keep_clock_after(&coordinator.clock, view.catalog.span());
    coordinator.nodes.remember(&view.catalog);
    tokio::task::block_in_place(|| history.seal(coordinator.clock.second()));
    let _ = coordinator.history.set((history, Instant::now()));
}

/// The file appears only when it can be used, so scripts may wait for it.
async fn write_admin_file(coordinator: &Coordinator, path: &Path) -> Result<()> {
    let (members, now) = (coordinator.state.borrow().members(), coordinator.clock.second());
    // So that an option left in a unit file does not add an admin at each start.
    if let Ok(Some(mut stored)) = Credentials::load(path)
        && stored.key.public().is_ok_and(|key| coordinator.state.borrow().is_enrolled(Role::Admin, &stored.name, &key))
    {
        stored.members = members;
        return stored.save(path);
    }
    let mut credentials = Credentials::for_operator(Role::Admin, "admin", members)?;
    let (name, key) = (credentials.name.clone(), credentials.key.public()?);
    credentials.certificate = Some(coordinator.identity.authority.issue(&key, Role::Admin, &name, now)?);
    coordinator
        .control
        .command("this coordinator", Command::Enrol { secret: None, role: Role::Admin, name, key, now })
        .await?;
    credentials.save(path)?;
    tracing::info!("wrote the operator's file {}", path.display());
    Ok(())
}
