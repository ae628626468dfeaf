//! The commands on this host's PerfPoints, with UbDiag's messages and exit codes.

mod records;

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ubdiag_agent::perfpoint::{LocalView, Recording, ViewError};
use ubdiag_protocol::message::{NodeRequest, Request, Response};
use ubdiag_protocol::report::{Selection, ShowReport, ShowRequest, View};

use self::records::Store;
use crate::args::local::{Clear, Doctor, History, Restart, Show, Start, Status, Stop, Watch};
use crate::cluster::client::{Client, unexpected};
use crate::config::Config;
use crate::render::points::{self, Layout};
use crate::render::{self, AlreadySaid, Output, say};
use crate::stop;

pub fn start(options: &Start) -> Result<()> {
    let config = Config::for_command(&options.settings)?;
    LocalView::start(&config.region, Recording { perflog: options.perflog, ..config.recording }, false)?;
    say(&format!("ubdiag started (SHM: /{})", config.region.name()))
}

pub fn restart(options: &Restart) -> Result<()> {
    let config = Config::for_command(&options.stop.settings)?;
    LocalView::restart(
        &config.region,
        Recording { perflog: options.perflog, ..config.recording },
        options.stop.force_remove,
    )?;
    say(&format!("ubdiag restarted (SHM: /{})", config.region.name()))
}

pub fn stop(options: &Stop) -> Result<()> {
    LocalView::stop(&Config::for_command(&options.settings)?.region, options.force_remove)?;
    say("ubdiag stopped")
}

pub fn status(options: &Status) -> Result<()> {
    let region = Config::for_command(&options.settings)?.region;
    let (is_running, name) = (LocalView::find(&region).is_ok(), format!("/{}", region.name()));
    say(&match is_running {
        _ if options.json => render::to_json(&serde_json::json!({ "running": is_running, "shm": name })),
        true => format!("ubdiag is running (SHM: {name})"),
        false => ViewError::NotRunning.to_string(),
    })?;
    if is_running { Ok(()) } else { Err(AlreadySaid.into()) }
}

pub fn doctor(options: &Doctor) -> Result<()> {
    let checks = match options.node.clone() {
        None => ubdiag_agent::doctor::examine(&Config::for_region(&options.region)?.region),
        Some(name) => {
            let request = Request::OnNode { name, request: NodeRequest::Doctor };
            let Response::Doctor(checks) = stop::block_on(Client::open(&options.operator)?.call(&request))? else {
                return Err(unexpected());
            };
            checks
        }
    };
    Output::new(&options.format).emit(&render::doctor::Checks(&checks))
}

pub fn clear(options: &Clear) -> Result<()> {
    let config = Config::for_command(&options.settings)?;
    let view = running_view(&config)?;
    if options.clear_history {
        render::print("Clear history files? [y/n] ")?;
        let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(matches!(&*answer.trim().to_ascii_lowercase(), "y" | "yes"), "ubdiag: nothing was cleared");
    }
    view.clear()?;
    say("ubdiag: performance data cleared")?;
    if options.clear_history {
        Store::open(&config)?.clear()?;
        say("ubdiag: history files cleared")?;
    }
    Ok(())
}

pub fn show(options: &Show) -> Result<()> {
    let (config, mut output) = (Config::for_command(&options.settings)?, Output::new(&options.format));
    stop::block_on(show_once(options, &config, &mut output))
}

pub fn watch(Watch { show, refresh }: &Watch) -> Result<()> {
    let (config, mut output) = (Config::for_command(&show.settings)?, Output::repeating(&show.format));
    stop::block_on(stop::repeat(refresh.interval, refresh.lifetime.duration, async || {
        show_once(show, &config, &mut output).await
    }))
}

pub async fn show_once(options: &Show, config: &Config, output: &mut Output) -> Result<()> {
    let (view, layout) = match options {
        Show { perflog: true, .. } => (View::PerfLog, Layout::PerfLog),
        Show { detail: true, .. } => (View::PerCore, Layout::Detail),
        Show { core: Some(_), .. } => (View::PerCore, Layout::Raw),
        _ => (View::Summary, Layout::Summary),
    };
    let request =
        ShowRequest { view, selection: Selection { cores: options.core.clone(), ..options.rows.selection() } };
    let mut report = match options.node.clone() {
        None => read_here(config, &request, options.strict_snapshot)?,
        Some(name) => match Client::open(&options.operator)?
            .call(&Request::OnNode { name, request: NodeRequest::Show(request) })
            .await?
        {
            Response::Show(report) => report,
            _ => return Err(unexpected()),
        },
    };
    arrange(&mut report, layout, options);
    let emitted = output.emit(&points::Show(&report, layout));
    report.notes.iter().for_each(|note| render::warn(note));
    emitted
}

fn read_here(config: &Config, request: &ShowRequest, is_strict: bool) -> Result<ShowReport> {
    let view = running_view(config)?;
    let reading = view.read(request.view).context("cannot read /dev/shm")?;
    let mut report = reading.report(request);
    if is_strict && reading.skipped > 0 {
        bail!("the snapshot is not whole: {}", report.notes.join("; "));
    }
    let whole = (*request != ShowRequest::default()).then(|| reading.report(&ShowRequest::default()));
    let totals = &whole.as_ref().unwrap_or(&report).points;
    if config.history_size > 0
        && let Err(error) = Store::open(config).and_then(|store| store.add(view.id(), totals, config.history_size))
    {
        report.notes.push(format!("warning: no history record was added: {error:#}"));
    }
    Ok(report)
}

/// Without `--sort`, the raw table goes by core and PerfLog by definition, as UbDiag's do.
fn arrange(report: &mut ShowReport, layout: Layout, options: &Show) {
    let is_sorted = options.rows.sort.is_some();
    if layout != Layout::PerfLog || is_sorted {
        options.rows.sort().apply(&mut report.points);
    }
    if layout == Layout::Raw && !is_sorted {
        report.points.sort_by(|a, b| a.group.cmp(&b.group));
    } else if layout == Layout::PerfLog && is_sorted {
        let places: HashMap<_, _> = report.points.iter().map(|row| &row.series).zip(0..).collect();
        report.log.sort_by_cached_key(|line| places.get(&line.series).copied());
    }
}

pub fn history(options: &History) -> Result<()> {
    let mut records = Store::open(&Config::for_command(&options.settings)?)?.newest_first()?;
    match options.index.filter(|_| !records.is_empty()) {
        None => records.truncate(options.newest.filter(|&newest| newest > 0).unwrap_or(usize::MAX)),
        Some(index) => match usize::try_from(index).ok().filter(|&index| index < records.len()) {
            Some(index) => records = vec![records.swap_remove(index)],
            None => bail!("Invalid history index: {index} (there are records 0 to {})", records.len() - 1),
        },
    }
    let selection = options.rows.selection();
    for (_, rows) in &mut records {
        rows.retain(|row| selection.admits(&row.series) && selection.admits_level(row.level));
        options.rows.sort().apply(rows);
    }
    Output::new(&options.format).emit(&points::Records { records: &records, is_in_full: options.index.is_some() })
}

fn running_view(config: &Config) -> Result<LocalView> {
    LocalView::find(&config.region).map_err(|_| anyhow!("ubdiag is not running. Please run 'ubdiag start' first."))
}
