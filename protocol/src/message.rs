//! What is said over a connection.
//!
//! The client opens a stream and sends a [`Hello`]. The coordinator answers with a [`Welcome`], or closes the
//! connection with a [`Refusal`](crate::link::Refusal). An agent then keeps that stream for [`Upstream`] and
//! [`Downstream`] messages. It sends its backlog on a one-way stream. Every other stream carries one request and its answer: a [`Request`] to the coordinator,
//! or a [`NodeRequest`] from it. Requests are typed, and hold no command line and no path. A datagram from an
//! agent is a clock probe: its own time, which comes back with a [`Reading`].

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::batch::{Batch, NameSet, Receipts};
use crate::capture::{Fetch, Fetched, Nominations};
use crate::clock::Reading;
use crate::report::{
    Check, CorrelationReport, DiagnosisQuery, DiffQuery, DiffReport, GrowthQuery, GrowthReport, HeatMap, HeatMapQuery,
    HistoryQuery, HistoryReport, JobId, Labels, NodeClock, NodeReport, Nodes, NodesReport, Observed, ObservedNodes,
    OutliersReport, PointQuery, PointsQuery, PointsReport, ProcessReport, RulesReport, Scope, ShowReport, ShowRequest,
    StatusReport, Step, TailReport, TcpPath, TraceReport, WhyReport,
};
use crate::trust::{Members, Role, Secret};
use crate::vitals::{Rule, Vitals};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hello {
    /// Asks for a certificate for the key that this connection was made with.
    Enrol { secret: Secret, role: Role, name: String },
    Agent {
        name: String,
        labels: Labels,
        version: String,
        /// The node's host name and addresses, by which programs may name it as a peer.
        aliases: Vec<String>,
    },
    /// An operator or another coordinator, who will make requests.
    Client,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    pub members: Members,
    /// A new certificate, after enrolment or when the old one is past half its life.
    pub certificate: Option<ByteBuf>,
    pub time: Reading,
    /// For an agent: the batches that this coordinator has. It sends all others that its spool holds.
    pub held: Receipts,
    /// For an agent: it delays each batch by its own share of this, so that nodes do not all send at once.
    pub spread_ms: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Upstream {
    /// Comes before the first batch that refers to these names.
    Names(std::sync::Arc<NameSet>),
    /// Lets both sides forget all names, which bounds their tables.
    ForgetNames,
    Batch(Batch),
    Ping {
        sent_ns: u64,
        clock: Option<NodeClock>,
    },
    Nominations(std::sync::Arc<Nominations>),
    Vitals(Vitals),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Downstream {
    Pong {
        sent_ns: u64,
        time: Reading,
        spread_ms: u32,
        /// How many requests the node may nominate each second.
        nominations: u32,
    },
    /// The members have changed, or the certificate is due for renewal.
    Update { members: Members, certificate: Option<ByteBuf> },
    /// An agent obeys the highest revision that it has been sent.
    Rules { revision: u64, rules: Vec<Rule> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Points(PointsQuery),
    History(HistoryQuery),
    Nodes(Scope),
    Node {
        name: String,
        query: PointsQuery,
    },
    OnNode {
        name: String,
        request: NodeRequest,
    },
    Status,
    Token {
        role: Role,
        ttl_seconds: u64,
    },
    Mark {
        name: String,
    },
    Revoke {
        name: String,
    },
    Remove {
        name: String,
    },
    /// An agent gives up its own name.
    Leave,
    /// Between coordinators, in an encoding of their own.
    Peer(ByteBuf),
    Correlate(PointQuery),
    Tail {
        query: PointQuery,
        percentile: f64,
    },
    Trace {
        id: u64,
    },
    Observe {
        nodes: Nodes,
        job: JobId,
        step: Step,
    },
    Growth(GrowthQuery),
    Rules,
    AddRule(Rule),
    RemoveRule {
        programs: String,
    },
    Outliers(DiagnosisQuery),
    Why(DiagnosisQuery),
    Diff(Box<DiffQuery>),
    HeatMap(HeatMapQuery),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeRequest {
    Show(ShowRequest),
    Processes,
    Stages(Fetch),
    Observe { job: JobId, step: Step },
    Doctor,
    TcpPaths,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Response {
    Done,
    Points(PointsReport),
    History(HistoryReport),
    Nodes(NodesReport),
    Node(Box<NodeReport>),
    Show(ShowReport),
    Processes(ProcessReport),
    Status(StatusReport),
    Token(String),
    /// The second at which the mark lies, and the nodes that had not reported up to it in time.
    Marked {
        second: u64,
        missing: Vec<String>,
    },
    Peer(ByteBuf),
    Stages(Fetched),
    Correlation(CorrelationReport),
    Tail(TailReport),
    Trace(TraceReport),
    Observed(Observed),
    ObservedNodes(ObservedNodes),
    Growth(GrowthReport),
    Rules(RulesReport),
    Doctor(Vec<Check>),
    Outliers(OutliersReport),
    Why(WhyReport),
    Diff(Box<DiffReport>),
    HeatMap(HeatMap),
    TcpPaths(Vec<(std::net::IpAddr, TcpPath)>),
}

/// A response, or why there is none.
pub type Answer = Result<Response, String>;

impl Hello {
    /// Of one node.
    pub const MOST_ALIASES: usize = 64;
}

impl Request {
    pub fn is_allowed_for(&self, role: Role) -> bool {
        match self {
            Self::Points(_)
            | Self::History(_)
            | Self::HeatMap(_)
            | Self::Nodes(_)
            | Self::Node { .. }
            | Self::Status
            | Self::Correlate(_)
            | Self::Tail { .. }
            | Self::Growth(_)
            | Self::Outliers(_)
            | Self::Why(_)
            | Self::Diff(_)
            | Self::Rules
            | Self::Trace { .. } => {
                matches!(role, Role::Viewer | Role::Admin)
            }
            // These read what is collected anyway. A request that starts a probe is for admins.
            Self::OnNode { request: NodeRequest::Show(_) | NodeRequest::Processes | NodeRequest::Doctor, .. } => {
                matches!(role, Role::Viewer | Role::Admin)
            }
            Self::Observe { step, .. } => role == Role::Admin || role == Role::Viewer && !step.is_for_admins(),
            Self::Token { .. }
            | Self::Mark { .. }
            | Self::Revoke { .. }
            | Self::Remove { .. }
            | Self::AddRule(_)
            | Self::RemoveRule { .. } => role == Role::Admin,
            Self::OnNode {
                request: NodeRequest::Stages(_) | NodeRequest::Observe { .. } | NodeRequest::TcpPaths,
                ..
            } => false,
            Self::Leave => role == Role::Agent,
            Self::Peer(_) => role == Role::Coordinator,
        }
    }

    /// Whether it may be dropped half done once nobody waits for its answer. It may if it changes nothing.
    pub fn is_cancellable(&self) -> bool {
        self.is_allowed_for(Role::Viewer)
    }

    /// Whether it is safe to send again after a coordinator fell silent.
    pub fn is_repeatable(&self) -> bool {
        !matches!(self, Self::Mark { .. } | Self::Remove { .. } | Self::RemoveRule { .. })
    }
}

#[cfg(test)]
mod tests;
