//! `ubdiag demo`: a real cluster on loopback with a planted fault, and the reports that find it.
//!
//! A supervisor process owns the cluster. It takes everything down when it is told to, or without `--keep` when the
//! demo dies, however that happens.

mod supervisor;

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::Instant;
use ubdiag_protocol::message::{Request, Response};
use ubdiag_protocol::report::{DiagnosisQuery, PointQuery, Scope};

use crate::args::OperatorFile;
use crate::args::daemons::Demo;
use crate::cluster::client::Client;
use crate::render::requests::id_text;
use crate::render::{print, progress, say};
use crate::{cluster, stop};

const WARM_UP: Duration = Duration::from_secs(5);
const WHOLE_RUN: Duration = Duration::from_secs(45);
const LONGEST_WAIT: Duration = Duration::from_secs(20);
const FAULTY_NODE: &str = "node-2";

/// Takes the cluster down when dropped.
struct Running(Option<Child>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(supervisor) = &mut self.0 {
            let _ = kill_process(Pid::from_child(supervisor), Signal::TERM);
            let _ = supervisor.wait();
        }
    }
}

pub fn run(options: &Demo) -> Result<()> {
    if options.supervise {
        return stop::block_on(supervisor::run(options));
    }
    stop::block_on(async {
        let interrupted = stop::on_signal()?;
        say("Starting a coordinator, three agents and a sharded key-value store on loopback.")?;
        say(&format!(
            "The storage node on {FAULTY_NODE} has a planted fault, {}, which strikes one call in twenty.",
            options.fault
        ))?;
        let (mut running, admin_file) = start(options)?;
        let tour = async {
            let end = Instant::now() + if options.keep { WARM_UP } else { options.duration.unwrap_or(WHOLE_RUN) };
            progress::wait("Collecting", WARM_UP).await;
            tour(&mut Client::open(&OperatorFile { path: Some(admin_file.clone().into()) })?, end).await
        };
        tokio::select! {
            toured = tour => toured?,
            () = interrupted => return Ok(()),
        }
        match running.0.take_if(|_| options.keep) {
            Some(supervisor) => suggest(&admin_file, supervisor.id()),
            None => say("Stopping the demo. 'ubdiag demo --keep' leaves it running for you to try."),
        }
    })
}

/// Also returns the path of the operator's file.
fn start(options: &Demo) -> Result<(Running, String)> {
    let mut command = std::process::Command::new(std::env::current_exe()?);
    command.args(["demo", "--supervise", "--fault", &options.fault.to_string()]).args(options.keep.then_some("--keep"));
    command.args(
        options
            .duration
            .filter(|_| options.keep)
            .map(|duration| format!("--duration={}", humantime::format_duration(duration + WARM_UP))),
    );
    // In a group of its own, so that Ctrl-C reaches only this process, which then takes things down in order.
    let mut supervisor =
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut lines = BufReader::new(supervisor.stdout.take().context("no pipe")?).lines();
    let (running, line) = (Running(Some(supervisor)), lines.next().transpose()?.unwrap_or_default());
    match line.strip_prefix(supervisor::READY) {
        Some(admin_file) => Ok((running, admin_file.to_owned())),
        None => bail!("the demo could not start: {line}"),
    }
}

/// `correlate` needs more seconds than the rest, so it comes last, at `end`.
async fn tour(client: &mut Client, end: Instant) -> Result<()> {
    step(client, "All points, merged across the nodes:", "cluster show").await?;
    step(client, "Where the slowest reads spend their time:", "cluster tail Client.Get --percentile 99").await?;
    let query = PointQuery { point: "Client.Get".into(), programs: Default::default(), scope: Scope::last(300) };
    if let Response::Tail(report) = client.call(&Request::Tail { query, percentile: 99.0 }).await?
        && let Some(&id) = report.examples.first()
    {
        step(client, "One of them:", &format!("cluster trace {}", id_text(id))).await?;
    }
    step(client, "That node beside the cluster:", &format!("cluster node {FAULTY_NODE} --filter Store.*")).await?;
    step(client, "What the callers see of each storage node:", "cluster show --by peer --filter Client.Transfer")
        .await?;
    if end > Instant::now() {
        say("Collecting a few more seconds, to find the same fault without request ids.")?;
        progress::wait("Collecting", end - Instant::now()).await;
        step(client, "What moves with the reads' latency:", "cluster correlate Client.Get").await?;
    }
    let finding = tokio::time::timeout(LONGEST_WAIT, until_something_is_found(client));
    progress::during(progress::timed("Collecting", None), finding).await.unwrap_or(Ok(()))?;
    step(client, "And in one command, which is told nothing:", "cluster why").await
}

/// A fault shows only once it has lasted for some seconds.
async fn until_something_is_found(client: &mut Client) -> Result<()> {
    let request = Request::Why(DiagnosisQuery { scope: Scope::last(300), programs: Default::default(), point: None });
    while matches!(client.call(&request).await?, Response::Why(report) if report.findings.is_empty()) {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

async fn step(client: &mut Client, title: &str, words: &str) -> Result<()> {
    print(&format!("\n{title}\n$ ubdiag {}\n", words.replace("Store.*", "'Store.*'")))?;
    cluster::execute_words(words.split(' ').skip(1).map(String::from), client).await
}

fn suggest(admin_file: &str, supervisor: u32) -> Result<()> {
    let quote = |path: &str| shlex::try_quote(path).map(String::from);
    let (file, ubdiag) = (quote(admin_file)?, quote(&std::env::current_exe()?.to_string_lossy())?);
    let commands = [
        "cluster why",
        "cluster ui",
        "cluster watch --last 5s",
        "cluster history 'Store.*'",
        "cluster show --by process",
        "cluster correlate Client.Get",
        "cluster links",
        "cluster nodes",
        "cluster status",
        "show --node node-2 --detail",
    ];
    let commands: String = commands.map(|command| format!("  {ubdiag} {command}\n")).concat();
    print(&format!(
        "The demo is still running. Try:\n\n  export UBDIAG_CLUSTER={file}\n{commands}\nThis stops it and removes its files:\n\n  kill {supervisor}\n"
    ))
}
