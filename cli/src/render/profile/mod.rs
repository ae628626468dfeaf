//! `profile`

mod contrast;
mod functions;

use std::cmp::Reverse;

use serde_json::{Value, json};
use ubdiag_protocol::report::{Frame, Globs, ListedEvent, ProfileReport, Sampled, Weight, merge_by_key};

pub use self::contrast::Contrast;
use self::functions::{Cost, Functions};
use super::observed::{build_id_lines, build_ids_json, origin_json};
use super::units::{self, count};
use super::{Column, Page, Report, Table, to_json};
use crate::args::observe::{ProfileView, Sampling};
use crate::observe::About;

const NEIGHBOURS_SHOWN: usize = 6;

/// A name and a unit.
pub fn measure(sampled: &Sampled) -> (&str, &'static str) {
    match sampled {
        Sampled::CpuTime => ("cpu", "nanoseconds"),
        Sampled::OffCpu => ("off_cpu", "nanoseconds"),
        Sampled::Event(name) => (name, "count"),
    }
}

fn by_function(frame: &Frame) -> String {
    frame.name().into_owned()
}

fn percent(share: f64) -> String {
    format!("{:.2}", 100.0 * share)
}

pub struct Profiled<'a> {
    report: &'a ProfileReport,
    sampled: &'a Sampled,
    options: &'a Sampling,
    about: &'a About,
    functions: Functions<'a>,
}

impl<'a> Profiled<'a> {
    pub fn new(report: &'a ProfileReport, sampled: &'a Sampled, options: &'a Sampling, about: &'a About) -> Self {
        let name = |frame: &Frame| {
            if options.view == ProfileView::Lines { frame.label().into_owned() } else { by_function(frame) }
        };
        Self { report, sampled, options, about, functions: Functions::of(report, name) }
    }

    fn amount(&self, amount: u64) -> String {
        if matches!(self.sampled, Sampled::Event(_)) { count(amount) } else { units::short_ns(amount) }
    }

    /// Places in the functions' costs.
    fn ranked(&self) -> Vec<usize> {
        let filter = Globs::from(&self.options.filter[..]);
        let mut all = Vec::from_iter(
            self.functions
                .costs
                .iter()
                .enumerate()
                .filter(|(_, ((name, _), cost))| cost.cumulative.samples > 0 && filter.matches(name)),
        );
        all.sort_by_key(|&(_, (name, Cost { own, cumulative }))| {
            (
                Reverse(if self.options.sort == "self" {
                    (own.amount, cumulative.amount)
                } else {
                    (cumulative.amount, own.amount)
                }),
                name,
            )
        });
        all.into_iter().map(|(place, _)| place).collect()
    }

    fn flat(&self, shown: &[usize]) -> Table {
        let (unit, name) = (
            if *self.sampled == Sampled::OffCpu { "Waits" } else { "Samples" },
            if self.options.view == ProfileView::Lines { "Line" } else { "Function" },
        );
        let figures = [("Self(%)", 0), ("Cum(%)", 0), ("Self", 2), (unit, 3)]
            .map(|(header, rank)| Column::number(header, 0).flexible(rank));
        let mut table =
            Table::numbered(figures.into_iter().chain([Column::text("Module", 0).flexible(1), Column::text(name, 0)]));
        for ((name, module), Cost { own, cumulative }) in
            shown.iter().filter_map(|&place| self.functions.costs.get_index(place))
        {
            let shares = [own, cumulative].map(|weight| percent(self.functions.share(*weight)));
            table.push_numbered(shares.into_iter().chain([
                self.amount(own.amount),
                count(own.samples),
                module.to_string(),
                name.clone(),
            ]));
        }
        table
    }

    fn callers(&self, shown: &[usize]) -> Table {
        let (functions, stacks) = (&self.functions, self.functions.stacks());
        let mut table = Table::new([
            Column::number("#", 4),
            Column::text("Role", 0).uncut(),
            Column::number("Share(%)", 0).flexible(0),
            Column::number("Self(%)", 0).flexible(1),
            Column::text("Function", 0),
        ]);
        for (number, &place) in (1..).zip(shown) {
            let ([callers, callees], cost) = (Functions::neighbours(&stacks, place), functions.costs[place]);
            let row = |role: &str, &(other, weight): &(usize, Weight)| {
                [
                    number.to_string(),
                    role.into(),
                    percent(functions.share(weight)),
                    String::new(),
                    format!("  {}", functions.name(other)),
                ]
            };
            callers.iter().take(NEIGHBOURS_SHOWN).rev().for_each(|caller| table.push(row("caller", caller)));
            table.push([
                number.to_string(),
                "▶".into(),
                percent(functions.share(cost.cumulative)),
                percent(functions.share(cost.own)),
                functions.name(place).into(),
            ]);
            callees.iter().take(NEIGHBOURS_SHOWN).for_each(|callee| table.push(row("callee", callee)));
        }
        table
    }

