//! Answers to operators.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use ubdiag_protocol::clock::SECOND_NS;
use ubdiag_protocol::link::{self, Connection};
use ubdiag_protocol::message::{Answer, NodeRequest, Request, Response};
use ubdiag_protocol::report::{
    CoordinatorRow, Globs, Moment, NodeReport, NodeRow, NodesReport, PointsQuery, Scope, StatusReport, TraceReport,
};
use ubdiag_protocol::trust::{Role, Secret, Token};

use super::Coordinator;
use crate::control::{Caller, Change, Command};
use crate::history::View;
use crate::query::{self, Context, QueryError};

const NODE_TIMEOUT: Duration = Duration::from_secs(5);
const PEER_TIMEOUT: Duration = Duration::from_millis(700);
/// An agent whose clock is this far ahead still collects the calls before a mark under a second before it.
const MARK_MARGIN_NS: u64 = SECOND_NS / 20;
const QUERY_QUEUE: Duration = Duration::from_secs(30);
const MARK_PATIENCE: Duration = Duration::from_secs(4);

impl Coordinator {
    pub(super) async fn answer(&self, request: Request, caller: &Caller, connection: &Connection) -> Answer {
        match request {
            Request::Points(query) => {
                self.query(move |view, context| query::points(view, context, &query)).await.map(Response::Points)
            }
            Request::HeatMap(query) => {
                self.query(move |view, context| query::heat_map(view, context, &query)).await.map(Response::HeatMap)
            }
            Request::History(query) => {
                self.query(move |view, context| query::history(view, context, &query)).await.map(Response::History)
            }
            Request::Nodes(scope) => {
                let mut nodes = self.node_rows();
                nodes.retain(|node| scope.admits(&node.name, &node.labels));
                let coverage = self.query(move |view, context| query::coverage(view, context, &scope)).await?;
                Ok(Response::Nodes(NodesReport { coverage, nodes }))
            }
            Request::Node { name, query } => self.node(&name, query).await,
            Request::OnNode { name, request } => {
                self.node_row(&name)?;
                let what = match request {
                    NodeRequest::Show(_) => "show",
                    NodeRequest::Doctor => "doctor",
                    _ => "list processes",
                };
                tracing::info!(target: "audit", "{}: {what} on {name:?}", caller.name);
                self.ask_node(&name, &request, NODE_TIMEOUT).await
            }
            Request::Correlate(query) => self
                .query(move |view, context| query::correlate(view, context, &query))
                .await
                .map(Response::Correlation),
            Request::Tail { query, percentile } => {
                let (rounds, held_since) = (self.captures.rounds(), self.captures.held_since());
                self.query(move |view, context| query::tail(view, context, &rounds, held_since, &query, percentile))
                    .await
                    .map(Response::Tail)
            }
            Request::Trace { id } => self.trace(id).await,
            Request::Observe { nodes, job, step } => self.observe(caller, nodes, job, step).await,
            Request::Growth(query) => {
                let nodes = self.vitals.nodes();
                self.query(move |view, context| query::growth(view, context, &nodes, &query))
                    .await
                    .map(Response::Growth)
            }
            Request::Outliers(query) => {
                self.query(move |view, context| query::outliers(view, context, &query)).await.map(Response::Outliers)
            }
            Request::Why(query) => {
                let (nodes, rounds, held_since) =
                    (self.vitals.nodes(), self.captures.rounds(), self.captures.held_since());
                let is_live = query.scope.to == Moment::Ago(0);
                let run = move |view: &_, context: &_| query::why(view, context, &nodes, (&rounds, held_since), &query);
                let mut report = self.query(run).await?;
                if is_live {
                    self.add_tcp_paths(&mut report.findings).await;
                }
                Ok(Response::Why(report))
            }
            Request::Diff(query) => {
                let nodes = self.vitals.nodes();
                self.query(move |view, context| query::diff(view, context, &nodes, &query).map(Box::new))
                    .await
                    .map(Response::Diff)
            }
            Request::Rules => {
                let coverage = self.query(|view, context| query::coverage(view, context, &Scope::last(10))).await?;
                Ok(Response::Rules(self.rules(coverage)))
            }
            Request::AddRule(rule) => self.command(caller, Command::AddRule(rule)).await,
            Request::RemoveRule { programs } => self.command(caller, Command::RemoveRule { programs }).await,
            Request::Status => self.status().await,
            Request::Token { role, ttl_seconds } => {
                let (secret, now) = (Secret::random(), self.clock.second());
                // The second that is under way does not count.
                let (now, expires_at) = (now + 1, (now + 1).saturating_add(ttl_seconds));
                self.command(caller, Command::IssueToken { secret: secret.digest(), role, now, expires_at }).await?;
                Ok(Response::Token(Token { role, members: self.state.borrow().members(), secret }.reveal()))
            }
            Request::Mark { name } => self.mark(caller, name).await,
            Request::Revoke { name } if name == caller.name => {
                Err("you cannot revoke yourself; ask another admin".into())
            }
            Request::Remove { name } if name == caller.name => {
                Err("you cannot remove yourself; ask another admin".into())
            }
            Request::Revoke { name } => self.command(caller, Command::Revoke { name }).await,
            Request::Remove { name } => self.remove(caller, name).await,
            Request::Leave => {
                // It is turned out a little later than others would be, so that it gets its answer.
                self.callers.lock().remove(&connection.stable_id());
                let (answer, connection) =
                    (self.command(caller, Command::Remove { name: caller.name.clone() }).await, connection.clone());
                tokio::spawn(async move {
                    let _ = timeout(Duration::from_secs(2), connection.closed()).await;
                    link::Refusal::Unavailable.close(&connection, "the node has asked to leave");
                });
                answer
            }
            Request::Peer(_) => Err("that is for coordinators".into()),
        }
    }

