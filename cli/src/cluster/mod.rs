//! `ubdiag cluster`: each command is one request to a coordinator.

pub mod client;

use anyhow::{Context, Result, ensure};
use ubdiag_protocol::message::{Request, Response};
use ubdiag_protocol::report::{Apart, GroupBy, GrowthQuery, HeatMapQuery, HistoryQuery, PointsQuery, Scope};
use ubdiag_protocol::vitals::Rule;

use self::client::{Client, unexpected};
use crate::args::Parsed;
use crate::args::cluster::{Cluster, Collect, Command, Report};
use crate::observe::cachestat::Cachestat;
use crate::observe::memory::{MemPoint, Memstat};
use crate::observe::profile::Profile;
use crate::render::history::History;
use crate::render::{self, Output, say, units};
use crate::{observe, stop, web};

/// The window that the coverage of `cluster nodes` is about.
const RECENT_SECONDS: u64 = 10;

/// The payload of the one kind of response that a request can have.
macro_rules! ask {
    ($client:expr, $request:expr, $pattern:pat => $payload:expr) => {
        match $client.call(&$request).await? {
            $pattern => $payload,
            _ => return Err(unexpected()),
        }
    };
}

pub fn run(Cluster { command, operator }: Cluster) -> Result<()> {
    stop::block_on(async {
        match command {
            Command::Login { token, name, force } => {
                Client::login(&operator, &token.parse().map_err(anyhow::Error::msg)?, &name, force).await
            }
            Command::Ui { port, lifetime } => web::serve(&operator, port, lifetime.duration).await,
            Command::Report(options) => web::write_report(&operator, &options).await,
            command => execute(command, &mut Client::open(&operator)?).await,
        }
    })
}

/// Runs `ubdiag cluster WORDS`.
pub async fn execute_words(words: impl IntoIterator<Item = String>, client: &mut Client) -> Result<()> {
    match crate::args::parse(["cluster".into()].into_iter().chain(words).map(Into::into).collect()) {
        Parsed::Run(command) => match *command {
            crate::args::Command::Cluster(options) => execute(options.command, client).await,
            _ => unreachable!("the first word is cluster"),
        },
        Parsed::Misuse(text) => {
            anyhow::bail!("{}", text.lines().next().unwrap_or_default().trim_start_matches("Error: "))
        }
        _ => anyhow::bail!("that is no report"),
    }
}

