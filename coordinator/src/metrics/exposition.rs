//! Prometheus's `metrics.proto`, and the same families in its text format 0.0.4.
//!
//! The client libraries either lack native histograms, or write only OpenMetrics, which `promtool` does not check.

use std::fmt::Write;

use prost::Message;
use ubdiag_protocol::summary::Stats;

pub const PROTOBUF: &str =
    "application/vnd.google.protobuf; proto=io.prometheus.client.MetricFamily; encoding=delimited";
pub const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// 32 native buckets for each power of two, each 2.2% wide.
const SCHEMA: i32 = 5;
/// Only a call of 0 ns lies below it.
const ZERO_THRESHOLD: f64 = 5e-10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Counter = 0,
    Gauge = 1,
    Histogram = 4,
}

#[derive(Message)]
pub struct Family {
    #[prost(string, required, tag = "1")]
    name: String,
    #[prost(string, required, tag = "2")]
    help: String,
    #[prost(int32, required, tag = "3")]
    kind: i32,
    #[prost(message, repeated, tag = "4")]
    metrics: Vec<Metric>,
}

#[derive(Message)]
struct Metric {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, optional, tag = "2")]
    gauge: Option<f64>,
    #[prost(message, optional, tag = "3")]
    counter: Option<f64>,
    #[prost(message, optional, tag = "7")]
    histogram: Option<Histogram>,
}

#[derive(Clone, Message)]
pub struct Label {
    #[prost(string, required, tag = "1")]
    name: String,
    #[prost(string, required, tag = "2")]
    value: String,
}

#[derive(Message)]
struct Histogram {
    #[prost(uint64, required, tag = "1")]
    count: u64,
    #[prost(double, required, tag = "2")]
    sum: f64,
    #[prost(message, repeated, tag = "3")]
    classic: Vec<Bucket>,
    #[prost(sint32, required, tag = "5")]
    schema: i32,
    #[prost(double, required, tag = "6")]
    zero_threshold: f64,
    #[prost(uint64, required, tag = "7")]
    zero_count: u64,
    #[prost(message, repeated, tag = "12")]
    spans: Vec<Span>,
    /// Each bucket's count less that of the one before.
    #[prost(sint64, repeated, tag = "13")]
    deltas: Vec<i64>,
}

#[derive(Message)]
struct Bucket {
    #[prost(uint64, required, tag = "1")]
    cumulative_count: u64,
    #[prost(double, required, tag = "2")]
    upper_bound: f64,
}

#[derive(Message)]
struct Span {
    /// From the end of the span before.
    #[prost(sint32, required, tag = "1")]
    offset: i32,
    #[prost(uint32, required, tag = "2")]
    length: u32,
}

pub fn label(name: &str, value: &str) -> Label {
    Label { name: name.into(), value: value.into() }
}

impl Family {
    pub fn values(kind: Kind, name: &str, help: &str, values: impl IntoIterator<Item = (Vec<Label>, f64)>) -> Self {
        let metric = |(labels, value)| Metric {
            labels,
            gauge: (kind == Kind::Gauge).then_some(value),
            counter: (kind == Kind::Counter).then_some(value),
            histogram: None,
        };
        Self::new(kind, name, help, values.into_iter().map(metric))
    }

    pub fn histograms<'a>(name: &str, help: &str, all: impl Iterator<Item = (Vec<Label>, &'a Stats)>) -> Self {
        let metric = |(labels, stats)| Metric { labels, histogram: Some(Histogram::of(stats)), ..Metric::default() };
        Self::new(Kind::Histogram, name, help, all.map(metric))
    }

    fn new(kind: Kind, name: &str, help: &str, metrics: impl Iterator<Item = Metric>) -> Self {
        Self { name: format!("ubdiag_{name}"), help: help.into(), kind: kind as i32, metrics: metrics.collect() }
    }
}

/// 1, 2 and 5 times each power of ten, from 100 ns to 50 s.
fn classic_bounds_ns() -> impl Iterator<Item = u64> {
    (2..=10).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)))
}

