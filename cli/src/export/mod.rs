//! Stacks as files for other tools.

mod callgrind;
pub mod perfetto;
mod pprof;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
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
        let kind = Kind::of(&path).ok_or("the name must end in .pb.gz or .pprof, .svg, .folded or .callgrind")?;
        Ok(Self(path, kind))
    }
}

impl Kind {
    fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        match name.rsplit('.').next()? {
            "gz" | "pb" | "pprof" | "prof" => Some(Self::Pprof),
            "svg" => Some(Self::FlameGraph),
            "folded" | "collapsed" => Some(Self::Folded),
            _ => name.contains("callgrind").then_some(Self::Callgrind),
        }
    }
}

/// So that a mistake shows before the measuring, and not after it.
pub fn checked_path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
    if text == "-" || path.is_dir() {
        return Err("expected the name of a file".into());
    }
    let tested = if path.exists() { &path } else { directory };
    let writable = rustix::fs::access(tested, rustix::fs::Access::WRITE_OK);
    writable.map(|()| path.clone()).map_err(|error| format!("{} cannot be written to: {error}", tested.display()))
}

pub fn trace_path(text: &str) -> Result<PathBuf, String> {
    if !text.ends_with(".json") && Kind::of(text.as_ref()).is_some() {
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

fn flame_graph(stacks: &Stacks) -> Result<Vec<u8>> {
    let (lines, (name, unit), mut svg) = (folded(stacks), stacks.measures[stacks.main], Vec::new());
    // inferno refuses to draw nothing.
    let (lines, unit) = if lines.is_empty() { ("(no samples) 1".into(), "empty graph") } else { (lines, unit) };
    let mut options = inferno::flamegraph::Options::default();
    (options.title, options.count_name, options.deterministic) = (name.into(), unit.into(), true);
    inferno::flamegraph::from_lines(&mut options, lines.lines(), &mut svg)?;
    Ok(svg)
}
