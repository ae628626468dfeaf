//! `cluster diff`

use anyhow::{Result, bail, ensure};
use serde_json::{Map, json};
use ubdiag_protocol::report::{Change, DiffReport, DiffRow};

use super::frame::{coverage_json, coverage_lines, window_json, window_line};
use super::requests::stage_json;
use super::{Column, Page, Report, Table, to_json, units};

const TOO_LITTLE: &str = "too little to compare";

fn figures(row: &DiffRow) -> impl Iterator<Item = (&'static str, Change)> {
    DiffRow::FIGURES.into_iter().zip(row.changes.into_iter().flatten())
}

fn is_rate(figure: &str) -> bool {
    figure == DiffRow::FIGURES[3]
}

fn verdict(change: Change) -> &'static str {
    match change.interval {
        None => TOO_LITTLE,
        Some(_) if !change.is_certain() => "no sure change",
        Some(_) if change.rise() > 0.0 => "worse",
        Some(_) => "better",
    }
}

fn is_compared(report: &DiffReport) -> bool {
    report.rows.iter().flat_map(figures).any(|(_, change)| change.interval.is_some())
}

pub fn gate(report: &DiffReport, most: f64) -> Result<()> {
    ensure!(is_compared(report), "the gate fails, as there is {TOO_LITTLE}");
    let all = report.rows.iter().flat_map(|row| figures(row).map(move |(figure, change)| (row, figure, change)));
    let risen = Vec::from_iter(
        all.filter(|(.., change)| change.is_certain() && change.relative() > most)
            .map(|(row, figure, _)| format!("{} {figure}", row.series.name())),
    );
    ensure!(
        risen.is_empty(),
        "the gate fails: {} figures have risen by more than {:.1}%, such as {}",
        risen.len(),
        100.0 * most,
        risen[..risen.len().min(3)].join(", ")
    );
    // A figure that jumps within a side varies so much that no change is sure. That must not open the gate.
    let is_in_doubt = |row: &&DiffRow| {
        row.changes.is_some_and(|[avg, p50, ..]| {
            [(avg, 1.0), (p50, 0.25)]
                .into_iter()
                .any(|(change, least)| change.interval.is_some() && change.relative() > most.max(least))
        })
    };
    if let Some(row) = report.rows.iter().find(is_in_doubt) {
        bail!(
            "the gate fails: {} has risen far, though too unevenly to be sure; compare longer periods",
            row.series.name()
        );
    }
    let goes_on = |program: &String| report.rows.iter().any(|row| row.series.program == *program && row.calls[1] > 0);
    if let Some(row) =
        report.rows.iter().find(|row| row.calls[0] >= 1000 && row.calls[1] < 30 && goes_on(&row.series.program))
    {
        bail!("the gate fails: {} has hardly any calls afterwards; --filter leaves it out", row.series.name());
    }
    Ok(())
}

