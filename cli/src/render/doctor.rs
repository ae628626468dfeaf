//! `doctor`

use serde_json::json;
use ubdiag_protocol::report::Check;

use super::{Column, Page, Report, Table, to_json};

pub struct Checks<'a>(pub &'a [Check]);

fn state(check: &Check) -> &'static str {
    if check.problem.is_none() { "ok" } else { "no" }
}

impl Report for Checks<'_> {
    fn page(&self) -> Page {
        let lines = self.0.iter().flat_map(|check| {
            let problem = check
                .problem
                .iter()
                .flat_map(|problem| [format!("      why: {}", problem.cause), format!("      fix: {}", problem.fix)]);
            [format!("{}  {}", state(check), check.ability)].into_iter().chain(problem)
        });
        Page::new("ubdiag_doctor").lines(lines)
    }

    fn json(&self) -> String {
        to_json(&json!({ "checks": self.0 }))
    }

    fn csv_table(&self) -> Option<Table> {
        let mut table = Table::new(["Ability", "State", "Cause", "Fix"].map(|header| Column::text(header, 0)));
        for check in self.0 {
            let problem = check.problem.clone().unwrap_or_default();
            table.push([check.ability.clone(), state(check).into(), problem.cause, problem.fix]);
        }
        Some(table)
    }
}
