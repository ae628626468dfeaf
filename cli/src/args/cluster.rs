//! The options of `ubdiag cluster`.

use clap::{Args, Subcommand};
use ubdiag_protocol::report::{
    DiagnosisQuery, DiffQuery, Globs, GroupBy, Moment, PointQuery, PointsQuery, Scope, Selection, Side,
};
use ubdiag_protocol::trust::Role;
use ubdiag_protocol::vitals::Collector;

use super::observe::{Across, Caches, Memory, Sampling};
use super::{Format, Lifetime, OperatorFile, Refresh, Rows, values};

const DEFAULT_SECONDS: u64 = 300;

#[derive(Args)]
#[command(disable_help_subcommand = true, arg_required_else_help = true)]
pub struct Cluster {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub operator: OperatorFile,
}

#[derive(Subcommand)]
pub enum Command {
    /// PerfPoints, merged across nodes
    #[command(after_help = "Example: ubdiag cluster show --filter Store.Read --by node --sort p99")]
    Show(Report),
    /// Repeat show
    #[command(after_help = "Example: ubdiag cluster watch --last 10s")]
    Watch {
        #[command(flatten)]
        refresh: Refresh,
        #[command(flatten)]
        report: Report,
    },
    /// PerfPoints over time
    #[command(after_help = "Example: ubdiag cluster history Store.Read --last 24h")]
    History {
        /// The same as --filter
        #[arg(value_name = "POINT", conflicts_with = "filter")]
        point: Option<Globs>,
        /// The length of a step, in whole seconds [default: about a sixtieth of the window]
        #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
        step: Option<u64>,
        /// What the sparklines show
        #[arg(long, default_value = "p99")]
        metric: crate::render::history::Metric,
        /// Give each step's histogram too, in quarters of a power of two
        #[arg(long, requires = "json")]
        histograms: bool,
        #[command(flatten)]
        report: Report,
    },
    /// What is wrong, where, since when, and what to run next
    #[command(after_help = "Example: ubdiag cluster why Client.Get")]
    Why {
        /// Put first what bears on this Module.Point
        point: Option<String>,
        #[command(flatten)]
        search: Search,
    },
    /// The nodes, targets and links that are slow or busy beside their peers
    #[command(after_help = "Example: ubdiag cluster outliers --last 1h")]
    Outliers(Search),
    /// What has changed between two periods, labels or builds
    #[command(after_help = "Example: ubdiag cluster diff --before a..b --after c..d --fail-above 10%")]
    Diff(Diff),
    /// Serve a web page with these reports on loopback, and print its address
    #[command(after_help = "Example: ubdiag cluster ui --port 7421")]
    Ui {
        /// The TCP port [default: a free one]
        #[arg(long, default_value_t, hide_default_value = true)]
        port: u16,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Write the web page's views as one file that opens offline
    #[command(after_help = "Example: ubdiag cluster report --last 15m -o incident.html")]
    Report(WebReport),
    /// The web page's heat maps, as JSON
    #[command(hide = true)]
    HeatMap {
        point: Option<String>,
        #[arg(long)]
        links: bool,
        #[command(flatten)]
        search: Search,
    },
    /// The calls that name a peer, by caller and peer
    #[command(after_help = "Example: ubdiag cluster links --filter Client.Transfer --sort p99")]
    Links {
        #[command(flatten)]
        window: Window,
        #[command(flatten)]
        nodes: NodeFilter,
        #[command(flatten)]
        rows: Rows,
        #[command(flatten)]
        format: Format,
    },
    /// The stages, on any node, whose latency moves with a point's. It needs no request ids
    #[command(after_help = "Example: ubdiag cluster correlate Client.Get")]
    Correlate(About),
    /// Where a point's slow requests spend their time
    #[command(after_help = "Example: ubdiag cluster tail Client.Get --percentile 99")]
    Tail {
        #[command(flatten)]
        about: About,
        /// Calls from this percentile up are slow
        #[arg(long, default_value = "99.9", value_parser = values::percentile)]
        percentile: f64,
    },
    /// One captured request, across hosts
    #[command(after_help = "Example: ubdiag cluster trace 0x1f3a -o request.json")]
    Trace {
        /// As 0x1f or 31, or a W3C trace id or traceparent
        #[arg(value_parser = values::request_id)]
        id: u64,
        /// Also write a file that Perfetto opens
        #[arg(short, long, value_name = "FILE", value_parser = crate::export::checked_path)]
        output: Option<std::path::PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Who holds the heap, merged across nodes. With --duration it attaches probes
    #[command(after_help = "Example: ubdiag cluster memstat --program my_service --duration 10s")]
    Memstat {
        #[command(flatten)]
        across: Across,
        #[command(flatten)]
        memory: Memory,
    },
    /// Memory by business object, merged across nodes
    #[command(after_help = "Example: ubdiag cluster mempoint --filter 'Rpc.*' --by node")]
    Mempoint {
        #[command(flatten)]
        across: Across,
        #[command(flatten)]
        memory: Memory,
    },
    /// Counters and waits for a CPU, merged across nodes. With --duration it counts the cache levels
    #[command(after_help = "Example: ubdiag cluster cachestat --program my_service --by node --last 1m")]
    Cachestat {
        #[command(flatten)]
        across: Across,
        #[command(flatten)]
        caches: Caches,
    },
    /// A profile of many nodes at once, by default for 10 s
    #[command(after_help = "Example: ubdiag cluster profile --program my_service --node store-7 --against-peers")]
    Profile {
        #[command(flatten)]
        across: Across,
        /// What differs between the nodes that --node names and the others
        #[arg(long, requires = "node", conflicts_with_all = ["view", "sort"])]
        against_peers: bool,
        #[command(flatten)]
        sampling: Sampling,
    },
    /// The processes whose memory grows: how fast, unlike which peers, until when, and where
    #[command(after_help = "Example: ubdiag cluster growth --last 1h")]
    Growth(Search),
    /// Standing rules that make the agents watch programs without the SDK
    #[command(subcommand, disable_help_subcommand = true)]
    #[command(after_help = "Example: ubdiag cluster collect add --program 'redis-*' --collectors memstat")]
    Collect(Collect),
    /// All nodes
    #[command(after_help = "Example: ubdiag cluster nodes --label rack=r7")]
    Nodes {
        #[command(flatten)]
        nodes: NodeFilter,
        #[command(flatten)]
        format: Format,
    },
    /// One node: its processes, and its points beside the cluster's
    #[command(after_help = "Example: ubdiag cluster node store-7 --last 1m")]
    Node {
        name: String,
        #[command(flatten)]
        window: Window,
        #[command(flatten)]
        rows: Rows,
        #[command(flatten)]
        format: Format,
    },
    /// The coordinators, their leader, the operators and the marks
    #[command(after_help = "Example: ubdiag cluster status")]
    Status(Format),
    /// Name this moment. Returns when all calls before it have been counted
    #[command(
        after_help = "Example: ubdiag cluster mark a; ./benchmark; ubdiag cluster mark b; ubdiag cluster show --from a --to b"
    )]
    Mark { name: String },
    /// Print a join token
    #[command(after_help = "Example: ubdiag cluster token --role agent --ttl 10m")]
    Token {
        /// agent, coordinator, viewer or admin. Agent tokens serve many nodes; the others serve once
        #[arg(long)]
        role: Role,
        /// How long the token is valid
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::seconds)]
        ttl: u64,
    },
    /// Get an operator's file with a viewer or admin token
    #[command(after_help = "Example: ubdiag cluster login ubd1_...")]
    Login {
        #[arg(env = "UBDIAG_JOIN_TOKEN", hide_env_values = true)]
        token: String,
        /// Whom 'cluster status' and the audit log call you [default: $USER]
        #[arg(long, env = "USER", default_value = "operator", hide_env = true, hide_default_value = true)]
        name: String,
        /// Replace the operator's file if there is one
        #[arg(long)]
        force: bool,
    },
    /// Shut a node or an operator out, and close its connections
    #[command(after_help = "Example: ubdiag cluster revoke store-7")]
    Revoke { name: String },
    /// Retire a node, an operator, or a coordinator by its address, and free the name
    #[command(after_help = "Example: ubdiag cluster remove 10.0.0.3:7420")]
    Remove { name: String },
}