impl Report for DiffReport {
    fn page(&self) -> Page {
        let mut page = Page::new("ubdiag_cluster_diff");
        for (title, (window, coverage)) in ["Before", "After"].into_iter().zip(&self.sides) {
            page = page.line(title).lines(
                [window_line(*window)].into_iter().chain(coverage_lines(coverage)).map(|line| format!("  {line}")),
            );
        }
        let texts =
            [("Program", 2), ("Point", 0), ("Figure", 0)].map(|(header, rank)| Column::text(header, 0).flexible(rank));
        let numbers = [("Before", 0), ("After", 0), ("Change", 0), ("From", 1), ("To", 1)]
            .map(|(header, rank)| Column::number(header, 0).flexible(rank));
        let mut table = Table::numbered(texts.into_iter().chain(numbers).chain([Column::text("Verdict", 0)]));
        let mut rows = Vec::from_iter(&self.rows);
        rows.sort_by_key(|row| !figures(row).any(|(_, change)| change.is_certain()));
        for row in rows {
            let names = |figure: &str| [row.series.program.clone(), row.series.name(), figure.into()];
            if row.changes.is_none() {
                let rest = ["N/A", "N/A", "N/A", "on one side only"].map(String::from);
                table.push_numbered(names("calls").into_iter().chain(row.calls.map(units::count)).chain(rest));
            }
            for (figure, change) in
                figures(row).filter(|(figure, change)| !is_rate(figure) || change.values != [0.0; 2])
            {
                let values = change.values.map(|value| {
                    if is_rate(figure) { format!("{:.3}%", 100.0 * value) } else { units::short_ns(value as u64) }
                });
                let middle = if is_rate(figure) { change.rise() } else { change.relative() };
                let [low, high] = change.interval.map_or([None; 2], |ends| ends.map(Some));
                let amount = |share: f64| {
                    if is_rate(figure) {
                        format!("{:+.3} pt", 100.0 * share)
                    } else {
                        format!("{:+.1}%", 100.0 * share)
                    }
                };
                let amounts = [Some(middle), low, high].map(|share| share.map_or("N/A".into(), amount));
                table.push_numbered(
                    names(figure).into_iter().chain(values).chain(amounts).chain([verdict(change).into()]),
                );
            }
        }
        let rise = |row: &DiffRow| units::short_ns(row.changes.map_or(0, |changes| changes[2].rise() as u64));
        let summary = match self.tail_stage() {
            _ if self.rows.is_empty() => {
                Some("No point matches on either side; 'ubdiag cluster show' lists them.".into())
            }
            _ if !is_compared(self) => {
                Some(format!("There is {TOO_LITTLE}: a point needs 30 calls and 4 seconds on each side."))
            }
            _ if !self.rows.iter().flat_map(figures).any(|(_, change)| change.is_certain()) => {
                Some("No change is beyond chance.".into())
            }
            Some([outer, inner]) if outer != inner => Some(format!(
                "The P99 of {} has risen by {}. {} accounts for it, with {}.",
                outer.series.name(),
                rise(outer),
                inner.series.name(),
                rise(inner)
            )),
            Some([outer, _]) => Some(format!(
                "The P99 of {} has risen by {}, which no shorter stage accounts for.",
                outer.series.name(),
                rise(outer)
            )),
            None => None,
        };
        page.line("").table(table).lines(summary)
    }

    fn csv_table(&self) -> Option<Table> {
        let texts = ["Program", "Point", "Figure", "Verdict"].map(|header| Column::text(header, 0));
        let mut table = Table::new(
            texts.into_iter().chain(["Before", "After", "From", "To"].map(|header| Column::number(header, 0))),
        );
        for (row, (figure, change)) in self.rows.iter().flat_map(|row| figures(row).map(move |figure| (row, figure))) {
            let ends = change.interval.map_or(["N/A"; 2].map(String::from), |ends| ends.map(|end| format!("{end:.6}")));
            let names = [row.series.program.clone(), row.series.name(), figure.into(), verdict(change).into()];
            table.push(names.into_iter().chain(change.values.map(|value| value.to_string())).chain(ends));
        }
        Some(table)
    }

    fn json(&self) -> String {
        let row = |row: &DiffRow| {
            let figure = |(name, change): (&str, Change)| {
                (
                    name.to_owned(),
                    json!({ "before": change.values[0], "after": change.values[1], "interval": change.interval, "verdict": verdict(change) }),
                )
            };
            stage_json(
                None,
                &row.series,
                figures(row).map(figure).chain([("calls".into(), json!(row.calls))]).collect::<Map<_, _>>().into(),
            )
        };
        let [before, after] = self
            .sides
            .each_ref()
            .map(|(window, coverage)| json!({ "window": window_json(*window), "coverage": coverage_json(coverage) }));
        let tail_stage = self.tail_stage().map(|[_, inner]| stage_json(None, &inner.series, json!({})));
        to_json(
            &json!({ "before": before, "after": after, "points": Vec::from_iter(self.rows.iter().map(row)), "tail_stage": tail_stage }),
        )
    }
}
