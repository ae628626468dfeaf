//! A profile's weight by function, by line, and by caller and callee.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use ubdiag_protocol::report::{Frame, ProfileReport, Weight};

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub own: Weight,
    /// With all that it calls. A recursion counts once.
    pub cumulative: Weight,
}

pub struct Functions<'a> {
    report: &'a ProfileReport,
    /// By name and module.
    pub costs: IndexMap<(String, &'a str), Cost>,
    /// For each frame, its place in `costs`.
    places: Vec<usize>,
    pub total: Weight,
}

impl<'a> Functions<'a> {
    /// `name` says what a frame counts under.
    pub fn of(report: &'a ProfileReport, name: impl Fn(&Frame) -> String) -> Self {
        let mut costs = IndexMap::new();
        let places = report
            .frames
            .iter()
            .map(|frame| costs.insert_full((name(frame), &*frame.module), Cost::default()).0)
            .collect();
        let mut functions = Self { report, costs, places, total: Weight::default() };
        let mut counted_in = vec![usize::MAX; functions.costs.len()];
        for (number, (stack, weight)) in functions.stacks().into_iter().enumerate() {
            functions.total.add(weight);
            stack.first().into_iter().for_each(|&innermost| functions.costs[innermost].own.add(weight));
            for place in stack.into_iter().filter(|&place| std::mem::replace(&mut counted_in[place], number) != number)
            {
                functions.costs[place].cumulative.add(weight);
            }
        }
        functions
    }

    /// As places in `costs`.
    pub fn stacks(&self) -> Vec<(Vec<usize>, Weight)> {
        let stacks = self.report.profiles.iter().flat_map(|profile| &profile.stacks);
        stacks
            .map(|(stack, weight)| {
                (stack.iter().filter_map(|&frame| self.places.get(frame as usize).copied()).collect(), *weight)
            })
            .collect()
    }

    pub fn name(&self, place: usize) -> &str {
        self.costs.get_index(place).map_or("", |((name, _), _)| name)
    }

    pub fn share(&self, weight: Weight) -> f64 {
        weight.amount as f64 / self.total.amount.max(1) as f64
    }

    /// Those that call the function at `place`, and those that it calls, the heaviest first.
    pub fn neighbours(stacks: &[(Vec<usize>, Weight)], place: usize) -> [Vec<(usize, Weight)>; 2] {
        [(0, 1), (1, 0)].map(|(own, other)| {
            let mut sums = HashMap::<usize, Weight>::new();
            for (stack, weight) in stacks {
                let others = HashSet::<usize>::from_iter(
                    stack.windows(2).filter(|pair| pair[own] == place).map(|pair| pair[other]),
                );
                others.into_iter().for_each(|other| sums.entry(other).or_default().add(*weight));
            }
            let mut sums = Vec::from_iter(sums);
            sums.sort_by_key(|&(other, weight)| (std::cmp::Reverse(weight.amount), other));
            sums
        })
    }
}
