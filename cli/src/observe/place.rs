//! Where the steps of an observation go.

use std::time::Duration;

use anyhow::{Context, Result};
use ubdiag_agent::Job;
use ubdiag_agent::perfpoint::Region;
use ubdiag_protocol::message::{Request, Response};
use ubdiag_protocol::report::{Coverage, JobId, Nodes, Observed, ObservedNodes, Scope, Step, Window};
use ubdiag_protocol::trust::Secret;

use crate::cluster::client::{Client, unexpected};

pub struct Answer {
    pub observed: Observed,
    /// Of many nodes.
    pub coverage: Option<Coverage>,
    pub window: Option<Window>,
}

pub enum Place<'a> {
    Here { region: Box<Region>, job: Option<Job> },
    There { client: &'a mut Client, nodes: Nodes, job: JobId },
}

impl<'a> Place<'a> {
    pub fn here(region: Region) -> Self {
        Self::Here { region: Box::new(region), job: None }
    }

    pub fn on_node(client: &'a mut Client, name: String) -> Self {
        Self::there(client, Nodes::One(name))
    }

    pub fn in_cluster(client: &'a mut Client, scope: Scope) -> Self {
        Self::there(client, Nodes::In(scope))
    }

    fn there(client: &'a mut Client, nodes: Nodes) -> Self {
        let random = Secret::random().digest();
        Self::There { client, nodes, job: JobId::from_le_bytes(std::array::from_fn(|at| random[at])) }
    }

    /// How often to ask whether the targets are still there, which also keeps the job alive.
    pub fn pulse(&self) -> Duration {
        Duration::from_millis(match self {
            Self::Here { .. } => 10,
            Self::There { nodes: Nodes::One(_), .. } => 500,
            Self::There { .. } => 2000,
        })
    }

    /// Later steps go to these nodes only.
    pub fn narrow(&mut self, scope: Scope) {
        if let Self::There { nodes, .. } = self {
            *nodes = Nodes::In(scope);
        }
    }

    pub async fn ask(&mut self, step: Step) -> Result<Answer> {
        let observed = match (self, step) {
            (Self::Here { .. }, Step::Standing(_)) => ubdiag_agent::list_events(),
            (Self::Here { region, job }, Step::Start(observation)) => {
                let (started, observed) = Job::start(*observation, region, &[])?;
                *job = Some(started);
                observed
            }
            (Self::Here { job, .. }, step) => job.as_ref().context("no job has been started")?.ask(step)?,
            (Self::There { client, nodes, job }, step) => {
                match client.call(&Request::Observe { nodes: nodes.clone(), job: *job, step }).await? {
                    Response::Observed(observed) => observed,
                    Response::ObservedNodes(ObservedNodes { observed, coverage, window }) => {
                        return Ok(Answer { observed, coverage: Some(coverage), window });
                    }
                    _ => return Err(unexpected()),
                }
            }
        };
        Ok(Answer { observed, coverage: None, window: None })
    }
}
