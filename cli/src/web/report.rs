//! `cluster report`: asks what the page would, for what matters most, and puts the answers into it.

use std::cell::RefCell;
use std::cmp::Reverse;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};
use ubdiag_protocol::clock::SECOND_NS;
use ubdiag_protocol::link::LinkError;
use ubdiag_protocol::report::Moment;

use super::page;
use super::questions::{Question, Topic};
use crate::args::OperatorFile;
use crate::args::cluster::WebReport;
use crate::render::{self, progress, units};

/// Those of the findings come first, then the points with the most time. These keep the file to a few megabytes.
const MOST_POINTS: usize = 30;
const MOST_NODES: usize = 20;
/// Up to this many pairs of a point and a node, each has its own history.
const MOST_PAIRS: usize = 200;
const MOST_LINK_MAPS: usize = 5;
/// Of each point, those with the highest P99.
const MOST_NODE_ROWS: usize = 100;
const QUESTIONS_AT_ONCE: usize = 3;

struct Collector<'a> {
    operator: &'a OperatorFile,
    /// With the range and the label of all questions.
    base: Question,
    answers: &'a RefCell<IndexMap<String, Value>>,
}

pub async fn write_report(operator: &OperatorFile, options: &WebReport) -> Result<()> {
    let (scope, answers) = (options.window.scope(), RefCell::default());
    anyhow::ensure!(options.label.len() <= 1, "a report takes one --label");
    let label = options.label.first().map(|(key, value)| format!("{key}={value}")).unwrap_or_default();
    let base = Question {
        from: moment_text(&scope.from),
        to: moment_text(&scope.to),
        label: label.clone(),
        ..Question::default()
    };
    let collecting = Collector { operator, base, answers: &answers }.run(options.profile);
    progress::during(|_| format!("Collecting: {} views so far", answers.borrow().len()), collecting).await?;
    let document = page::document(Some(&render::to_json(&json!({ "label": label, "answers": answers.take() }))));
    let path = options.output.display();
    std::fs::write(&options.output, &document).with_context(|| format!("cannot write {path}"))?;
    render::say(&format!("wrote {path} ({})", units::bytes(document.len() as u64)))
}

fn moment_text(moment: &Moment) -> String {
    match moment {
        Moment::Ago(0) => "now".into(),
        Moment::Ago(seconds) => format!("{seconds}s ago"),
        Moment::At(second) => units::moment(*second),
        Moment::Mark(name) => name.clone(),
    }
}

fn list<'a>(answer: &'a Value, key: &str) -> &'a [Value] {
    answer[key].as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// A row's program and `Module.Point`.
fn point_of(row: &Value) -> Option<(String, String)> {
    Some((text(&row["program"]), format!("{}.{}", row["module"].as_str()?, text(&row["point"]))))
}

