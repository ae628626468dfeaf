//! What the page may ask. Each question is a `ubdiag cluster` command, and its answer is that command's JSON.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::args::OperatorFile;
use crate::cluster::client::Client;
use crate::{cluster, render};

const LONGEST_PROFILE_SECONDS: u64 = 60;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    #[default]
    Status,
    Why,
    HeatMap,
    Points,
    History,
    ByNode,
    Tail,
    Trace,
    Links,
    Nodes,
    Node,
    Growth,
    Keys,
    Heap,
    Profile,
}

/// What is empty is not asked for. Names are exact, and not globs.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Question {
    pub topic: Topic,
    pub program: String,
    /// `Module.Point`
    pub point: String,
    pub node: String,
    pub id: String,
    pub percentile: String,
    pub label: String,
    pub last: String,
    pub from: String,
    pub to: String,
    pub seconds: u64,
    pub off_cpu: bool,
}

impl Question {
    /// Whether it does more than read.
    pub fn starts_a_job(&self) -> bool {
        self.topic == Topic::Profile
    }

    /// What the page looks it up by in a report, which has one range and one label.
    pub fn key(&self) -> String {
        render::to_json(&(self.topic, &self.program, &self.point, &self.node, &self.id))
    }

    /// The operator's file is read each time, since certificates are renewed and coordinators come and go.
    pub async fn answer(&self, operator: &OperatorFile) -> Result<String> {
        ensure!(self.seconds <= LONGEST_PROFILE_SECONDS, "a profile here lasts at most {LONGEST_PROFILE_SECONDS} s");
        render::capture(Box::pin(cluster::execute_words(self.words(), &mut Client::open(operator)?))).await
    }

    /// A value is joined to its option or follows `--`, so none can be taken for an option.
    fn words(&self) -> Vec<String> {
        let range = [("last", self.last.clone()), ("from", self.from.clone()), ("to", self.to.clone())];
        let whom = [("program", glob(&self.program)), ("node", glob(&self.node)), ("label", self.label.clone())];
        let with = |more: &[(&'static str, String)]| [&range[..], &whom, more].concat();
        let job = [("duration", format!("{}s", self.seconds)), ("point", self.point.clone())];
        let (command, options, operand): (_, Vec<_>, &str) = match self.topic {
            Topic::Status => ("status", Vec::new(), ""),
            Topic::Why => ("why", with(&[]), ""),
            Topic::HeatMap => ("heat-map", with(&[]), ""),
            Topic::Links => ("heat-map --links", with(&[]), &self.point),
            Topic::Points => ("show", with(&[]), ""),
            Topic::History => ("history --histograms", with(&[("filter", glob(&self.point))]), ""),
            Topic::ByNode => ("show --by=node", with(&[("filter", glob(&self.point))]), ""),
            Topic::Tail => ("tail --percentile=99", with(&[("percentile", self.percentile.clone())]), &self.point),
            Topic::Trace => ("trace", Vec::new(), &self.id),
            Topic::Nodes => ("nodes", whom[1..].into(), ""),
            Topic::Node => ("node", range.into(), &self.node),
            Topic::Growth => ("growth", with(&[]), ""),
            Topic::Keys => ("mempoint", whom.into(), ""),
            Topic::Heap => ("memstat --no-filter", whom.into(), ""),
            Topic::Profile => {
                (if self.off_cpu { "profile --off-cpu" } else { "profile" }, [&whom[..], &job].concat(), "")
            }
        };
        let options = options.into_iter().filter(|(_, value)| !value.is_empty());
        let operand = ["--", operand].into_iter().filter(|_| !operand.is_empty());
        let words = command.split(' ').chain(["--json"]).map(String::from);
        words.chain(options.map(|(name, value)| format!("--{name}={value}"))).chain(operand.map(String::from)).collect()
    }
}

/// The narrowest glob that matches `name`. The page picks the exact row among the few that it may match.
fn glob(name: &str) -> String {
    name.replace(|letter: char| letter == ',' || letter == '*' || letter.is_whitespace(), "?")
}

#[test]
fn no_value_becomes_an_option() {
    let (point, node) = ("--csv=/tmp/x".to_owned(), "a, --all".to_owned());
    let words = Question { topic: Topic::Tail, point, node, ..Question::default() }.words();
    assert_eq!(words, ["tail", "--percentile=99", "--json", "--node=a??--all", "--", "--csv=/tmp/x"]);
}
