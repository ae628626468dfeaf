//! From sites to the rows of a report.
//!
//! The peak of a row is not the sum of its sites' peaks, nor the largest. So every change of a site is replayed here,
//! for each way of grouping.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use ubdiag_protocol::report::{
    Doubt, Frame, Frames, Grouping, HeapRequest, HeapRow, Origin, ProcessName, Stack, Threads, Usage,
};

use super::Look;

/// Of a row, when the rows are limited too.
const MOST_STACKS: usize = 32;
const WAYS: usize = 5;
/// The way in which all sites are one group.
const WHOLE: usize = 4;

struct Named {
    stack: Stack,
    chosen: u32,
    level: u64,
    /// For each way, its group's place.
    groups: [u32; WAYS],
}

#[derive(Clone, Copy, Default)]
struct Group {
    level: u64,
    peak: u64,
}

#[derive(Default)]
pub struct Rows {
    sites: Vec<Named>,
    groups: Vec<Group>,
    /// By way, thread, and frame or stack.
    places: HashMap<(usize, u32, Stack), u32>,
}

fn is_allocator(frame: &Frame) -> bool {
    const PREFIXES: [&str; 8] =
        ["operator new", "je_", "_rjem_", "tcmalloc::", "__rust_alloc", "__rust_realloc", "__rdl_", "ubdiag::heap::"];
    const NAMES: [&str; 7] =
        ["malloc", "calloc", "realloc", "reallocarray", "memalign", "aligned_alloc", "posix_memalign"];
    let name = frame.function.trim_start_matches('<').trim_start_matches("__rustc::");
    // With line tables alone, what is inlined has no path in its name.
    let is_our_wrapper =
        |path: &str| path.ends_with("/src/heap/mod.rs") && (path.contains("ubdiag") || path.contains("sdk/rust/"));
    frame.source.as_ref().is_some_and(|(path, _)| is_our_wrapper(path))
        || NAMES.contains(&name.trim_start_matches("__GI_").trim_start_matches("__libc_"))
        || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || ["libubdiag_heap.so", "libjemalloc.", "libtcmalloc"].iter().any(|module| frame.module.starts_with(module))
}

/// Code that allocates on behalf of its caller. Inlined templates may have no qualified name, but they have a file.
fn is_library(frame: &Frame) -> bool {
    const OF_CPP: &[&str] = &["std::", "__gnu_cxx::", "UbDiag::TrackedAllocator"];
    const OF_RUST: &[&str] = &["std::", "alloc::", "core::", "hashbrown::", "allocator_api2::"];
    let name = frame.function.trim_start_matches(['<', '&']);
    // As in `<T as alloc::slice::ConvertVec>::to_vec`.
    let name = name.split_once(" as ").filter(|(own_type, _)| !own_type.contains("::")).map_or(name, |(_, rest)| rest);
    is_allocator(frame)
        || if frame.is_rust { OF_RUST } else { OF_CPP }.iter().any(|prefix| name.starts_with(prefix))
        || matches!(name.trim_start_matches("__GI_").trim_start_matches('_'), "strdup" | "strndup")
        || ["libstdc++.", "libc++."].iter().any(|module| frame.module.starts_with(module))
            && !name.starts_with("__cxa_")
        || frame.source.as_ref().is_some_and(|(path, _)| path.contains("/include/c++/") || path.starts_with("/rustc/"))
}

impl Rows {
    /// How many sites have been added.
    pub fn known(&self) -> usize {
        self.sites.len()
    }

    pub fn add_site(&mut self, tid: u32, mut stack: Stack, frames: &mut Frames) {
        // A sampler inlined into Rust's allocation functions has their frames on both sides.
        let inside = stack.iter().take_while(|&&place| is_library(&frames[place])).count();
        stack.drain(
            ..stack[..inside].iter().rposition(|&place| is_allocator(&frames[place])).map_or(0, |last| last + 1),
        );
        if stack.is_empty() {
            stack.push(frames.add(Frame::called("(no stack)")));
        }
        // What a library allocates as it starts is its own, and not the dynamic linker's.
        let chosen = stack.iter().copied().find(|&place| !is_library(&frames[place]));
        let chosen = chosen.filter(|&place| !frames[place].module.starts_with("ld-linux")).unwrap_or(stack[0]);
        let keys = [(tid, vec![chosen]), (0, vec![chosen]), (tid, stack.clone()), (0, stack.clone()), (0, Vec::new())];
        let mut ways = 0..;
        let groups = keys.map(|(tid, key)| {
            *self.places.entry((ways.next().unwrap_or_default(), tid, key)).or_insert_with(|| {
                self.groups.push(Group::default());
                self.groups.len() as u32 - 1
            })
        });
        self.sites.push(Named { stack, chosen, level: 0, groups });
    }

