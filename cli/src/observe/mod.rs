//! Running an observation here, on one node or on many, and printing its reports.

pub mod cachestat;
pub mod launch;
pub mod memory;
mod notes;
mod place;
pub mod profile;

use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use ubdiag_protocol::report::{
    Apart, Coverage, Findings, Globs, Observation, Observed, Scope, Step, Subject, Targets, Window,
};

use self::launch::Launched;
use self::place::{Answer, Place};
use crate::args::observe::{Across, Common, OneHost};
use crate::cluster::client::Client;
use crate::render::{self, Output, progress};
use crate::stop;

/// Of a job on many nodes that has no standing figures to fall back on.
const CLUSTER_DURATION: Duration = Duration::from_secs(10);

/// One kind of report, from its request to its printing.
pub trait View {
    fn subject(&self, reach: Reach, duration: Option<Duration>) -> Subject;
    fn style(&self) -> Style;
    /// `findings` is `None` if no process had any.
    fn show(&mut self, findings: Option<Findings>, about: &About, output: &mut Output) -> Result<()>;
    /// The part of the findings that is to be compared with the rest.
    fn take_own(&mut self, _: Option<Findings>) -> Result<()> {
        Ok(())
    }
    /// Whether its last report also goes to a file.
    fn exports(&self) -> bool {
        false
    }
    /// How programs come to be in the cluster's report without a job.
    fn standing_advice(&self) -> &'static str {
        "name one with --program"
    }
}

#[derive(Clone, Copy)]
pub struct Style {
    /// It reports at each interval, and the agents collect it by themselves.
    pub repeats: bool,
    /// On a terminal each report takes the place of the last.
    pub redraws: bool,
    /// `--tid` and `--all`
    pub takes_threads: bool,
    /// The coordinators keep it over time.
    pub has_history: bool,
}

impl Style {
    const REPEATING: Self = Self { repeats: true, redraws: true, takes_threads: false, has_history: false };
    const AT_THE_END: Self = Self { repeats: false, redraws: false, takes_threads: true, has_history: false };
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
    pub window: Option<Window>,
    pub apart: Apart,
    pub notes: Vec<String>,
    pub is_last: bool,
}

/// With a `command`, that is launched and is the target.
pub fn on_one_host(common: &Common, host: &OneHost, command: &[OsString], view: &mut impl View) -> Result<()> {
    if let Some((pid, tid)) = common.pid.zip(common.tid).filter(|_| host.node.is_none()) {
        ensure!(std::fs::exists(format!("/proc/{pid}/task/{tid}"))?, "process {pid} has no thread {tid}");
    }
    stop::block_on(async {
        let mut client = host.node.as_ref().map(|_| Client::open(&host.operator)).transpose()?;
        let (place, reach) = match host.node.clone().zip(client.as_mut()) {
            Some((name, client)) => (Place::on_node(client, name), Reach::Node),
            None => (Place::here(crate::config::Config::for_command(&host.settings)?.region), Reach::Here),
        };
        let repeats = view.style().repeats && !(common.format.json && common.duration.is_some());
        let mut session = Session::new(place, common, view, reach, Apart::Processes)?;
        if session.observation.subject == Subject::Events {
            return session.standing().await;
        }
        session.launched = (!command.is_empty()).then(|| Launched::prepare(command, common.format.json)).transpose()?;
        if let Some(launched) = &session.launched {
            session.observation.targets = Targets::Launched(launched.pid());
        }
        session.run(Some(host.interval).filter(|_| repeats), None).await
    })
}

/// With `against_peers`, the nodes that `--node` names are compared with all others.
pub async fn across(client: &mut Client, options: &Across, against_peers: bool, view: &mut impl View) -> Result<()> {
    let (chosen, style) = (options.nodes.narrow(options.window.scope())?, view.style());
    let scope = if against_peers { Scope { nodes: Globs::default(), ..chosen.clone() } } else { chosen.clone() };
    let mut session = Session::new(
        Place::in_cluster(client, scope),
        &options.common,
        view,
        Reach::Cluster,
        options.by.unwrap_or_default(),
    )?;
    if !style.repeats {
        session.observation.duration.get_or_insert(CLUSTER_DURATION);
    }
    let is_job = session.observation.duration.is_some();
    ensure!(is_job || !options.common.all && options.common.tid.is_none(), "--all and --tid need --duration");
    if options.window.is_given() && (is_job || !style.has_history) {
        session.notes.push("the window is not used: these are the figures of now".into());
    }
    if is_job { session.run(None, against_peers.then_some(chosen)).await } else { session.standing().await }
}

