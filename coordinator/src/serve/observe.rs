//! Passing the steps of a job on to nodes, and merging what they find.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};
use ubdiag_protocol::message::{Answer, NodeRequest, Response};
use ubdiag_protocol::report::{
    Apart, Coverage, JobId, Nodes, Observed, ObservedNodes, RulesReport, Scope, Step, Subject,
};

use super::Coordinator;
use crate::control::Caller;
use crate::query;

const NODES_AT_ONCE: usize = 512;
/// Rows are merged after this many answers, so that a large cluster's do not pile up.
const ANSWERS_BETWEEN_MERGES: u32 = 64;
/// Less than a job's first lease.
const START_PATIENCE: Duration = Duration::from_secs(30);
const MOST_NOTES: usize = 10;

impl Coordinator {
    pub(super) async fn observe(&self, caller: &Caller, nodes: Nodes, job: JobId, step: Step) -> Answer {
        if let Step::Start(observation) = &step {
            let place = match &nodes {
                Nodes::One(name) => format!("{name:?}"),
                Nodes::In(scope) => format!(
                    "the nodes {:?} with the labels {:?}",
                    Vec::<String>::from(scope.nodes.clone()),
                    scope.labels
                ),
            };
            let (command, budget) = (observation.subject.command(), observation.max_overhead);
            tracing::info!(target: "audit", "{}: {command} of {} on {place}, with the overhead budget {budget:?}", caller.name, observation.targets);
        }
        match nodes {
            Nodes::One(name) => {
                self.node_row(&name)?;
                self.observe_on(&name, job, &step).await.map(Response::Observed)
            }
            Nodes::In(scope) => match step {
                Step::Standing(observation) if matches!(observation.subject, Subject::Counters(_)) => {
                    let nodes = self.vitals.nodes();
                    let run = move |view: &_, context: &_| {
                        query::counters(view, context, &nodes, (&scope, &observation.targets, observation.apart))
                    };
                    self.query(run).await.map(Response::ObservedNodes)
                }
                step => Ok(Response::ObservedNodes(self.observe_in(&scope, job, &step).await)),
            },
        }
    }

    async fn observe_on(&self, name: &str, job: JobId, step: &Step) -> Result<Observed, String> {
        // Naming stacks may mean reading gigabytes of debug information.
        let patience = match step {
            Step::Renew => Duration::from_secs(4),
            Step::Standing(_) | Step::Start(_) => START_PATIENCE,
            Step::Look(_) | Step::Finish(_) => Duration::from_secs(90),
        };
        let Response::Observed(mut observed) =
            self.ask_node(name, &NodeRequest::Observe { job, step: step.clone() }, patience).await?
        else {
            return Err(format!("the node {name} answered another question"));
        };
        // An agent speaks only for its own name.
        observed.rename(|process| name.clone_into(&mut process.node));
        Ok(observed)
    }

    async fn observe_in(&self, scope: &Scope, job: JobId, step: &Step) -> ObservedNodes {
        let names = self.names_in(scope);
        let (mut observed, mut coverage) =
            (Observed::default(), Coverage { expected: names.len() as u32, ..Coverage::default() });
        // Jobs are renewed only once all have started, so slow nodes together must not outlast the others' leases.
        let deadline = matches!(step, Step::Start(_)).then(|| Instant::now() + START_PATIENCE);
        let ask = |name: String| async move {
            let answer = match deadline {
                Some(deadline) => timeout_at(deadline, self.observe_on(&name, job, step)).await,
                None => Ok(self.observe_on(&name, job, step).await),
            };
            (answer.unwrap_or_else(|_| Err(format!("the node {name} did not start in time"))), name)
        };
        let mut answers = futures_util::stream::iter(names).map(ask).buffer_unordered(NODES_AT_ONCE);
        while let Some((answer, name)) = answers.next().await {
            match answer {
                Ok(own) => {
                    coverage.reporting += 1;
                    observed.absorb(own);
                    if coverage.reporting % ANSWERS_BETWEEN_MERGES == 0 && step.apart() == Apart::Programs {
                        tokio::task::block_in_place(|| observed.combine(step.apart()));
                    }
                }
                Err(error) => {
                    coverage.missing.push(name);
                    coverage.notes.extend(Some(error).filter(|_| coverage.notes.len() < MOST_NOTES));
                }
            }
        }
        tokio::task::block_in_place(|| observed.combine(step.apart()));
        coverage.missing.sort();
        coverage
            .notes
            .extend((coverage.expected == 0).then(|| "no node matches; 'ubdiag cluster nodes' lists them".into()));
        ObservedNodes { observed, coverage, window: None }
    }

    fn names_in(&self, scope: &Scope) -> Vec<String> {
        let members = self.nodes.members(&self.state.borrow()).into_iter().map(|member| member.node);
        members.filter(|node| scope.admits(&node.name, &node.labels)).map(|node| node.name.clone()).collect()
    }

    pub(super) fn rules(&self, coverage: Coverage) -> RulesReport {
        let (nodes, names) = (self.vitals.nodes(), self.names_in(&Scope::last(0)));
        let statuses = |programs: &str| {
            let reporting = names.iter().filter(|name| coverage.missing.binary_search(name).is_err());
            let of_node = |name: &String| {
                nodes
                    .get(name)?
                    .rules
                    .iter()
                    .find(|status| status.programs == programs)
                    .map(|status| (name.clone(), status.clone()))
            };
            reporting.filter_map(of_node).collect()
        };
        let rules = self.state.borrow().rules.iter().map(|rule| (rule.clone(), statuses(&rule.programs))).collect();
        RulesReport { coverage, rules }
    }
}
