//! Reports on memory, in UbDiag's layout on one host. What their rows have in common is here.

pub mod growth;
mod heap;
mod keys;
mod measure;
pub mod watched;

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Instant;

use serde_json::{Map, Value, json};
use ubdiag_protocol::report::{Apart, Origin, ProcessName, Usage};

pub use self::heap::Heap;
pub use self::keys::Keys;
pub use self::measure::{Measure, Measures, Order};
use super::{Column, Table};
use crate::args::observe::Memory;
use crate::observe::About;

const DEFAULT_TOP: usize = 20;

/// The first report's rows, from which the rates of later ones are counted.
#[derive(Default)]
pub struct Rates {
    first_at: Option<Instant>,
    first: RefCell<HashMap<(ProcessName, String), Usage>>,
}

/// How one report is to be printed.
pub struct Style<'a> {
    options: &'a Memory,
    about: &'a About,
    rates: &'a Rates,
    /// Since the first report, unless this is it.
    seconds: Option<f64>,
}

impl<'a> Style<'a> {
    pub fn new(options: &'a Memory, about: &'a About, rates: &'a mut Rates) -> Self {
        let seconds = rates.first_at.map(|at| at.elapsed().as_secs_f64());
        rates.first_at.get_or_insert_with(Instant::now);
        Self { options, about, rates, seconds }
    }

    fn is_of_cluster(&self) -> bool {
        self.about.coverage.is_some()
    }

    fn top(&self) -> usize {
        self.options.top.unwrap_or(DEFAULT_TOP)
    }

    fn measures(&self) -> &[Measure] {
        self.options.show.as_ref().map_or(&Measure::USUAL, |measures| &measures.0)
    }

    /// `describe` gives a row's origin, label and figures. Ties go by name, so the order is total.
    fn sort<Row>(
        &self,
        rows: &mut Vec<Row>,
        describe: impl Fn(&Row) -> (&Origin, String, Usage),
        name: impl Fn(&Row) -> String,
    ) {
        let mut described = Vec::from_iter(rows.drain(..).map(|row| {
            let (origin, label, usage) = describe(&row);
            (origin.largest.key(self.about.apart), label, usage, row)
        }));
        let order = self.options.sort.clone().unwrap_or_default();
        described
            .sort_by(|a, b| order.compare((&a.1, &a.2), (&b.1, &b.2)).then_with(|| (&a.1, &a.0).cmp(&(&b.1, &b.0))));
        if self.seconds.is_none() && self.measures().iter().any(|measure| measure.is_rate()) {
            self.rates
                .first
                .borrow_mut()
                .extend(described.iter().map(|(process, _, usage, row)| ((process.clone(), name(row)), *usage)));
        }
        rows.extend(described.into_iter().map(|(.., row)| row));
    }

    /// `own` are the columns that name a row.
    fn table(&self, own: impl IntoIterator<Item = Column>, last: Option<Column>) -> Table {
        let measures = self.measures().iter().map(|measure| measure.column(self.options.bytes, self.is_of_cluster()));
        let columns = self
            .about
            .origin_columns()
            .into_iter()
            .chain(own)
            .chain(measures)
            .chain(last)
            .chain(self.about.spread_columns());
        let mut table = Table::numbered(columns);
        if self.options.show.is_some() {
            table.columns.iter_mut().for_each(Column::align_left);
        }
        if self.is_of_cluster() { table } else { table.fixed() }
    }

    /// `name` tells the row from one report to the next.
    fn cells(&self, origin: &Origin, name: String, usage: &Usage) -> Vec<String> {
        let first =
            self.rates.first.borrow().get(&(origin.largest.key(self.about.apart), name)).copied().unwrap_or_default();
        let since_first = self.seconds.map(|seconds| (first, seconds));
        self.measures().iter().map(|measure| measure.cell(usage, since_first, self.options.bytes)).collect()
    }

    fn size(&self, bytes: u64) -> String {
        measure::size(bytes, self.options.bytes)
    }

    fn spread_cells(&self, origin: &Origin) -> Vec<String> {
        self.about.spread_cells(origin, self.size(origin.largest_part))
    }

    fn json_rows<Row>(&self, rows: &[Row], row: impl Fn(&Row) -> Value) -> Vec<Value> {
        rows.iter().take(self.options.top.unwrap_or(usize::MAX)).map(row).collect()
    }

    /// What a footnote adds about peaks.
    fn merged_peaks(&self) -> &'static str {
        if self.about.apart == Apart::Processes {
            ""
        } else {
            " Of several processes it is the highest that one reached."
        }
    }
}

fn usage_json(usage: &Usage) -> Map<String, Value> {
    let (min_size, max_size) = usage.sizes.unzip();
    super::object(json!({
        "current": usage.current, "total": usage.total, "allocs": usage.allocs, "frees": usage.frees, "peak": usage.peak,
        "min_size": min_size, "max_size": max_size, "first_seen_ns": usage.first_seen_ns,
    }))
}
