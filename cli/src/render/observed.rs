//! What the reports of all observers have in common: whose rows they are, their coverage and their notes.

use serde_json::{Map, Value, json};
use ubdiag_protocol::report::{Apart, Frame, Origin, ProcessName};

use super::frame::{coverage_json, window_json, window_line};
use super::{Column, Page, Table, object, to_json};
use crate::observe::About;

impl About {
    /// `names` are those of the CSV file on one host and in the cluster.
    pub fn page(&self, names: [&'static str; 2]) -> Page {
        match &self.coverage {
            Some(coverage) => Page::new(names[1]).lines(self.window.map(window_line)).coverage(coverage).line(""),
            None => Page::new(names[0]),
        }
    }

    pub fn note_lines(&self) -> impl Iterator<Item = String> {
        self.notes.iter().map(|note| format!("Note: {note}"))
    }

    pub fn json(&self, report: Value) -> String {
        let mut report = object(report);
        report.extend(self.coverage.as_ref().map(|coverage| ("coverage".into(), coverage_json(coverage))));
        report.extend(self.window.map(|window| ("window".into(), window_json(window))));
        report.insert("notes".into(), json!(self.notes));
        to_json(&report)
    }

    /// In the cluster, the columns that say whose a row is.
    pub fn origin_columns(&self) -> Vec<Column> {
        let all = [Column::text("Program", 0), Column::text("Node", 0), Column::number("PID", 0)];
        all.into_iter().take(self.origin_width()).collect()
    }

    pub fn origin_cells(&self, process: &ProcessName) -> Vec<String> {
        [process.program.clone(), process.node.clone(), process.pid.to_string()]
            .into_iter()
            .take(self.origin_width())
            .collect()
    }

    fn origin_width(&self) -> usize {
        self.coverage.as_ref().map_or(0, |_| self.apart as usize + 1)
    }

    /// For rows that merge nodes: how many processes they are of, and the node with the largest part.
    pub fn spread_columns(&self) -> Vec<Column> {
        let columns = [Column::number("Procs", 0).flexible(2), Column::text("Largest", 0).uncut()];
        columns.into_iter().filter(|_| self.apart == Apart::Programs).collect()
    }

    pub fn spread_cells(&self, origin: &Origin, part: String) -> Vec<String> {
        let cells = [origin.processes.to_string(), format!("{} ({part})", origin.largest.node)];
        cells.into_iter().filter(|_| self.apart == Apart::Programs).collect()
    }
}

/// Says whose the tables after it are.
pub fn process_table(process: &ProcessName) -> Table {
    let mut table = Table::new([Column::text("Program", 0), Column::number("PID", 0)]);
    table.push([process.program.clone(), process.pid.to_string()]);
    table
}

pub fn process_json(process: &ProcessName) -> Map<String, Value> {
    let node = Some(&process.node).filter(|node| !node.is_empty());
    object(json!({ "node": node, "program": process.program, "pid": process.pid }))
}

/// The node and the pid are those of the process with the largest part.
pub fn origin_json(origin: &Origin) -> Map<String, Value> {
    let mut json = process_json(&origin.largest);
    json.extend(object(json!({ "processes": origin.processes, "largest_part": origin.largest_part })));
    json
}

/// By module, of those of `frames` that have no name.
fn build_ids<'a>(frames: impl Iterator<Item = &'a Frame>) -> std::collections::BTreeSet<(&'a str, &'a str)> {
    let with_id = frames.filter_map(|frame| Some((&*frame.module, &*frame.address.as_ref()?.0)));
    with_id.filter(|(_, id)| !id.is_empty()).collect()
}

pub fn build_id_lines<'a>(frames: impl Iterator<Item = &'a Frame>) -> impl Iterator<Item = String> {
    build_ids(frames).into_iter().map(|(module, id)| format!("{module} lacks symbols; its build id is {id}"))
}

pub fn build_ids_json<'a>(frames: impl Iterator<Item = &'a Frame>) -> Value {
    build_ids(frames).into_iter().map(|(module, id)| json!({ "module": module, "build_id": id })).collect()
}