struct Session<'a, V> {
    place: Place<'a>,
    observation: Observation,
    view: &'a mut V,
    output: Output,
    notes: Vec<String>,
    launched: Option<Launched>,
}

impl<'a, V: View> Session<'a, V> {
    fn new(place: Place<'a>, common: &Common, view: &'a mut V, reach: Reach, apart: Apart) -> Result<Self> {
        let (targets, subject, duration) = (common.targets(), view.subject(reach, common.duration), common.duration);
        let is_of_processes = !matches!(targets, Targets::Thread(_) | Targets::Host);
        ensure!(
            is_of_processes || view.style().takes_threads,
            "{} observes whole processes; use --pid or --program",
            subject.command()
        );
        let observation = Observation { targets, subject, duration, max_overhead: common.max_overhead, apart };
        let lacks_ages =
            reach != Reach::Here && matches!(&observation.subject, Subject::Keys(keys) if keys.leak_age.is_none());
        let mut session =
            Self { place, observation, view, output: Output::new(&common.format), notes: Vec::new(), launched: None };
        if lacks_ages {
            session.advise("the ages of objects are not measured: add --leak-age and --duration".into());
        }
        Ok(session)
    }

    /// The web page says such things in its own terms.
    fn advise(&mut self, note: String) {
        self.notes.extend((!render::is_captured()).then_some(note));
    }

    async fn standing(&mut self) -> Result<()> {
        let answer = self.place.ask(Step::Standing(Box::new(self.observation.clone()))).await?;
        let is_explained =
            answer.window.is_some() && answer.coverage.as_ref().is_some_and(|coverage| !coverage.notes.is_empty());
        if answer.observed.processes == 0 && !is_explained {
            self.advise(format!("the agents have nothing on a matching process; {}", self.view.standing_advice()));
        }
        self.show(answer, true)
    }

    /// With an `interval` it also reports on the way. `own` are the nodes to compare with the rest.
    async fn run(&mut self, interval: Option<Duration>, own: Option<Scope>) -> Result<()> {
        let (interrupted, apart, duration) = (stop::on_signal()?, self.observation.apart, self.observation.duration);
        let started = self.ask_unless_interrupted(Step::Start(Box::new(self.observation.clone()))).await?;
        let processes = started.observed.processes;
        if processes == 0 {
            return Err(self.explain_nothing(started));
        }
        let whom = if processes == 1 { self.observation.targets.to_string() } else { format!("{processes} processes") };
        let until = if duration.is_none() && interval.is_none() && self.launched.is_none() {
            "; Ctrl-C ends it and prints the report"
        } else {
            ""
        };
        render::print_to_stderr(&format!("ubdiag: attached to {}{until}\n", render::safe(&whom)));
        self.launched.as_ref().map(Launched::release).transpose()?;
        // Reports on the way are progress enough, and a launched program has the terminal.
        let is_silent = interval.is_none() && self.launched.is_none();
        let following = async {
            tokio::select! {
                () = interrupted => Ok(()),
                () = stop::after(duration) => Ok(()),
                followed = self.follow(interval) => followed,
            }
        };
        let followed = if is_silent {
            progress::during(progress::timed("Measuring", duration), following).await
        } else {
            following.await
        };
        // Also after a failure, so that the probes come out at once.
        let finished = self.ask_unless_interrupted(Step::Finish(apart)).await;
        let shown = async { self.conclude(finished?, processes, own).await }.await;
        // A reader that has left is the least of troubles, and must not hide a file that could not be written.
        if followed.as_ref().is_err_and(|error| error.is::<render::ReaderLeft>()) { shown } else { followed.and(shown) }
    }

