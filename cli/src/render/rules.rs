//! `cluster collect list`

use serde_json::json;
use ubdiag_protocol::report::RulesReport;
use ubdiag_protocol::vitals::Rule;

use super::frame::coverage_json;
use super::{Column, Page, Report, Table, to_json};

fn collectors(rule: &Rule) -> Vec<&'static str> {
    rule.collectors.iter().map(|collector| collector.name()).collect()
}

impl Report for RulesReport {
    fn page(&self) -> Page {
        let numbers = ["Budget", "Nodes", "Processes", "Failures"].map(|header| Column::number(header, 0));
        let mut rules =
            Table::numbered([Column::text("Programs", 0), Column::text("Collectors", 0)].into_iter().chain(numbers));
        let mut matches = Table::new(["Programs", "Node", "PIDs", "Failures"].map(|header| Column::text(header, 0)));
        for (rule, nodes) in &self.rules {
            let [processes, failures] = nodes.iter().fold([0; 2], |[pids, failures], (_, status)| {
                [pids + status.pids.len(), failures + status.failures.len()]
            });
            let texts = [
                rule.programs.clone(),
                collectors(rule).join(","),
                format!("{}%", (rule.max_overhead * 1e6).round() / 1e4),
            ];
            rules.push_numbered(
                texts.into_iter().chain([nodes.len(), processes, failures].map(|number| number.to_string())),
            );
            for (node, status) in nodes {
                let failures =
                    Vec::from_iter(status.failures.iter().map(|(pid, failure)| format!("pid {pid}: {failure}")));
                matches.push([
                    rule.programs.clone(),
                    node.clone(),
                    Vec::from_iter(status.pids.iter().map(u32::to_string)).join(","),
                    failures.join("; "),
                ]);
            }
        }
        let page = Page::new("ubdiag_cluster_collect").coverage(&self.coverage).line("").table(rules);
        if matches.rows().len() > 0 { page.table(matches) } else { page }
    }

    fn json(&self) -> String {
        let rules = self.rules.iter().map(|(rule, nodes)| {
            let nodes = nodes.iter().map(|(node, status)| {
                let failures = Vec::from_iter(status.failures.iter().map(|(pid, failure)| json!({ "pid": pid, "cause": failure })));
                json!({ "node": node, "pids": status.pids, "failures": failures })
            });
            json!({ "program": rule.programs, "collectors": collectors(rule), "max_overhead": rule.max_overhead, "nodes": Vec::from_iter(nodes) })
        });
        to_json(&json!({ "coverage": coverage_json(&self.coverage), "rules": Vec::from_iter(rules) }))
    }
}