impl Collector<'_> {
    async fn run(mut self, profile_seconds: Option<u64>) -> Result<()> {
        let why = self.ask(self.about(Topic::Why)).await?;
        // As `why` does, it takes the samples of memory that are newer than the last sealed second.
        self.ask(self.about(Topic::Growth)).await?;
        // From here on the range is fixed, so that all views show the same seconds.
        [self.base.from, self.base.to] =
            ["from_ns", "to_ns"].map(|end| units::moment(why["window"][end].as_u64().unwrap_or(0) / SECOND_NS));
        let (shown, nodes, links) = (
            self.ask(self.about(Topic::Points)).await?,
            self.ask(self.about(Topic::Nodes)).await?,
            self.ask(self.about(Topic::Links)).await?,
        );
        let (findings, mut by_time) = (list(&why, "findings"), Vec::from_iter(list(&shown, "points")));
        by_time.sort_by_key(|row| Reverse(row["total_ns"].as_u64().unwrap_or(u64::MAX)));
        let symptoms = findings.iter().flat_map(|finding| list(finding, "outliers"));
        let points = IndexSet::<_>::from_iter(findings.iter().chain(symptoms).chain(by_time).filter_map(point_of));
        let suspects = findings.iter().flat_map(|finding| list(finding, "nodes"));
        let names =
            IndexSet::<_>::from_iter(suspects.chain(list(&nodes, "nodes").iter().map(|node| &node["name"])).map(text));

        let mut questions =
            Vec::from([Topic::Status, Topic::HeatMap, Topic::Keys, Topic::Heap].map(|topic| self.about(topic)));
        let of_point = |topic, (program, point): (String, String)| Question { program, point, ..self.about(topic) };
        let is_small = points.len() * names.len() <= MOST_PAIRS;
        for point in points.into_iter().take(if is_small { MOST_PAIRS } else { MOST_POINTS }) {
            let on_node = |node: &String| Question { node: node.clone(), ..of_point(Topic::History, point.clone()) };
            questions.extend(names.iter().filter(|_| is_small).map(on_node));
            questions.extend([Topic::History, Topic::ByNode, Topic::Tail].map(|topic| of_point(topic, point.clone())));
        }
        for (point, node) in findings.iter().filter_map(|finding| Some((point_of(finding)?, text(&finding["node"])))) {
            questions.extend(
                [Topic::History, Topic::Tail]
                    .map(|topic| Question { node: node.clone(), ..of_point(topic, point.clone()) }),
            );
        }
        let with_peers =
            findings.iter().filter(|finding| ["slow_link", "slow_target"].contains(&&*text(&finding["cause"])));
        let with_peers =
            IndexSet::<_>::from_iter(with_peers.chain(list(&links, "points_with_peers")).filter_map(point_of));
        questions.extend(with_peers.into_iter().take(MOST_LINK_MAPS).map(|point| of_point(Topic::Links, point)));
        questions.extend(names.into_iter().take(MOST_NODES).map(|node| Question { node, ..self.about(Topic::Node) }));
        let answers = self.ask_all(questions).await?;
        let ids = IndexSet::<_>::from_iter(answers.iter().flat_map(|answer| list(answer, "examples")).map(text));
        self.ask_all(ids.into_iter().map(|id| Question { id, ..self.about(Topic::Trace) }).collect()).await?;
        if let Some(seconds) = profile_seconds {
            self.ask(Question { seconds, ..self.about(Topic::Profile) }).await.context("cannot take the profile")?;
        }
        Ok(())
    }

    fn about(&self, topic: Topic) -> Question {
        Question { topic, ..self.base.clone() }
    }

    async fn ask(&self, question: Question) -> Result<Value> {
        let mut answer: Value = serde_json::from_str(&question.answer(self.operator).await?)?;
        if let (Topic::ByNode, Some(rows)) = (question.topic, answer["points"].as_array().map(Vec::len)) {
            answer["rows_left_out"] = rows.saturating_sub(MOST_NODE_ROWS).into();
            answer["points"].as_array_mut().into_iter().for_each(|rows| {
                rows.sort_by_key(|row| Reverse(row["p99_ns"].as_u64()));
                rows.truncate(MOST_NODE_ROWS);
            });
        }
        // No view shows them, so nobody would know that the file names them.
        answer.as_object_mut().and_then(|members| members.remove("operators"));
        self.answers.borrow_mut().insert(question.key(), answer.clone());
        Ok(answer)
    }

    /// A refusal becomes that view's answer, but losing the cluster fails the report.
    async fn ask_all(&self, questions: Vec<Question>) -> Result<Vec<Value>> {
        let ask = async |question: Question| match self.ask(question.clone()).await {
            Err(error) if !error.is::<LinkError>() => {
                self.answers.borrow_mut().insert(question.key(), json!({ "error": format!("{error:#}") }));
                Ok(Value::Null)
            }
            answered => answered,
        };
        futures_util::stream::iter(questions).map(ask).buffered(QUESTIONS_AT_ONCE).try_collect().await
    }
}