    /// `processes` is how many the job began with.
    async fn conclude(&mut self, finished: Answer, processes: u32, own: Option<Scope>) -> Result<()> {
        self.notes.extend(self.launched.take().map(Launched::end).transpose()?.flatten());
        let Observed { processes: left, failures, .. } = &finished.observed;
        if *left == 0 {
            return Err(notes::first_failure(failures)
                .unwrap_or(anyhow!("the job is gone: its agent restarted, or did not hear from us in time")));
        }
        if let Some(lost @ 1..) = processes.checked_sub(left + failures.len() as u32) {
            self.notes.push(format!("{lost} processes are left out, as their agents restarted or fell silent"));
        }
        if let Some(own) = own {
            self.place.narrow(own);
            self.view.take_own(self.place.ask(Step::Finish(self.observation.apart)).await?.observed.findings)?;
        }
        self.show(finished, true)
    }

    /// A node may take minutes. Its job ends by itself once nobody renews it.
    async fn ask_unless_interrupted(&mut self, step: Step) -> Result<Answer> {
        let interrupted = stop::on_signal()?;
        tokio::select! {
            biased;
            answer = self.place.ask(step) => answer,
            () = interrupted => bail!("interrupted while waiting for the nodes"),
        }
    }

    /// Returns when all targets have ended.
    async fn follow(&mut self, interval: Option<Duration>) -> Result<()> {
        let (began, duration) = (Instant::now(), self.observation.duration);
        let is_before_the_end = |due: &Duration| duration.is_none_or(|duration| *due < duration);
        let mut due = interval.filter(is_before_the_end);
        loop {
            let until_due = due.map_or(Duration::MAX, |due| due.saturating_sub(began.elapsed()));
            tokio::time::sleep(until_due.min(self.place.pulse())).await;
            let is_due = due.is_some_and(|due| due <= began.elapsed());
            let answer = self.place.ask(if is_due { Step::Look(self.observation.apart) } else { Step::Renew }).await?;
            let have_all_answered = answer.coverage.as_ref().is_none_or(|coverage| coverage.missing.is_empty());
            if answer.observed.running == 0 && have_all_answered || is_due && answer.observed.processes == 0 {
                return Ok(());
            }
            if is_due {
                if self.view.style().redraws {
                    self.output.repeat();
                }
                match self.show(answer, false) {
                    // The file is still to cover the whole time.
                    Err(error) if error.is::<render::ReaderLeft>() && duration.is_some() && self.view.exports() => {
                        due = None
                    }
                    shown => shown?,
                }
                due = due
                    .zip(interval)
                    .map(|(due, interval)| (due + interval).max(began.elapsed() + interval / 2))
                    .filter(is_before_the_end);
            }
        }
    }

    fn explain_nothing(&self, Answer { observed, coverage, .. }: Answer) -> anyhow::Error {
        let silent = coverage.map(|coverage| coverage.notes.join("; ")).filter(|notes| !notes.is_empty());
        let silent = silent.map_or(String::new(), |notes| format!(" ({notes})"));
        notes::first_failure(&observed.failures).unwrap_or_else(|| match &self.observation.targets {
            Targets::Watched => anyhow!("the agents watch no process{silent}; name one with --program"),
            targets => {
                anyhow!("no running process matches {targets}{silent}; --program takes whole names, with * and ?")
            }
        })
    }

    fn show(&mut self, Answer { observed, coverage, window }: Answer, is_last: bool) -> Result<()> {
        let failures =
            observed.failures.into_iter().map(|(process, cause)| (process, format!("not observed: {cause}")));
        let notes =
            self.notes.iter().cloned().chain(notes::condense(failures.chain(observed.notes).collect())).collect();
        if is_last {
            self.output.stop_repeating();
        }
        self.view.show(
            observed.findings,
            &About { coverage, window, apart: self.observation.apart, notes, is_last },
            &mut self.output,
        )
    }
}

fn unexpected<T>() -> Result<T> {
    bail!("the node answered another question than was asked")
}
