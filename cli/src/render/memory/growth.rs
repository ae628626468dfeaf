//! `cluster growth`

use serde_json::json;
use ubdiag_protocol::report::{GrowingHolder, GrowthReport, GrowthRow, GrowthVerdict};
use ubdiag_protocol::vitals::{HolderName, Levels};

use crate::render::frame::{coverage_json, to_ns, window_json, window_line};
use crate::render::observed::process_json;
use crate::render::{Column, Page, Report, Table, object, to_json, units};

const EXPLAINED: usize = 10;
pub(super) const SOURCES_OF_SITES: &str = "'ubdiag run --heap', or a rule of 'cluster collect add'";

fn rate(bytes_per_second: f64) -> String {
    format!("{}/s", units::bytes(bytes_per_second as u64))
}

fn verdict(row: &GrowthRow) -> &'static str {
    match row.verdict {
        GrowthVerdict::UnlikePeers => "unlike peers",
        GrowthVerdict::Alone => "no peers",
        GrowthVerdict::LikePeers => "like peers",
    }
}

pub(super) fn label(name: &HolderName) -> &str {
    let (HolderName::Key(label) | HolderName::Site { frame: label, .. }) = name;
    label
}

pub(super) fn stack(name: &HolderName) -> &[String] {
    if let HolderName::Site { stack, .. } = name { stack } else { &[] }
}

pub(super) fn samples_json(samples: &[(u64, Levels)]) -> serde_json::Value {
    let sample = |(second, levels): &(u64, Levels)| json!({ "time_ns": to_ns(*second), "rss": levels.resident_bytes, "private": levels.private_bytes });
    samples.iter().map(sample).collect()
}

pub fn explain(row: &GrowthRow) -> Vec<String> {
    let line = |kind: &str, holder: &GrowingHolder| {
        format!(
            "  {kind} {} holds {}, and grows {}",
            label(&holder.name),
            units::bytes(holder.bytes),
            rate(holder.bytes_per_second)
        )
    };
    let callers = row.site.iter().map(|site| format!("    {}", stack(&site.name).join(" <- ")));
    let advice = match row.is_of_key_only {
        true => Some("  Its private memory does not grow: the rate is the key's".into()),
        false => row
            .site
            .is_none()
            .then(|| format!("  No stack is known to account for it. Stacks come from {SOURCES_OF_SITES}")),
    };
    let found = row.key.iter().map(|key| line("Key", key)).chain(row.site.iter().map(|site| line("Stack", site)));
    [format!("{}, since {}:", row.process, units::moment(row.since))]
        .into_iter()
        .chain(found)
        .chain(callers)
        .chain(advice)
        .collect()
}

impl Report for GrowthReport {
    fn page(&self) -> Page {
        let columns = [
            Column::text("Node", 0),
            Column::text("Program", 0),
            Column::number("PID", 0).flexible(2),
            Column::number("RSS", 0).flexible(1),
            Column::number("Growth", 0),
            Column::number("Peers", 0).flexible(3),
            Column::text("Verdict", 0).uncut(),
            Column::text("Limit", 0).flexible(4),
            Column::number("ReachedIn", 0),
        ];
        let mut table = Table::numbered(columns);
        for row in &self.rows {
            let limit = row.ceiling.map(|ceiling| {
                format!(
                    "{} ({})",
                    units::bytes(ceiling.limit_bytes),
                    if ceiling.is_of_cgroup { "cgroup" } else { "host" }
                )
            });
            table.push_numbered([
                row.process.node.clone(),
                row.process.program.clone(),
                row.process.pid.to_string(),
                units::bytes(row.levels.resident_bytes),
                rate(row.bytes_per_second),
                row.peers_bytes_per_second.map_or("N/A".into(), rate),
                verdict(row).into(),
                limit.unwrap_or("N/A".into()),
                row.seconds_to_limit().map_or(if row.has_exited { "exited" } else { "N/A" }.into(), units::rough_span),
            ]);
        }
        let judged = match (self.judged, self.rows.len()) {
            (0, _) if self.too_young == 0 => "No watched process matches. Agents watch those with the SDK or the heap sampler, and those that 'cluster collect add' names.".into(),
            (judged, growing) => format!("Growing: {growing} of {judged} watched."),
        };
        let young = (self.too_young > 0).then(|| {
            format!(
                "{} more have too few samples in this window to judge: they are new, or it is old and narrow.",
                self.too_young
            )
        });
        let page = Page::new("ubdiag_cluster_growth").line(window_line(self.window)).coverage(&self.coverage);
        page.line(judged).lines(young).line("").table(table).lines(self.rows.iter().take(EXPLAINED).flat_map(explain))
    }

    fn json(&self) -> String {
        let row = |row: &GrowthRow| {
            let (mut json, key, site) = (process_json(&row.process), row.key.as_ref(), row.site.as_ref());
            json.extend(object(json!({
                "verdict": verdict(row).replace(' ', "_"), "rss": row.levels.resident_bytes, "private": row.levels.private_bytes,
                "bytes_per_second": row.bytes_per_second as u64, "since_ns": to_ns(row.since), "exited": row.has_exited, "key_only": row.is_of_key_only,
                "peers": row.peers, "peers_bytes_per_second": row.peers_bytes_per_second.map(|rate| rate as u64),
                "limit": row.ceiling.map(|ceiling| ceiling.limit_bytes), "limit_reached_in_ns": row.seconds_to_limit().map(to_ns),
                "key": key.map(|key| label(&key.name)), "key_bytes_per_second": key.map(|key| key.bytes_per_second as u64),
                "frame": site.map(|site| label(&site.name)), "stack": site.map(|site| stack(&site.name)),
                "stack_bytes_per_second": site.map(|site| site.bytes_per_second as u64), "samples": samples_json(&row.samples),
            })));
            json
        };
        to_json(&json!({
            "window": window_json(self.window), "coverage": coverage_json(&self.coverage),
            "judged": self.judged, "too_young": self.too_young, "growing": Vec::from_iter(self.rows.iter().map(row)),
        }))
    }
}
