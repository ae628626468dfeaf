//! `agent`, `coordinator` and `loadgen`: from options to a runtime with a log.

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::args::daemons::{Agent, Coordinator, Daemon, Loadgen, labels};
use crate::config::Config;
use crate::render::{self, progress};
use crate::stop;

pub fn agent(options: Agent) -> Result<()> {
    prepare(&options.daemon, "ubdiag-agent", Targets::new());
    let config = Config::for_region(&options.region)?;
    ubdiag::raw::select_region(Some(config.region));
    let agent = ubdiag_agent::Options {
        token: options.daemon.token()?,
        labels: labels(&options.label)?,
        data_dir: options.data_dir,
        name: options.name,
        region: config.region,
        recording: config.recording,
        spool_bytes: options.spool_bytes,
        on_beat: tell_systemd,
    };
    stop::block_on(async {
        ubdiag_agent::run(agent, stop::on_signal_or_after(options.daemon.lifetime.duration)?).await
    })
}

pub fn coordinator(options: Coordinator) -> Result<()> {
    prepare(&options.daemon, "ubdiag-coordinator", Targets::new());
    let Coordinator {
        data_dir,
        listen,
        advertise,
        history_bytes,
        metrics,
        metrics_by,
        metrics_series,
        recover,
        new_admin,
        daemon,
    } = options;
    let (by, most_series) = (metrics_by.unwrap_or_default(), metrics_series as usize);
    let coordinator = ubdiag_coordinator::Options {
        data_dir,
        listen,
        advertise,
        token: daemon.token()?,
        history_bytes,
        metrics: metrics.map(|address| ubdiag_coordinator::MetricsOptions { address, by, most_series }),
        recover,
        new_admin,
        on_beat: tell_systemd,
    };
    stop::block_with(tokio::runtime::Runtime::new()?, async {
        ubdiag_coordinator::run(coordinator, stop::on_signal_or_after(daemon.lifetime.duration)?).await
    })
}

pub fn loadgen(options: Loadgen) -> Result<()> {
    // A line for each of thousands of connections would drown the rest.
    let of_uplinks =
        if options.daemon.log_level == tracing::Level::DEBUG { LevelFilter::DEBUG } else { LevelFilter::ERROR };
    prepare(&options.daemon, "ubdiag-loadgen", Targets::new().with_target("ubdiag_agent::uplink", of_uplinks));
    let token =
        options.daemon.token()?.context("loadgen needs an agent token; pass --join TOKEN, or set UBDIAG_JOIN_TOKEN")?;
    let (nodes, labels) = (options.nodes as usize, labels(&options.label)?);
    let duration = options.daemon.lifetime.duration;
    let ubdiag_agent::loadgen::Outcome { calls, lost_batches } = stop::block_on(async {
        ubdiag_agent::loadgen::run(
            token,
            nodes,
            labels,
            progress::during(progress::timed("Reporting", duration), stop::after(duration)),
            stop::on_signal()?,
        )
        .await
    })?;
    if lost_batches > 0 {
        render::warn(&format!("warning: {lost_batches} batches were lost, as a coordinator or this host fell behind"));
    }
    render::say(&format!("{nodes} nodes reported {calls} calls, and have been retired"))
}

/// Without systemd it does nothing.
fn tell_systemd() {
    let _ = sd_notify::notify(false, &[NotifyState::Ready, NotifyState::Watchdog]);
}

fn prepare(daemon: &Daemon, name: &str, log_exceptions: Targets) {
    install_log(daemon.log_level, log_exceptions);
    if daemon.measure_self { ubdiag::set_program_name(name) } else { ubdiag::raw::switch_off() }
}

/// Libraries log only at DEBUG: what matters of their troubles is reported in our own words. Audit lines always show.
fn install_log(level: tracing::Level, exceptions: Targets) {
    let libraries = if level == tracing::Level::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let targets =
        exceptions.with_target("ubdiag", level).with_target("audit", LevelFilter::INFO).with_default(libraries);
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false).log_internal_errors(false))
        .with(targets)
        .init();
}
