//! The few messages of pprof's `profile.proto` that we write.

use std::collections::{HashMap, HashSet};
use std::io::Write;

use prost::Message;

use super::Stacks;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "10")]
    duration_ns: u64,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "5")]
    file_name: u64,
    #[prost(uint64, tag = "6")]
    build_id: u64,
    /// Keeps pprof from looking for the file on the reader's host, where it may be another.
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file_name: u64,
}

pub fn encode(stacks: &Stacks) -> std::io::Result<Vec<u8>> {
    let (mut profile, mut strings) = (Profile::default(), indexmap::IndexSet::from([String::new()]));
    let mut string = |text: &str| strings.insert_full(text.into()).0 as u64;
    let (mut mappings, mut functions) = (HashMap::new(), HashMap::new());
    // Ids begin at 1.
    for (id, frame) in (1..).zip(stacks.frames.iter()) {
        let (file, line) = frame.source.as_ref().map_or(("", 0), |(file, line)| (file, *line));
        let module = (string(&frame.module), string(frame.address.as_ref().map_or("", |(build_id, _)| build_id)));
        let mapping = *mappings.entry(module).or_insert_with(|| {
            profile.mappings.push(Mapping { id, file_name: module.0, build_id: module.1, has_functions: true });
            id
        });
        let function =
            *functions.entry((string(&frame.name()), string(file))).or_insert_with_key(|&(name, file_name)| {
                profile.functions.push(Function { id, name, file_name });
                id
            });
        profile.locations.push(Location { id, mapping, lines: vec![Line { function, line }] });
    }
    // pprof takes the first for the program.
    let is_library = |name: &String| name.is_empty() || name.starts_with('[') || name.contains(".so");
    let libraries = HashSet::<u64>::from_iter(
        stacks.frames.iter().filter(|frame| is_library(&frame.module)).map(|frame| string(&frame.module)),
    );
    profile.mappings.sort_by_key(|mapping| libraries.contains(&mapping.file_name));
    let sample = |(stack, values): &(&[u32], Vec<u64>)| Sample {
        locations: stack.iter().map(|&frame| u64::from(frame) + 1).collect(),
        values: values.clone(),
    };
    profile.samples = stacks.samples.iter().map(sample).collect();
    profile.sample_types =
        stacks.measures.iter().map(|(name, unit)| ValueType { name: string(name), unit: string(unit) }).collect();
    profile.default_sample_type = string(stacks.measures[stacks.main].0);
    profile.duration_ns = stacks.duration.unwrap_or_default().as_nanos() as u64;
    profile.strings = strings.into_iter().collect();
    let mut compressed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    compressed.write_all(&profile.encode_to_vec())?;
    compressed.finish()
}
