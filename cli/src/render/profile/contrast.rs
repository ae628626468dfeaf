//! `cluster profile --against-peers`: the functions whose share on some nodes is unlike that on the others.

use anyhow::{Result, ensure};
use serde_json::json;
use ubdiag_protocol::report::{Globs, ProfileReport, Weight};

use super::functions::{Cost, Functions};
use super::{by_function, loss_lines, percent};
use crate::args::observe::Sampling;
use crate::observe::About;
use crate::render::units::count;
use crate::render::{Column, Page, Report, Table};

/// In standard errors. With hundreds of functions, chance then shows one in about a hundred reports.
const SIGNIFICANT: f64 = 4.0;
const LEAST_DIFFERENCE: f64 = 0.01;
const MORE_SAMPLES: &str = "raise --frequency or --duration";

/// Shares of a profile.
#[derive(Clone, Copy)]
struct Shares {
    own: f64,
    peers: f64,
}

struct Difference {
    function: String,
    module: String,
    alone: Shares,
    cumulative: Shares,
}

pub struct Contrast<'a> {
    all: &'a ProfileReport,
    differences: Vec<Difference>,
    /// The node's and its peers'.
    totals: [Weight; 2],
    processes: [u32; 2],
    about: &'a About,
}

fn less(whole: Weight, part: Weight) -> Weight {
    Weight { samples: whole.samples.saturating_sub(part.samples), amount: whole.amount.saturating_sub(part.amount) }
}

impl Shares {
    fn difference(self) -> f64 {
        self.own - self.peers
    }

    /// By the test for two proportions.
    fn is_significant(self, totals: [Weight; 2]) -> bool {
        let [own, peers] = totals.map(|total| total.samples as f64);
        let pooled = (self.own * own + self.peers * peers) / (own + peers);
        let error = (pooled * (1.0 - pooled) * (1.0 / own + 1.0 / peers)).sqrt();
        self.difference().abs() > SIGNIFICANT * error
    }
}

impl<'a> Contrast<'a> {
    /// `all` includes `own`.
    pub fn new(own: &ProfileReport, all: &'a ProfileReport, options: &Sampling, about: &'a About) -> Result<Self> {
        let (of_own, of_all) = (Functions::of(own, by_function), Functions::of(all, by_function));
        let totals = [of_own.total, less(of_all.total, of_own.total)];
        ensure!(
            totals[0].samples > 0,
            "that node has no samples; {MORE_SAMPLES}, or see what it waits for with --off-cpu"
        );
        ensure!(totals[1].samples > 0, "its peers have no samples; {MORE_SAMPLES}");
        // Waits are all taken, and none sampled.
        let (filter, is_sampled) = (Globs::from(&options.filter[..]), !options.off_cpu);
        let differs = |shares: Shares| {
            shares.difference().abs() >= LEAST_DIFFERENCE && (!is_sampled || shares.is_significant(totals))
        };
        let shares = |own: Weight, all: Weight| Shares {
            own: of_own.share(own),
            peers: less(all, own).amount as f64 / totals[1].amount.max(1) as f64,
        };
        let differ = |(key, cost): (&(String, &str), &Cost)| {
            let own = of_own.costs.get(key).copied().unwrap_or_default();
            let (alone, cumulative) = (shares(own.own, cost.own), shares(own.cumulative, cost.cumulative));
            (filter.matches(&key.0) && (differs(alone) || differs(cumulative))).then(|| Difference {
                function: key.0.clone(),
                module: key.1.into(),
                alone,
                cumulative,
            })
        };
        let mut differences = Vec::from_iter(of_all.costs.iter().filter_map(differ));
        // What the node does more of comes first: the rest mostly just gives way to it.
        let rank = |difference: &Difference| {
            [difference.alone.difference(), difference.cumulative.difference()]
                .map(|share| (share * 100.0).round() as i32)
        };
        differences.sort_by_key(|difference| std::cmp::Reverse(rank(difference)));
        differences.truncate(options.top.unwrap_or(20));
        Ok(Self { all, differences, totals, processes: [own.processes(), all.processes() - own.processes()], about })
    }
}

impl Report for Contrast<'_> {
    fn page(&self) -> Page {
        let headers = [
            ("Self(%)", 0),
            ("Peers(%)", 0),
            ("Difference", 0),
            ("Cum(%)", 1),
            ("PeersCum(%)", 1),
            ("CumDifference", 0),
        ];
        let columns = headers.map(|(header, rank)| Column::number(header, 0).flexible(rank));
        let mut table = Table::numbered(
            columns.into_iter().chain([Column::text("Module", 0).flexible(2), Column::text("Function", 0)]),
        );
        for Difference { function, module, alone, cumulative } in &self.differences {
            let [difference, of_cumulative] =
                [alone, cumulative].map(|shares| format!("{:+.2}", 100.0 * shares.difference()));
            table.push_numbered([
                percent(alone.own),
                percent(alone.peers),
                difference,
                percent(cumulative.own),
                percent(cumulative.peers),
                of_cumulative,
                module.clone(),
                function.clone(),
            ]);
        }
        let [own, peers] = [0, 1].map(|side| count(self.totals[side].samples / u64::from(self.processes[side].max(1))));
        let heading = format!(
            "Samples of each process: {own} on the chosen node, and {peers} on its peers ({})",
            self.processes[1]
        );
        let page = self.about.page(["ubdiag_cluster_profile"; 2]).line(heading).line("");
        let page = if self.differences.is_empty() {
            page.line("No function's share differs by more than chance would make it.")
        } else {
            page.table(table)
        };
        page.lines(loss_lines(self.all)).lines(self.about.note_lines())
    }

    fn json(&self) -> String {
        let difference = |Difference { function, module, alone, cumulative }: &Difference| {
            json!({
                "function": function, "module": module, "self_share": alone.own, "peers_self_share": alone.peers,
                "cumulative_share": cumulative.own, "peers_cumulative_share": cumulative.peers,
            })
        };
        self.about.json(json!({
            "samples": self.totals[0].samples, "peers_samples": self.totals[1].samples, "peers": self.processes[1], "lost": self.all.lost,
            "differences": Vec::from_iter(self.differences.iter().map(difference)),
        }))
    }
}
