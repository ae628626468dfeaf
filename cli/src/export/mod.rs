//! Stacks as files for other tools.

mod callgrind;
pub mod perfetto;
mod pprof;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use ubdiag_protocol::report::Frames;

use crate::render::safe;

/// A name and a unit, as pprof has them.
pub type Measure<'a> = (&'a str, &'a str);

pub struct Stacks<'a> {
    pub frames: &'a Frames,
    pub measures: &'a [Measure<'a>],
    /// The measure for the formats that hold only one.
    pub main: usize,
    /// A stack, innermost first, and its value in each measure.
    pub samples: Vec<(&'a [u32], Vec<u64>)>,
    pub duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Pprof,
    FlameGraph,
    Folded,
    Callgrind,
}

#[derive(Clone, Debug)]
pub struct Destination(PathBuf, Kind);

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = checked_path(text)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let kind = match name.rsplit('.').next().unwrap_or_default() {
            "gz" | "pb" | "pprof" | "prof" => Kind::Pprof,
            "svg" => Kind::FlameGraph,
            "folded" | "collapsed" => Kind::Folded,
            _ if name.contains("callgrind") => Kind::Callgrind,
            _ => return Err("the name must end in .pb.gz or .pprof, .svg, .folded or .callgrind".into()),
        };
        Ok(Self(path, kind))
    }
}

/// So that a mistake shows before the measuring, and not after it.
pub fn checked_path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
    if text == "-" || path.is_dir() {
        return Err("expected the name of a file".into());
    }
    let writable = rustix::fs::access(if path.exists() { &path } else { directory }, rustix::fs::Access::WRITE_OK);
    writable.map(|()| path.clone()).map_err(|error| format!("{} cannot be written to: {error}", directory.display()))
}

pub fn trace_path(text: &str) -> Result<PathBuf, String> {
    let is_for_stacks = [".svg", ".gz", ".folded", ".callgrind"].iter().any(|extension| text.ends_with(extension));
    if is_for_stacks {
        Err("a timeline is written as .json; 'ubdiag profile' writes that kind".into())
    } else {
        checked_path(text)
    }
}

impl Destination {
    pub fn write(&self, stacks: &Stacks) -> Result<()> {
        let write = || {
            let bytes = match self.1 {
                Kind::Pprof => pprof::encode(stacks)?,
                Kind::FlameGraph => flame_graph(stacks)?,
                Kind::Folded => folded(stacks).into_bytes(),
                Kind::Callgrind => callgrind::encode(stacks).into_bytes(),
            };
            anyhow::Ok(std::fs::write(&self.0, bytes)?)
        };
        write().with_context(|| format!("cannot write {}", self.0.display()))
    }
}

fn folded(stacks: &Stacks) -> String {
    let mut lines = BTreeMap::<String, u64>::new();
    for (stack, values) in stacks.samples.iter().filter(|(_, values)| values[stacks.main] > 0) {
        let names = stack.iter().rev().map(|&frame| safe(&stacks.frames[frame].name()).replace(';', ":"));
        *lines.entry(Vec::from_iter(names).join(";")).or_default() += values[stacks.main];
    }
    lines.into_iter().map(|(stack, value)| format!("{stack} {value}\n")).collect()
}

pub fn flame_graph(stacks: &Stacks) -> Result<Vec<u8>> {
    let (lines, (name, unit), mut svg) = (folded(stacks), stacks.measures[stacks.main], Vec::new());
    // inferno refuses to draw nothing.
    let lines = if lines.is_empty() { "(nothing) 1".into() } else { lines };
    let mut options = inferno::flamegraph::Options::default();
    (options.title, options.count_name, options.deterministic) = (name.into(), unit.into(), true);
    inferno::flamegraph::from_lines(&mut options, lines.lines(), &mut svg)?;
    Ok(svg)
}