    /// All of its sites must have been added.
    pub fn replay(&mut self, look: &Look) {
        if look.has_gap {
            // What a site held before its first change is not known. With 0 the peaks cannot come out too high.
            let changed = HashSet::from_iter(look.changes.iter().map(|&(site, _)| site));
            (0..self.sites.len() as u32).for_each(|site| self.set(site, 0));
            let unchanged = (0..).zip(&look.sites).filter(|(site, _)| !changed.contains(site));
            unchanged.for_each(|(site, unchanged)| self.set(site, unchanged.usage.current));
        }
        look.changes.iter().for_each(|&(site, level)| self.set(site, level));
    }

    fn set(&mut self, site: u32, level: u64) {
        let site = &mut self.sites[site as usize];
        for place in site.groups {
            let group = &mut self.groups[place as usize];
            group.level = group.level.wrapping_sub(site.level).wrapping_add(level);
            group.peak = group.peak.max(group.level);
        }
        site.level = level;
    }

    pub fn totals(&self, look: &Look) -> (Usage, Option<Doubt>) {
        if let Some(totals) = look.exact_totals {
            return (totals, None);
        }
        let mut sum = Usage::sum(look.sites.iter().map(|site| &site.usage));
        let replayed = self.sites.first().map_or(0, |site| self.groups[site.groups[WHOLE] as usize].peak);
        sum.peak = sum.peak.max(sum.current).max(replayed);
        let variance = look.sites.iter().map(|site| site.variance).sum();
        (sum, look.sample_bytes.map(|sample_bytes| Doubt { variance, sample_bytes }))
    }

    /// The rows refer to `frames`.
    pub fn report(
        &self,
        look: &Look,
        request: &HeapRequest,
        process: &ProcessName,
        frames: &mut Frames,
    ) -> Vec<HeapRow> {
        let way = match request.grouping {
            Grouping::Raw => 2,
            grouping => usize::from(grouping == Grouping::Frame) + 2 * usize::from(request.is_unfiltered),
        };
        let mut groups = indexmap::IndexMap::<u32, (HeapRow, HashSet<u32>)>::new();
        for (named, site) in self.sites.iter().zip(&look.sites).filter(|(_, site)| site.usage.allocs > 0) {
            let row = HeapRow {
                origin: Origin::default(),
                threads: Threads::One(site.tid),
                frames: if request.is_unfiltered { named.stack.clone() } else { vec![named.chosen] },
                usage: site.usage,
                doubt: look.sample_bytes.map(|sample_bytes| Doubt { variance: site.variance, sample_bytes }),
                records: 1,
                stacks: vec![(named.stack.clone(), site.usage)],
            };
            match groups.get_mut(&named.groups[way]) {
                Some((group, tids)) => {
                    group.merge(row);
                    tids.insert(site.tid);
                }
                None => drop(groups.insert(named.groups[way], (row, HashSet::from_iter([site.tid])))),
            }
        }
        let finish = |(group, (mut row, tids)): (u32, (HeapRow, HashSet<u32>))| {
            row.usage.peak = row.usage.peak.max(row.usage.current).max(self.groups[group as usize].peak);
            row.origin = Origin::of(process, row.usage.current);
            row.threads = match Vec::from_iter(tids)[..] {
                ref tids if tids.contains(&0) => Threads::Many(0),
                [tid] => Threads::One(tid),
                ref tids => Threads::Many(tids.len() as u32),
            };
            row.combine_stacks();
            row
        };
        let mut rows = Vec::from_iter(groups.into_iter().map(finish));
        rows.retain(|row| {
            request.filter.is_empty()
                || request.filter.matches(&row.label(frames))
                || request.filter.matches(&frames[row.frames[0]].name())
        });
        request.most_rows.into_iter().for_each(|most| limit(&mut rows, most as usize, frames));
        rows
    }
}

/// Keeps what is large by any measure, and the sums whole.
fn limit(rows: &mut Vec<HeapRow>, most: usize, frames: &mut Frames) {
    let (sum, other) = (Usage::sum(rows.iter().map(|row| &row.usage)), frames.add(Frame::called("(other)")));
    let share = |part: u64, whole: u64| (u128::from(part) << 32) / u128::from(whole.max(1));
    rows.sort_by_key(|HeapRow { usage, .. }| {
        Reverse(
            share(usage.current, sum.current).max(share(usage.total, sum.total)).max(share(usage.allocs, sum.allocs)),
        )
    });
    let rest = rows.drain(most.min(rows.len())..).reduce(|mut rest, row| {
        rest.merge(row);
        rest
    });
    rows.extend(rest.map(|rest| HeapRow {
        origin: Origin::of(&rest.origin.largest, rest.usage.current),
        threads: Threads::Many(0),
        frames: vec![other],
        stacks: vec![(vec![other], rest.usage)],
        ..rest
    }));
    for row in rows.iter_mut().filter(|row| row.stacks.len() > MOST_STACKS) {
        let rest = Usage::sum(row.stacks.split_off(MOST_STACKS).iter().map(|(_, usage)| usage));
        row.stacks.push((vec![row.frames[0], other], rest));
    }
}