#[derive(Subcommand)]
pub enum Collect {
    /// Add a rule, or replace the one for the same programs. Their memory use is watched in any case
    #[command(after_help = "Example: ubdiag cluster collect add --program 'redis-*' --collectors memstat,cachestat")]
    Add {
        /// The programs; * and ? are wildcards
        #[arg(long, value_name = "GLOB,...")]
        program: String,
        /// memstat, mempoint or cachestat
        #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = values::collector)]
        collectors: Vec<Collector>,
        /// Take the probes out for 5 minutes once they cost more of a program's time
        #[arg(long, value_name = "PERCENT", default_value = "5%", value_parser = values::share)]
        max_overhead: f64,
    },
    /// The rules, with their matches and failures by node
    #[command(after_help = "Example: ubdiag cluster collect list")]
    List(Format),
    /// Remove a rule
    #[command(after_help = "Example: ubdiag cluster collect remove 'redis-*'")]
    Remove {
        /// As it was given to add
        #[arg(value_name = "GLOB", required_unless_present = "program", conflicts_with = "program")]
        rule: Option<String>,
        /// The same
        #[arg(long, value_name = "GLOB")]
        program: Option<String>,
    },
}

#[derive(Args, Clone, Default)]
pub struct Report {
    /// A row for each node, process, peer, or value of a label
    #[arg(long, value_name = "node|process|peer|LABEL", value_parser = values::group_by)]
    pub by: Option<GroupBy>,
    #[command(flatten)]
    pub window: Window,
    #[command(flatten)]
    pub nodes: NodeFilter,
    #[command(flatten)]
    pub rows: Rows,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct WebReport {
    /// The file to write
    #[arg(short, long, value_name = "FILE.html", value_parser = crate::export::checked_path)]
    pub output: std::path::PathBuf,
    /// Also profile the watched programs, for this long. It needs an admin
    #[arg(long, value_name = "DURATION", value_parser = values::seconds)]
    pub profile: Option<u64>,
    /// Only nodes with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::label)]
    pub label: Vec<(String, String)>,
    #[command(flatten)]
    pub window: Window,
}

#[derive(Args, Clone, Default)]
pub struct Window {
    /// How far back the window reaches from its end [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = values::seconds, conflicts_with_all = ["from", "to"])]
    last: Option<u64>,
    /// The start: a mark, an RFC 3339 time, or '10m ago'
    #[arg(long, visible_alias = "since", value_name = "TIME", value_parser = values::moment)]
    from: Option<Moment>,
    /// The end, in the same forms [default: now]
    #[arg(long, value_name = "TIME", value_parser = values::moment, requires = "from")]
    to: Option<Moment>,
}

#[derive(Args, Clone, Default)]
pub struct NodeFilter {
    /// Only nodes that match one of these
    #[arg(long, value_name = "GLOB,...")]
    node: Vec<Globs>,
    /// Only nodes with this label. Several must all match
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::label)]
    label: Vec<(String, String)>,
}

