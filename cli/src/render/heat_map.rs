//! The JSON that the web page draws its heat maps from.

use serde::Serialize;
use serde_json::{Value, json};
use ubdiag_protocol::report::{HeatMap, HeatRow};

use super::frame::{coverage_json, window_json};
use super::requests::stage_json;
use super::to_json;

/// The lists have an item for each node.
#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    names: Value,
    calls: Vec<u64>,
    avg_ns: Vec<Option<u64>>,
}

#[derive(Serialize)]
struct Json {
    #[serde(flatten)]
    about: Value,
    rows: Vec<Row>,
}

pub fn json(map: &HeatMap) -> String {
    let row = |HeatRow { series, usual_ns, cells }: &HeatRow| Row {
        names: stage_json(None, series, json!({ "usual_ns": *usual_ns as u64 })),
        calls: cells.iter().map(|[calls, _]| *calls as u64).collect(),
        avg_ns: cells.iter().map(|[calls, total_ns]| (*calls > 0.0).then(|| (total_ns / calls) as u64)).collect(),
    };
    let about = json!({
        "window": window_json(map.window), "coverage": coverage_json(&map.coverage), "nodes": map.nodes, "rows_left_out": map.rows_left_out,
        "points_with_peers": Vec::from_iter(map.points_with_peers.iter().map(|series| stage_json(None, series, json!({})))),
    });
    to_json(&Json { about, rows: map.rows.iter().map(row).collect() })
}