    async fn command(&self, caller: &Caller, command: Command) -> Answer {
        self.control.command(&caller.name, command).await.map(|()| Response::Done).map_err(|error| error.to_string())
    }

    /// Runs off the threads that ingest, and only a few at once.
    pub(super) async fn query<T: Send + 'static>(
        &self,
        run: impl Fn(&View, &Context) -> Result<T, QueryError> + Send + 'static,
    ) -> Result<T, String> {
        let busy = "the coordinator is busy with other queries; try again";
        let turn = timeout(QUERY_QUEUE, self.queries.clone().acquire_owned()).await.map_err(|_| busy)?;
        let history = self.history().map_err(|closing| closing.1)?.0.clone();
        let behind_seconds = Some(self.clock.second().saturating_sub(history.view().sealed_until))
            .filter(|&behind| behind > super::STALLED_SECONDS);
        let context = {
            let state = self.state.borrow();
            Context { members: self.nodes.members(&state), marks: state.marks.clone(), behind_seconds }
        };
        let run = move |view: &View| match run(view, &context) {
            Err(QueryError::Read(error)) => Err(error),
            outcome => Ok(outcome.map_err(|error| error.to_string())),
        };
        let outcome = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            let (stage, outcome) = (ubdiag::start!("Query", "Run"), history.read(run));
            stage.end_with(&outcome);
            outcome
        })
        .await;
        outcome.map_err(|error| error.to_string())?.map_err(|error| error.to_string())?
    }

    fn node_rows(&self) -> Vec<NodeRow> {
        self.nodes.rows(&self.state.borrow(), self.clock.second(), |_| true)
    }

    pub(super) fn node_row(&self, name: &str) -> Result<NodeRow, String> {
        let row = self.nodes.rows(&self.state.borrow(), self.clock.second(), |other| other == name).pop();
        row.ok_or_else(|| format!("no node is named {name:?}; 'ubdiag cluster nodes' lists them"))
    }

    pub(super) async fn ask_node(&self, name: &str, request: &NodeRequest, patience: Duration) -> Answer {
        let connection = self.nodes.connection(name).ok_or_else(|| format!("the node {name} is not connected"))?;
        match timeout(patience, link::call(&connection, request)).await {
            Ok(Ok(answer)) => answer.map_err(|error| format!("the node {name}: {error}")),
            Ok(Err(error)) => Err(format!("the node {name} did not answer: {error}")),
            Err(_) => Err(format!("the node {name} did not answer within {} s", patience.as_secs())),
        }
    }

    async fn node(&self, name: &str, query: PointsQuery) -> Answer {
        let node = self.node_row(name)?;
        let only_this = Globs::from(vec![name.to_owned()]);
        let both = self.query(move |view, context| {
            let scope = Scope { nodes: only_this.clone(), labels: Default::default(), ..query.scope.clone() };
            Ok((
                query::points(view, context, &PointsQuery { scope, ..query.clone() })?,
                query::points(view, context, &query)?,
            ))
        });
        let (both, processes) = tokio::join!(both, self.ask_node(name, &NodeRequest::Processes, NODE_TIMEOUT));
        let processes = processes.and_then(|response| match response {
            Response::Processes(report) => Ok(report),
            _ => Err("unexpected answer".into()),
        });
        both.map(|(own, cluster)| {
            Response::Node(Box::new(NodeReport {
                node,
                processes,
                watched: self.vitals.watched(name, own.window),
                own,
                cluster: cluster.points,
            }))
        })
    }

    async fn trace(&self, id: u64) -> Answer {
        let rounds = self.captures.rounds();
        let report = self
            .query(move |view, context| {
                Ok(TraceReport {
                    id,
                    coverage: query::coverage(view, context, &Scope::last(10))?,
                    traces: query::traces(context, &rounds, id),
                })
            })
            .await?;
        if !report.traces.is_empty() {
            Ok(Response::Trace(report))
        } else if self.captures.has_expired(id) {
            Err(format!("the request {id:#x} was captured, but its trace has expired to make room for newer ones"))
        } else {
            let uptime = self.history().map_or(0, |(_, since)| since.elapsed().as_secs());
            Err(format!(
                "the request {id:#x} was never captured in the {uptime} s that this coordinator has run; slow and failed requests and a sample of the others are, 2 s after they end"
            ))
        }
    }

    async fn status(&self) -> Answer {
        let (own, voters) = (self.identity.address(), self.control.voters());
        let describe = async |address: String| {
            let ask = async {
                Ok::<_, crate::peers::PeerError>((
                    self.peers.health(&address).await?,
                    self.peers.pulse(&address).await?.is_leader,
                ))
            };
            let answer = match address == own {
                true => Ok((self.health(), self.control.is_leader())),
                false => timeout(PEER_TIMEOUT, ask)
                    .await
                    .map_or(Err("no answer".into()), |answer| answer.map_err(|error| error.to_string())),
            };
            let is_leader = answer.as_ref().is_ok_and(|(_, is_leader)| *is_leader);
            (
                CoordinatorRow {
                    voter: voters.contains(&address),
                    address: address.clone(),
                    health: answer.map(|(health, _)| health),
                },
                is_leader,
            )
        };
        let addresses = self.state.borrow().members().addresses;
        let described = join_all(addresses.into_iter().map(describe)).await;
        let coverage = self.query(|view, context| query::coverage(view, context, &Scope::last(10))).await?;
        let state = self.state.borrow();
        let operators = state.with_role(Role::Admin).chain(state.with_role(Role::Viewer));
        let mut marks: Vec<_> = state.marks.iter().map(|(name, &second)| (name.clone(), second)).collect();
        marks.sort_by_key(|&(_, second)| second);
        Ok(Response::Status(StatusReport {
            answered_by: own.to_owned(),
            leader: described.iter().find(|(_, is_leader)| *is_leader).map(|(row, _)| row.address.clone()),
            coordinators: described.into_iter().map(|(row, _)| row).collect(),
            operators: operators.map(|(name, identity)| (name.clone(), identity.role, identity.is_revoked)).collect(),
            marks,
            coverage,
        }))
    }

    /// Calls that ended before the request lie before the mark, and calls that end after the answer lie after it.
    async fn mark(&self, caller: &Caller, name: String) -> Answer {
        ubdiag_protocol::report::check_mark_name(&name)?;
        let (mut second, mut tries) = (0, 0..3);
        // A mark that was slow to commit may lie inside a block that has been rolled up meanwhile.
        while second < self.clock.second() {
            tries.next().ok_or("the coordinators are too slow to place a mark in its second; see to their disks")?;
            second = (self.clock.now_ns() + MARK_MARGIN_NS) / SECOND_NS + 1;
            self.command(caller, Command::Mark { name: name.clone(), second }).await?;
        }
        let deadline = Instant::now() + MARK_PATIENCE;
        let history = &self.history().map_err(|closing| closing.1)?.0;
        while Instant::now() < deadline && (self.nodes.behind(second) > 0 || !history.has_sealed(second)) {
            sleep(Duration::from_millis(20)).await;
        }
        let state = self.state.borrow();
        Ok(Response::Marked { second, missing: self.nodes.silent_since(&state, second) })
    }

    async fn remove(&self, caller: &Caller, name: String) -> Answer {
        let command = Command::Remove { name: name.clone() };
        if self.state.borrow().identities.get(&name).is_some_and(|identity| identity.role == Role::Coordinator) {
            self.state.borrow().check(&command)?;
            // Its vote goes first. It may be needed for that very change.
            self.control
                .change(&caller.name, Change::RemoveCoordinator { address: name })
                .await
                .map_err(|error| error.to_string())?;
        }
        self.command(caller, command).await
    }
}
