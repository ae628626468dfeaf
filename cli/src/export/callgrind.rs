//! The Callgrind format, for `callgrind_annotate` and KCachegrind.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use super::Stacks;
use crate::render::safe;

/// A file and a name.
type Function = (String, String);

pub fn encode(stacks: &Stacks) -> String {
    let place = |frame: u32| {
        let frame = &stacks.frames[frame];
        let (file, line) = frame.source.as_ref().map_or(("???", 0), |(file, line)| (file, *line));
        ((safe(file).into_owned(), safe(&frame.name()).into_owned()), line)
    };
    // By function: for each line, its own cost or that of a call from it.
    let (mut costs, mut total) = (BTreeMap::<Function, BTreeMap<(u32, Option<Function>), u64>>::new(), 0);
    for (stack, values) in &stacks.samples {
        let (mut callee, mut called) = (None, HashSet::new());
        total += values[stacks.main];
        let places = Vec::from_iter(stack.iter().map(|&frame| place(frame)));
        // A function's inclusive cost is that of the calls to it, so in a recursion only the outermost may count.
        let mut is_outermost = Vec::from_iter(places.iter().rev().map(|(function, _)| called.insert(function)));
        for (function, line) in &places {
            let (callee, counts) = callee.replace((function.clone(), is_outermost.pop() == Some(true))).unzip();
            if counts != Some(false) {
                *costs.entry(function.clone()).or_default().entry((*line, callee)).or_default() += values[stacks.main];
            }
        }
    }
    let event = stacks.measures[stacks.main].0.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let mut text = format!(
        "# callgrind format\nversion: 1\ncreator: ubdiag\npositions: line\nevents: {event}\nsummary: {total}\n"
    );
    for ((file, name), lines) in costs {
        let _ = write!(text, "\nfl={file}\nfn={name}\n");
        for ((line, callee), cost) in lines {
            if let Some((file, name)) = callee {
                let _ = write!(text, "cfi={file}\ncfn={name}\ncalls=1 0\n");
            }
            let _ = writeln!(text, "{line} {cost}");
        }
    }
    text
}
