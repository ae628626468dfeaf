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
    prepare(&options.daemon, "ubdiag-agent");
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
    prepare(&options.daemon, "ubdiag-coordinator");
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
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        ubdiag_coordinator::run(coordinator, stop::on_signal_or_after(daemon.lifetime.duration)?).await
    });
    // A long roll-up need not finish: its file is not in place until it has.
    runtime.shutdown_background();
    outcome
}

pub fn loadgen(options: Loadgen) -> Result<()> {
    let level = options.daemon.log_level;
    // A line for each of thousands of connections would drown the rest.
    install_log(
        level,
        Targets::new().with_target(
            "ubdiag_agent::uplink",
            if level == tracing::Level::DEBUG { LevelFilter::DEBUG } else { LevelFilter::ERROR },
        ),
    );
    let token =
        options.daemon.token()?.context("loadgen needs an agent token; pass --join TOKEN, or set UBDIAG_JOIN_TOKEN")?;
    let (nodes, labels) = (options.nodes as usize, labels(&options.label)?);
    let duration = options.daemon.lifetime.duration;
    let calls = stop::block_on(async {
        ubdiag_agent::loadgen::run(
            token,
            nodes,
            labels,
            progress::during(progress::timed("Reporting", duration), stop::after(duration)),
            stop::on_signal()?,
        )
        .await
    })?;
    render::say(&format!("{nodes} nodes reported {calls} calls, and have been retired"))
}

/// Without systemd it does nothing.
fn tell_systemd() {
    let _ = sd_notify::notify(false, &[NotifyState::Ready, NotifyState::Watchdog]);
}

fn prepare(daemon: &Daemon, name: &str) {
    install_log(daemon.log_level, Targets::new());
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
