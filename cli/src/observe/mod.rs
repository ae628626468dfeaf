//! Running an observation here, on one node or on many, and printing its reports.

mod launch;
pub mod memory;
mod place;

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use ubdiag_protocol::report::{Apart, Coverage, Findings, Observation, Observed, ProcessName, Step, Subject, Targets};

pub use self::launch::run;
use self::place::Place;
use crate::args::observe::{Across, Common, OneHost};
use crate::cluster::client::Client;
use crate::render::{self, Output};
use crate::stop;

/// One kind of report, from its request to its printing.
pub trait View {
    fn subject(&self, reach: Reach, duration: Option<Duration>) -> Subject;
    /// `findings` is `None` if no process had any.
    fn show(&mut self, findings: Option<Findings>, about: &About, output: &mut Output) -> Result<()>;
    /// How programs come to be in the cluster's report without a job.
    fn standing_advice(&self) -> &'static str;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Here,
    Node,
    Cluster,
}

/// What a report says besides its findings.
pub struct About {
    /// Of a report on the cluster.
    pub coverage: Option<Coverage>,
    pub apart: Apart,
    pub notes: Vec<String>,
    pub is_last: bool,
}

pub fn on_one_host(common: &Common, host: &OneHost, view: &mut impl View) -> Result<()> {
    stop::block_on(async {
        let mut client = host.node.as_ref().map(|_| Client::open(&host.operator)).transpose()?;
        let (place, reach) = match host.node.clone().zip(client.as_mut()) {
            Some((name, client)) => (Place::on_node(client, name), Reach::Node),
            None => (Place::here(crate::config::Config::for_command(&host.settings)?.region), Reach::Here),
        };
        let is_single = common.format.json && common.duration.is_some();
        let mut session = Session::new(place, common, view, reach, Apart::Processes);
        session.run(Some(host.interval).filter(|_| !is_single)).await
    })
}

pub async fn across(client: &mut Client, options: &Across, view: &mut impl View) -> Result<()> {
    let place = Place::in_cluster(client, options.nodes.narrow(options.window.scope())?);
    let mut session = Session::new(place, &options.common, view, Reach::Cluster, options.by.unwrap_or_default());
    if options.window.is_given() {
        session.notes.push("these are the figures of now; 'cluster growth' looks back over a window".into());
    }
    if options.common.duration.is_some() {
        return session.run(None).await;
    }
    let (observed, coverage) = session.place.ask(Step::Standing(Box::new(session.observation.clone()))).await?;
    if observed.processes == 0 {
        session
            .notes
            .push(format!("the agents have nothing on a matching process; {}", session.view.standing_advice()));
    }
    session.show(observed, coverage, true)
}

struct Session<'a, V> {
    place: Place<'a>,
    observation: Observation,
    view: &'a mut V,
    output: Output,
    notes: Vec<String>,
}

impl<'a, V: View> Session<'a, V> {
    fn new(place: Place<'a>, common: &Common, view: &'a mut V, reach: Reach, apart: Apart) -> Self {
        let (subject, duration) = (view.subject(reach, common.duration), common.duration);
        let observation =
            Observation { targets: common.targets(), subject, duration, max_overhead: common.max_overhead, apart };
        Self { place, observation, view, output: Output::new(&common.format), notes: Vec::new() }
    }

    /// With an `interval` it also reports on the way.
    async fn run(&mut self, interval: Option<Duration>) -> Result<()> {
        let (interrupted, apart) = (stop::on_signal()?, self.observation.apart);
        let (started, coverage) = self.place.ask(Step::Start(Box::new(self.observation.clone()))).await?;
        if started.processes == 0 {
            return Err(self.explain_nothing(&started, coverage));
        }
        let plural = if started.processes == 1 { "" } else { "es" };
        render::print_to_stderr(&format!("ubdiag: attached to {} process{plural}\n", started.processes));
        let duration = self.observation.duration;
        let followed = tokio::select! {
            () = interrupted => Ok(()),
            () = stop::after(duration) => Ok(()),
            followed = self.follow(interval) => followed,
        };
        // Also after a failure, so that the probes come out at once.
        let finished = self.place.ask(Step::Finish(apart)).await;
        let (finished, coverage) = followed.and(finished)?;
        if finished.processes == 0 && (coverage.is_none() || !finished.failures.is_empty()) {
            return Err(describe(&finished.failures)
                .unwrap_or(anyhow!("the job is gone: its agent restarted, or did not hear from us in time")));
        }
        if let Some(lost @ 1..) = started.processes.checked_sub(finished.processes + finished.failures.len() as u32) {
            self.notes.push(format!("{lost} processes are left out, as their agents restarted or fell silent"));
        }
        self.show(finished, coverage, true)
    }