impl Histogram {
    /// Our buckets and Prometheus's share no edges, so the calls of each go where its midpoint lies.
    fn of(stats: &Stats) -> Self {
        let calls = || stats.histogram.buckets().map(|(bucket, count)| (ubdiag_buckets::midpoint(bucket), count));
        let (mut rest, mut cumulative_count) = (calls().peekable(), 0);
        let classic = classic_bounds_ns().map(|bound_ns| {
            while let Some((_, count)) = rest.next_if(|(ns, _)| *ns <= bound_ns) {
                cumulative_count += count;
            }
            Bucket { cumulative_count, upper_bound: bound_ns as f64 / 1e9 }
        });
        let mut histogram = Self {
            count: stats.histogram.count(),
            sum: stats.counts.total_ns as f64 / 1e9,
            classic: classic.collect(),
            schema: SCHEMA,
            zero_threshold: ZERO_THRESHOLD,
            zero_count: calls().next().filter(|(ns, _)| *ns == 0).map_or(0, |(_, count)| count),
            ..Self::default()
        };
        let index = |ns: u64| ((ns as f64 / 1e9).log2() * f64::from(1 << SCHEMA)).ceil() as i32;
        let native = Vec::from_iter(calls().filter(|(ns, _)| *ns > 0).map(|(ns, count)| (index(ns), count)));
        let (mut next_index, mut last_count) = (0, 0);
        for same in native.chunk_by(|a, b| a.0 == b.0) {
            let (index, count) = (same[0].0, same.iter().map(|(_, count)| count).sum::<u64>() as i64);
            match histogram.spans.last_mut() {
                Some(span) if index == next_index => span.length += 1,
                _ => histogram.spans.push(Span { offset: index - next_index, length: 1 }),
            }
            histogram.deltas.push(count - last_count);
            (next_index, last_count) = (index + 1, count);
        }
        histogram
    }
}

/// Prometheus refuses a family without metrics.
fn filled(families: &[Family]) -> impl Iterator<Item = &Family> {
    families.iter().filter(|family| !family.metrics.is_empty())
}

pub fn protobuf(families: &[Family]) -> Vec<u8> {
    Vec::from_iter(filled(families).map(Message::encode_length_delimited_to_vec)).concat()
}

pub fn text(families: &[Family]) -> Vec<u8> {
    let mut text = String::new();
    filled(families).try_for_each(|family| write_family(family, &mut text)).expect("a string takes all");
    text.into_bytes()
}

fn write_family(Family { name, help, kind, metrics }: &Family, out: &mut String) -> std::fmt::Result {
    let kind = ["counter", "gauge", "summary", "untyped", "histogram"][*kind as usize];
    writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    for Metric { labels, gauge, counter, histogram } in metrics {
        let labels = Vec::from_iter(labels.iter().map(|label| format!("{}=\"{}\"", label.name, escape(&label.value))));
        let labels = labels.join(",");
        if let Some(value) = gauge.or(*counter) {
            if labels.is_empty() {
                writeln!(out, "{name} {value}")
            } else {
                writeln!(out, "{name}{{{labels}}} {value}")
            }?;
        }
        if let Some(Histogram { count, sum, classic, .. }) = histogram {
            for Bucket { cumulative_count, upper_bound } in classic {
                writeln!(out, "{name}_bucket{{{labels},le=\"{upper_bound}\"}} {cumulative_count}")?;
            }
            writeln!(out, "{name}_bucket{{{labels},le=\"+Inf\"}} {count}")?;
            writeln!(out, "{name}_sum{{{labels}}} {sum}\n{name}_count{{{labels}}} {count}")?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_lies_in_the_native_bucket_that_holds_its_duration_or_in_a_neighbour() {
        let durations = [1, 127, 1000, 1001, 999_999, 1_000_000_000, 77_000_000_000];
        let histogram = Histogram::of(&Stats::of([0].into_iter().chain(durations)));
        let (mut index, mut count, mut deltas, mut upper_bounds) = (0, 0, histogram.deltas.iter(), Vec::new());
        for span in &histogram.spans {
            index += span.offset;
            for _ in 0..span.length {
                count += deltas.next().unwrap();
                upper_bounds.extend((0..count).map(|_| 1e9 * (f64::from(index) / 32.0).exp2()));
                index += 1;
            }
        }
        assert_eq!((histogram.count, histogram.zero_count, upper_bounds.len()), (8, 1, 7));
        for (ns, upper) in durations.into_iter().zip(upper_bounds) {
            assert!((0.992..1.03).contains(&(upper / ns as f64)), "{ns} under {upper}");
        }
        assert_eq!([0, 26].map(|at| histogram.classic[at].cumulative_count), [2, 7]);
    }
}