// --node and --label choose among that point's calls.
#[derive(Args)]
pub struct About {
    /// Module.Point
    point: String,
    #[command(flatten)]
    pub search: Search,
}

#[derive(Args)]
pub struct Search {
    /// Only programs that match one of these
    #[arg(long, value_name = "GLOB,...")]
    program: Vec<Globs>,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    nodes: NodeFilter,
    #[command(flatten)]
    pub format: Format,
}

impl Search {
    pub fn query(&self, point: Option<String>) -> anyhow::Result<DiagnosisQuery> {
        Ok(DiagnosisQuery { scope: self.scope()?, programs: self.programs(), point })
    }

    pub fn scope(&self) -> anyhow::Result<Scope> {
        self.nodes.narrow(self.window.scope())
    }

    pub fn programs(&self) -> Globs {
        self.program[..].into()
    }
}

#[derive(Args)]
pub struct Diff {
    /// TIME..TIME, where each is a mark, an RFC 3339 time, '10m ago' or 'now'; or KEY=VALUE; or build:ID
    #[arg(long, value_name = "SIDE", value_parser = values::side)]
    before: values::Side,
    /// The other side, in the same forms
    #[arg(long, value_name = "SIDE", value_parser = values::side)]
    after: values::Side,
    /// Exit with 1 if a time or an error rate has surely risen, and by more than this, or if nothing can be compared
    #[arg(long, value_name = "PERCENT", value_parser = values::rise)]
    pub fail_above: Option<f64>,
    /// Only points whose Module.Point matches one of these
    #[arg(long, value_name = "GLOB,...")]
    filter: Vec<Globs>,
    #[command(flatten)]
    pub search: Search,
}

impl Diff {
    pub fn query(&self) -> anyhow::Result<DiffQuery> {
        let shared = self.search.scope()?;
        let are_periods = [&self.before, &self.after].iter().all(|side| matches!(side, values::Side::Period(..)));
        anyhow::ensure!(
            !are_periods || !self.search.window.is_given(),
            "both sides are periods, so --last, --from and --to have nothing to choose"
        );
        for typed in [&self.before, &self.after] {
            if let values::Side::Label(key, _) = typed {
                anyhow::ensure!(!shared.labels.contains_key(key), "the label {key} is both a side and a --label");
            }
        }
        let side = |typed: &values::Side| {
            let mut side = Side { scope: shared.clone(), build: None };
            match typed.clone() {
                values::Side::Period(from, to) => (side.scope.from, side.scope.to) = (from, to),
                values::Side::Label(key, value) => drop(side.scope.labels.insert(key, value)),
                values::Side::Build(id) => side.build = Some(id),
            }
            side
        };
        let (names, programs) = (self.filter[..].into(), self.search.programs());
        Ok(DiffQuery {
            sides: [&self.before, &self.after].map(side),
            selection: Selection { names, programs, ..Selection::default() },
        })
    }
}

impl About {
    pub fn query(&self) -> anyhow::Result<PointQuery> {
        Ok(PointQuery { point: self.point.clone(), programs: self.search.programs(), scope: self.search.scope()? })
    }
}

impl Window {
    pub fn is_given(&self) -> bool {
        self.last.is_some() || self.from.is_some()
    }

    pub fn scope(&self) -> Scope {
        let last = Scope::last(self.last.unwrap_or(DEFAULT_SECONDS));
        Scope {
            from: self.from.clone().unwrap_or(last.from.clone()),
            to: self.to.clone().unwrap_or(last.to.clone()),
            ..last
        }
    }
}

impl NodeFilter {
    pub fn narrow(&self, scope: Scope) -> anyhow::Result<Scope> {
        Ok(Scope { nodes: self.node[..].into(), labels: super::daemons::labels(&self.label)?, ..scope })
    }
}

impl Report {
    pub fn query(&self) -> anyhow::Result<PointsQuery> {
        Ok(PointsQuery {
            scope: self.nodes.narrow(self.window.scope())?,
            selection: self.rows.selection(),
            by: self.by.clone().unwrap_or_default(),
        })
    }
}
