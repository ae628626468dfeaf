//! `mempoint`

use serde_json::{Value, json};
use ubdiag_protocol::report::{Breakdown, KeyRow, KeysReport};

use super::{Style, usage_json};
use crate::render::observed::{origin_json, process_table};
use crate::render::units::{self, count};
use crate::render::{Column, Page, Report, Table, object};

const NAME_WIDTHS: [usize; 2] = [10, 22];

pub struct Keys<'a> {
    report: &'a KeysReport,
    style: Style<'a>,
}

impl<'a> Keys<'a> {
    pub fn new(report: &'a mut KeysReport, style: Style<'a>) -> Self {
        style.sort(&mut report.rows, |row| (&row.origin, row.label(), row.usage), KeyRow::label);
        Self { report, style }
    }

    fn name_columns(&self) -> [Column; 2] {
        let [category, key] = if self.style.is_of_cluster() { [0; 2] } else { NAME_WIDTHS };
        [Column::text("Category", category), Column::text("Key", key)]
    }

    /// A long name widens its column, since a name that is cut could be taken for another.
    fn name_cells(&self, row: &KeyRow) -> Vec<String> {
        self.style
            .about
            .origin_cells(&row.origin.largest)
            .into_iter()
            .chain([row.category.clone(), row.key.clone()])
            .collect()
    }

    fn sections(&self, page: Page, rows: &[&KeyRow]) -> Page {
        let (style, shown) = (&self.style, &rows[..rows.len().min(self.style.top())]);
        let mut table = style.table(self.name_columns(), None).widening();
        for row in shown {
            let figures = style.cells(&row.origin, row.label(), &row.usage);
            table.push_numbered([self.name_cells(row), figures, style.spread_cells(&row.origin)].concat());
        }
        let more =
            (rows.len() > shown.len()).then(|| format!("({} more keys; --top shows them)", rows.len() - shown.len()));
        let mut page = page.table(table).lines(more);
        for (title, table) in [("Leak Detection:", self.leaks(rows)), ("Struct Memory Breakdown:", self.fields(shown))]
        {
            if table.rows().len() > 0 {
                page = page.line("").line(title).table(table.fixed().widening());
            }
        }
        let bounds = shown
            .iter()
            .filter(|row| row.peak_bound > 0)
            .map(|row| format!("{} ±{}", row.label(), style.size(row.peak_bound)));
        let bounds = Some(Vec::from_iter(bounds).join(", ")).filter(|bounds| !bounds.is_empty());
        page.lines(
            bounds.map(|bounds| format!("* Peak is not exact where several threads are busy with a key: {bounds}")),
        )
    }

    fn leaks(&self, rows: &[&KeyRow]) -> Table {
        let figures = [Column::number("Objects", 10), Column::number("Max Age (min)", 14)];
        let mut table =
            Table::new(self.style.about.origin_columns().into_iter().chain(self.name_columns()).chain(figures));
        for (row, aged) in rows.iter().filter_map(|row| Some((row, row.aged?))) {
            table.push(
                self.name_cells(row)
                    .into_iter()
                    .chain([count(aged.objects), format!("{:.1}", aged.max_age_ns as f64 / 60e9)]),
            );
        }
        table
    }

    fn fields(&self, rows: &[&KeyRow]) -> Table {
        let sizes = [Column::number("Static Size", 12), Column::number("Heap Size", 12)];
        let mut table = Table::new(
            self.style
                .about
                .origin_columns()
                .into_iter()
                .chain([Column::text("Type", 18), Column::text("Field", 16)])
                .chain(sizes)
                .chain([Column::text("Note", 6)]),
        );
        for (row, Breakdown { type_name, fields, padding }) in
            rows.iter().filter_map(|row| Some((row, row.breakdown.as_ref()?)))
        {
            let (mut whole, mut heap) = (0, 0);
            let mut push = |name: &str, sizes: [u64; 2], note: &str| {
                table.push(
                    self.style
                        .about
                        .origin_cells(&row.origin.largest)
                        .into_iter()
                        .chain([type_name.clone(), name.into()])
                        .chain(sizes.map(|bytes| self.style.size(bytes)))
                        .chain([note.into()]),
                );
            };
            for field in fields {
                let note = if field.heap_size > 0 {
                    "heap"
                } else if field.is_string {
                    "SSO"
                } else {
                    ""
                };
                push(&field.name, [field.static_size.into(), field.heap_size.into()], note);
                (whole, heap) = (whole + u64::from(field.static_size), heap + u64::from(field.heap_size));
            }
            if *padding > 0 {
                push("Padding", [(*padding).into(), 0], "");
            }
            let whole = whole + u64::from(*padding);
            let share = |part: u64| 100.0 * part as f64 / (whole + heap).max(1) as f64;
            push("TOTAL", [whole, heap], &format!("S:{:.1}% H:{:.1}%", share(whole), share(heap)));
        }
        table
    }
}

impl Report for Keys<'_> {
    fn page(&self) -> Page {
        let (style, rows) = (&self.style, || self.report.rows.iter());
        let mut page = style.about.page(["ubdiag_mempoint", "ubdiag_cluster_mempoint"]);
        if style.is_of_cluster() {
            let peaks = Some(style.merged_peaks()).filter(|peaks| !peaks.is_empty());
            page = self
                .sections(page, &Vec::from_iter(rows()))
                .lines(peaks.map(|peaks| format!("* Peak is the most that was live at once.{peaks}")));
        }
        for process in self.report.processes.iter().filter(|_| !style.is_of_cluster()) {
            let own = Vec::from_iter(rows().filter(|row| row.origin.largest == *process));
            page = page.for_csv((self.report.processes.len() > 1).then(|| process_table(process)));
            page = self.sections(page.line(format!("MemPoint Status (pid: {})", process.pid)), &own).line("");
        }
        let dropped = (self.report.dropped > 0).then(|| {
            format!("{} events were dropped, so the figures are not exact.", units::count(self.report.dropped))
        });
        page.lines(dropped).lines(style.about.note_lines())
    }

    fn json(&self) -> String {
        let rows = self.style.json_rows(&self.report.rows, |row| {
            let mut json = object(json!({ "category": row.category, "key": row.key }));
            json.extend(usage_json(&row.usage));
            json.extend(object(json!({ "peak_bound": row.peak_bound, "aged": row.aged, "breakdown": row.breakdown })));
            json.extend(origin_json(&row.origin));
            Value::from(json)
        });
        self.style.about.json(json!({ "rows": rows, "dropped": self.report.dropped }))
    }
}