    fn heading(&self) -> Vec<String> {
        let (total, profiles) = (self.functions.total, &self.report.profiles);
        let what = match self.sampled {
            Sampled::CpuTime if total.samples + self.report.outside == 0 => {
                "no samples; 'ubdiag timeline' shows what it waits for".into()
            }
            Sampled::CpuTime => {
                format!("{} of CPU time, in {} samples", self.amount(total.amount), count(total.samples))
            }
            Sampled::OffCpu => format!("{} blocked, in {} waits", self.amount(total.amount), count(total.samples)),
            Sampled::Event(name) => {
                format!("about {} {name}, in {} samples", self.amount(total.amount), count(total.samples))
            }
        };
        let whose = match (&profiles[..], self.report.processes()) {
            ([only], 1) => only.origin.largest.to_string(),
            (_, processes) => format!("{processes} processes"),
        };
        let inside = self
            .options
            .point
            .as_ref()
            .map(|point| format!("Only those inside {point}; {} others are left out", count(self.report.outside)));
        [format!("{whose}, over {}: {what}", units::short_ns(self.report.elapsed_ns))]
            .into_iter()
            .chain(inside)
            .chain([String::new()])
            .collect()
    }
}

fn loss_lines(report: &ProfileReport) -> impl Iterator<Item = String> {
    let lost =
        (report.lost > 0).then(|| format!("{} records were lost, as the reader fell behind.", count(report.lost)));
    lost.into_iter().chain(
        (report.partial > 0)
            .then(|| format!("Stacks that end before their thread's first frame: {}.", count(report.partial))),
    )
}

impl Report for Profiled<'_> {
    fn page(&self) -> Page {
        let (mut shown, has_callers) = (self.ranked(), self.options.view == ProfileView::Callers);
        shown.truncate(self.options.top.unwrap_or(if has_callers { 5 } else { 20 }));
        let table = if has_callers { self.callers(&shown) } else { self.flat(&shown) };
        let names = std::collections::HashSet::<&str>::from_iter(shown.iter().map(|&place| self.functions.name(place)));
        let frames =
            self.report.frames.iter().filter(|frame| frame.address.is_some() && names.contains(&*frame.name()));
        let page = self.about.page(["ubdiag_profile", "ubdiag_cluster_profile"]).lines(self.heading()).table(table);
        page.lines(build_id_lines(frames)).lines(loss_lines(self.report)).lines(self.about.note_lines())
    }

    fn json(&self) -> String {
        let (functions, (event, unit)) = (&self.functions, measure(self.sampled));
        let mut stacks = functions.stacks();
        merge_by_key(&mut stacks, |(stack, _)| stack.clone(), |own, other| own.1.add(other.1));
        stacks.sort_by_key(|(_, weight)| Reverse(weight.amount));
        let stack = |(stack, weight): &(Vec<usize>, Weight)| json!({ "stack": Vec::from_iter(stack.iter().map(|&place| functions.name(place))), "weight": weight.amount, "samples": weight.samples });
        let function = |((name, module), cost): (&(String, &str), &Cost)| json!({ "function": name, "module": module, "self": cost.own.amount, "cumulative": cost.cumulative.amount });
        let ranked = self
            .ranked()
            .into_iter()
            .take(self.options.top.unwrap_or(usize::MAX))
            .filter_map(|place| functions.costs.get_index(place));
        self.about.json(json!({
            "event": event, "unit": unit, "elapsed_ns": self.report.elapsed_ns, "samples": functions.total.samples, "weight": functions.total.amount,
            "lost": self.report.lost, "partial": self.report.partial, "outside": self.report.outside,
            "functions": Vec::from_iter(ranked.map(function)), "stacks": Vec::from_iter(stacks.iter().map(stack)),
            "processes": Vec::from_iter(self.report.profiles.iter().map(|profile| origin_json(&profile.origin))),
            "build_ids": build_ids_json(self.report.frames.iter()),
        }))
    }
}

pub struct Events(pub Vec<ListedEvent>);

impl Report for Events {
    fn page(&self) -> Page {
        let mut table = Table::numbered(["Event", "Kind", "State"].map(|header| Column::text(header, 0)));
        for event in &self.0 {
            table.push_numbered([
                event.name.clone(),
                event.kind.clone(),
                event.unavailable.map_or("available".into(), |why| format!("unavailable: {why}")),
            ]);
        }
        Page::new("ubdiag_events")
            .table(table)
            .line("Raw events are written rHEX, or pmu/field=value,.../ such as cpu/event=0xd1,umask=0x20/.")
    }

    fn json(&self) -> String {
        let event = |event: &ListedEvent| json!({ "name": event.name, "kind": event.kind, "unavailable": event.unavailable.map(|why| why.to_string()) });
        to_json(&json!({ "events": self.0.iter().map(event).collect::<Value>() }))
    }
}