    /// Returns when all targets have ended.
    async fn follow(&mut self, interval: Option<Duration>) -> Result<()> {
        let began = Instant::now();
        let is_before_the_end = |due: &Duration| self.observation.duration.is_none_or(|duration| *due < duration);
        let (mut due, duration) = (interval.filter(is_before_the_end), self.observation.duration);
        loop {
            let until_due = due.map_or(Duration::MAX, |due| due.saturating_sub(began.elapsed()));
            tokio::time::sleep(until_due.min(self.place.pulse())).await;
            let is_due = due.is_some_and(|due| due <= began.elapsed());
            let (observed, coverage) =
                self.place.ask(if is_due { Step::Look(self.observation.apart) } else { Step::Renew }).await?;
            if observed.running == 0 && coverage.as_ref().is_none_or(|coverage| coverage.missing.is_empty())
                || is_due && observed.processes == 0
            {
                return Ok(());
            }
            if is_due {
                self.output.repeat();
                self.show(observed, coverage, false)?;
                let next =
                    due.zip(interval).map(|(due, interval)| (due + interval).max(began.elapsed() + interval / 2));
                due = next.filter(|&next| duration.is_none_or(|duration| next < duration));
            }
        }
    }

    fn explain_nothing(&self, started: &Observed, coverage: Option<Coverage>) -> anyhow::Error {
        let silent = coverage.map(|coverage| coverage.notes.join("; ")).filter(|notes| !notes.is_empty());
        let silent = silent.map_or(String::new(), |notes| format!(" ({notes})"));
        describe(&started.failures).unwrap_or_else(|| match &self.observation.targets {
            Targets::Watched => anyhow!("the agents watch no process{silent}; name one with --program"),
            targets => {
                anyhow!("no running process matches {targets}{silent}; --program takes whole names, with * and ?")
            }
        })
    }

    fn show(&mut self, observed: Observed, coverage: Option<Coverage>, is_last: bool) -> Result<()> {
        let failures =
            observed.failures.into_iter().map(|(process, cause)| (process, format!("not observed: {cause}")));
        let notes = self.notes.iter().cloned().chain(condense(failures.chain(observed.notes).collect())).collect();
        if is_last {
            self.output.stop_repeating()?;
        }
        self.view.show(
            observed.findings,
            &About { coverage, apart: self.observation.apart, notes, is_last },
            &mut self.output,
        )
    }
}

fn describe(failures: &[(ProcessName, String)]) -> Option<anyhow::Error> {
    condense(failures.to_vec()).into_iter().next().map(anyhow::Error::msg)
}

/// A thousand nodes with the same trouble take one line.
fn condense(mut notes: Vec<(ProcessName, String)>) -> Vec<String> {
    const MOST: usize = 20;
    notes.sort();
    let mut counted = Vec::from_iter(notes.into_iter().map(|(process, note)| (process, note, 0)));
    let without_figures = |(_, note, _): &(_, String, _)| note.replace(|letter: char| letter.is_ascii_digit(), "");
    ubdiag_protocol::report::merge_by_key(&mut counted, without_figures, |first, _| first.2 += 1);
    let more =
        counted.len().checked_sub(MOST).filter(|&more| more > 0).map(|more| format!("{more} more notes are left out"));
    let line = |(process, note, others)| match others {
        0 => format!("{process}: {note}"),
        others => format!("{process} and {others} more: {note}"),
    };
    counted.into_iter().take(MOST).map(line).chain(more).collect()
}

fn unexpected<T>() -> Result<T> {
    bail!("the node answered another question than was asked")
}