async fn execute(command: Command, client: &mut Client) -> Result<()> {
    match command {
        Command::Login { .. } | Command::Ui { .. } | Command::Report(_) => unreachable!("these are not one request"),
        Command::Show(report) => show(client, &report, &mut Output::new(&report.format)).await,
        Command::Watch { refresh, report } => {
            let (mut output, mut has_worked) = (Output::repeating(&report.format), false);
            let keep_trying = async || match show(client, &report, &mut output).await {
                // An outage is when a watch is needed most.
                Err(error) if has_worked && !error.is::<render::ReaderLeft>() => {
                    output.report_outage(&format!("{error:#}"))
                }
                outcome => outcome.map(|()| has_worked = true),
            };
            stop::repeat(refresh.interval, refresh.lifetime.duration, keep_trying).await
        }
        Command::History { point, step, metric, histograms, mut report } => {
            report.rows.filter.extend(point);
            let query = report.query()?;
            let asked = HistoryQuery { points: query.clone(), step_seconds: step, wants_histograms: histograms };
            let mut history = ask!(client, Request::History(asked), Response::History(found) => found);
            report.rows.sort().apply(&mut history.whole.points);
            Output::new(&report.format).emit(&History { report: &history, by: &query.by, metric })
        }
        Command::HeatMap { point, links, search } => {
            ensure!(search.format.csv.is_none(), "a heat map is given only as JSON");
            let query = HeatMapQuery { scope: search.scope()?, programs: search.programs(), point, is_of_links: links };
            render::print(&render::heat_map::json(
                &ask!(client, Request::HeatMap(query), Response::HeatMap(found) => found),
            ))
        }
        Command::Links { window, nodes, rows, format } => {
            let report = Report { by: Some(GroupBy::Link), window, nodes, rows, format };
            show(client, &report, &mut Output::new(&report.format)).await
        }
        Command::Outliers(search) => Output::new(&search.format)
            .emit(&ask!(client, Request::Outliers(search.query(None)?), Response::Outliers(found) => found)),
        Command::Why { point, search } => Output::new(&search.format)
            .emit(&ask!(client, Request::Why(search.query(point)?), Response::Why(found) => found)),
        Command::Diff(options) => {
            let report = ask!(client, Request::Diff(Box::new(options.query()?)), Response::Diff(found) => found);
            // A reader that has left must not open the gate.
            let emitted = Output::new(&options.search.format).emit(&*report);
            options.fail_above.map_or(Ok(()), |most| render::diff::gate(&report, most)).and(emitted)
        }
        Command::Correlate(about) => Output::new(&about.search.format)
            .emit(&ask!(client, Request::Correlate(about.query()?), Response::Correlation(found) => found)),
        Command::Tail { about, percentile } => Output::new(&about.search.format)
            .emit(&ask!(client, Request::Tail { query: about.query()?, percentile }, Response::Tail(found) => found)),
        Command::Trace { id, output, format } => {
            let report = ask!(client, Request::Trace { id }, Response::Trace(found) => found);
            if let Some(path) = output {
                std::fs::write(&path, crate::export::perfetto::of_request(&report))
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
            Output::new(&format).emit(&report)
        }
        Command::Memstat { mut across, memory } => {
            if memory.asks_for_threads() {
                let by = across.by.get_or_insert(Apart::Processes);
                ensure!(
                    *by == Apart::Processes,
                    "rows by thread are of one process; use --by process, or --group-by frame"
                );
            }
            observe::across(client, &across, false, &mut Memstat::new(&memory)).await
        }
        Command::Mempoint { across, memory } => {
            memory.refuse_output()?;
            observe::across(client, &across, false, &mut MemPoint::new(&memory)).await
        }
        Command::Cachestat { across, caches } => {
            ensure!(!caches.delta, "--delta is for one host; choose the time with --last or --duration");
            observe::across(client, &across, false, &mut Cachestat::new(&caches)).await
        }
        Command::Profile { across, against_peers, sampling } => {
            ensure!(
                across.by.is_none() || across.common.format.json,
                "a profile's table is of all nodes together; choose with --node, or add --json for each one's weight"
            );
            observe::across(client, &across, against_peers, &mut Profile::new(&sampling)).await
        }
        Command::Growth(search) => {
            let query = GrowthQuery { scope: search.scope()?, programs: search.programs() };
            Output::new(&search.format).emit(&ask!(client, Request::Growth(query), Response::Growth(found) => found))
        }
        Command::Collect(command) => collect(command, client).await,
        Command::Nodes { nodes, format } => Output::new(&format).emit(
            &ask!(client, Request::Nodes(nodes.narrow(Scope::last(RECENT_SECONDS))?), Response::Nodes(found) => found),
        ),
        Command::Node { name, window, rows, format } => {
            let query = PointsQuery { scope: window.scope(), selection: rows.selection(), by: GroupBy::Nothing };
            let mut report = ask!(client, Request::Node { name, query }, Response::Node(found) => found);
            rows.sort().apply(&mut report.own.points);
            Output::new(&format).emit(&*report)
        }
        Command::Status(format) => {
            Output::new(&format).emit(&ask!(client, Request::Status, Response::Status(found) => found))
        }
        Command::Mark { name } => {
            let (second, missing) = ask!(client, Request::Mark { name: name.clone() }, Response::Marked { second, missing } => (second, missing));
            if !missing.is_empty() {
                render::warn(&format!(
                    "warning: these nodes have not reported up to the mark yet: {}",
                    missing.join(", ")
                ));
            }
            say(&format!("marked {name} at {}", units::moment(second)))
        }
        Command::Token { role, ttl } => {
            say(&ask!(client, Request::Token { role, ttl_seconds: ttl }, Response::Token(token) => token))
        }
        Command::Revoke { name } => {
            say(&ask!(client, Request::Revoke { name: name.clone() }, Response::Done => format!("revoked {name}")))
        }
        Command::Remove { name } => {
            say(&ask!(client, Request::Remove { name: name.clone() }, Response::Done => format!("removed {name}")))
        }
    }
}

async fn collect(command: Collect, client: &mut Client) -> Result<()> {
    match command {
        Collect::Add { program, mut collectors, max_overhead } => {
            collectors.sort();
            collectors.dedup();
            let rule = Rule { programs: program.trim().into(), collectors, max_overhead };
            ask!(client, Request::AddRule(rule), Response::Done => ());
            say(&format!("added the rule for {program}; 'ubdiag cluster collect list' shows its matches"))
        }
        Collect::List(format) => {
            Output::new(&format).emit(&ask!(client, Request::Rules, Response::Rules(found) => found))
        }
        Collect::Remove { rule, program } => {
            let programs = rule.or(program).unwrap_or_default().trim().to_owned();
            say(
                &ask!(client, Request::RemoveRule { programs: programs.clone() }, Response::Done => format!("removed the rule for {programs}")),
            )
        }
    }
}

async fn show(client: &mut Client, options: &Report, output: &mut Output) -> Result<()> {
    let query = options.query()?;
    let mut report = ask!(client, Request::Points(query.clone()), Response::Points(found) => found);
    options.rows.sort().apply(&mut report.points);
    output.emit(&render::cluster::Points(&report, &query.by))
}
