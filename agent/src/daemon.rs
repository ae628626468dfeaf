//! `ubdiag agent`: enrols the node, and runs the sealer and the uplinks.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::{broadcast, watch};
use tokio::time::timeout;
use ubdiag_protocol::clock::{ClusterClock, Estimate, SavedClock};
use ubdiag_protocol::message::Hello;
use ubdiag_protocol::report::{Labels, check_labels};
use ubdiag_protocol::trust::{Credentials, Role, Token};
use ubdiag_protocol::{RELEASE, files, link};

use crate::capture::Capture;
use crate::perfpoint::collector::{Collector, Departed};
use crate::perfpoint::presence::Presence;
use crate::perfpoint::{Recording, Region, containers};
use crate::requests::Responder;
use crate::sealer::{Numbering, Sealer};
use crate::spool::Spool;
use crate::uplink::{self, Host, Node};
use crate::watch::Watch;

/// Batches that an uplink may fall behind by before it has to fetch them from the spool.
pub(crate) const LIVE_BATCHES: usize = 16;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Options {
    pub data_dir: PathBuf,
    pub token: Option<Token>,
    /// By default the name that the node has enrolled under, or at first the host name.
    pub name: Option<String>,
    pub labels: Labels,
    pub region: Region,
    pub recording: Recording,
    pub spool_bytes: u64,
    /// Called once the agent collects, and then each second that it does.
    pub on_beat: fn(),
}

/// Runs until `stop`, and then sends what it can of the last calls. The rest wait in the spool.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    check_labels(&options.labels).map_err(anyhow::Error::msg)?;
    files::raise_descriptor_limit();
    crate::own_heap::keep_little();
    let _claim = files::claim_directory(&options.data_dir)?;
    let presence = Presence::claim(&options.region, options.recording)?;
    let credentials_path = options.data_dir.join("identity.toml");
    tokio::pin!(stop);
    let (credentials, time) = tokio::select! {
        identity = identify(&options, &credentials_path) => identity?,
        () = &mut stop => return Ok(()),
    };
    let (spool, mut recovered) = Spool::open(&options.data_dir.join("spool"), options.spool_bytes)?;
    recovered.ledgers.take_if(|_| presence.is_spool_behind());
    let saved_time = || recovered.clock.as_ref().map_or_else(Estimate::from_wall_clock, SavedClock::restore);
    let clock = Arc::new(ClusterClock::new(time.unwrap_or_else(saved_time)));
    let (live, subscription) = broadcast::channel(LIVE_BATCHES);
    containers::resume(&options.region);
    let capture = Capture::start(options.region, clock.clone())?;
    let (departed, watch) = (Departed::default(), Watch::start(options.region, presence.page)?);
    let responder = Responder { region: options.region, page: presence.page, departed, capture, watch };
    let is_continuing = recovered.ledgers.is_some();
    let mut collector =
        Collector::new(options.region, recovered.ledgers.unwrap_or_default(), responder.departed.clone());
    if !is_continuing {
        // What the segments hold already is of unknown age, and may have been reported.
        collector.collect().context("cannot read /dev/shm")?;
    }
    let node = Arc::new(Node {
        hello: Hello::Agent {
            name: credentials.name.clone(),
            labels: options.labels.clone(),
            version: RELEASE.into(),
            aliases: aliases(),
        },
        sockets: Arc::default(),
        clock: clock.clone(),
        live: subscription,
        overrun: 0.into(),
        host: Some(Host { credentials_path, backlog: spool.backlog(), responder }),
        credentials: watch::Sender::new(credentials),
    });
    let numbering = Numbering::new(recovered.last_second.filter(|_| is_continuing));
    let mut sealer = Sealer { presence, collector, spool, clock, live, numbering };
    if let Err(error) = sealer.checkpoint() {
        tracing::error!("{error:#}");
    }
    sealer.presence.maintain()?;
    tracing::info!(
        "node {} is collecting from /{}, with the labels {:?}",
        node.credentials.borrow().name,
        options.region.name(),
        options.labels
    );

    let uplinks = tokio::spawn(uplink::run(node));
    let (keep_sealing, stopped) = mpsc::channel();
    let mut sealing = tokio::task::spawn_blocking(move || sealer.run(&stopped, options.on_beat));
    tokio::select! {
        () = stop => drop(keep_sealing),
        failed = &mut sealing => return failed.context("the collector failed"),
    }
    sealing.await?;
    let _ = timeout(FLUSH_TIMEOUT, uplinks).await;
    Ok(())
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn aliases() -> Vec<String> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let addresses =
        interfaces.iter().filter(|interface| !interface.is_loopback()).map(|interface| interface.ip().to_string());
    [host_name()].into_iter().chain(addresses).take(Hello::MOST_ALIASES).collect()
}

/// The node's credentials, and cluster time if a coordinator had to be asked for them.
async fn identify(options: &Options, path: &Path) -> Result<(Credentials, Option<Estimate>)> {
    let stored = Credentials::load(path)?;
    ensure!(stored.as_ref().is_none_or(|stored| stored.role == Role::Agent), "{} is not an agent's", path.display());
    if let Some(token) = &options.token {
        ensure!(
            token.role == Role::Agent,
            "this token is for the role {}; an agent needs one made with --role agent",
            token.role
        );
    }
    match (stored, &options.token) {
        (Some(stored), token) if stored.certificate.is_some() => resume(stored, token.as_ref(), options, path).await,
        (_, None) => bail!("this node has not joined a cluster; pass --join TOKEN, or set UBDIAG_JOIN_TOKEN"),
        (stored, Some(token)) => {
            let fresh = Credentials::unenrolled(
                Role::Agent,
                options.name.clone().unwrap_or_else(host_name),
                token.members.clone(),
            )?;
            // An earlier try may have bound the name to its key without hearing so.
            let mut credentials = Credentials { key: stored.map_or(fresh.key.clone(), |stored| stored.key), ..fresh };
            credentials.save(path)?;
            let time = link::enrol_patiently(token, &mut credentials).await?;
            credentials.save(path)?;
            Ok((credentials, Some(time)))
        }
    }
}

async fn resume(
    mut stored: Credentials,
    token: Option<&Token>,
    options: &Options,
    path: &Path,
) -> Result<(Credentials, Option<Estimate>)> {
    let file = path.display();
    if let Some(name) = options.name.as_ref().filter(|&name| *name != stored.name) {
        bail!(
            "cannot speak as {name}: the certificate in {file} is for the name {}; to rename the node, enrol it with an empty --data-dir",
            stored.name
        );
    }
    let Some(token) = token else { return Ok((stored, None)) };
    ensure!(
        stored.is_of_cluster(&token.members),
        "the token is for another cluster than {file}, which names a foreign CA; to move the node, give it a new --data-dir"
    );
    // The name may have been removed since. If it has not, or nobody answers, the old certificate will do.
    let time = timeout(Duration::from_secs(1), link::enrol(token, &mut stored)).await.ok().and_then(Result::ok);
    if let Err(error) = stored.save(path) {
        tracing::error!("{error:#}");
    }
    Ok((stored, time))
}
