//! The values that options take.

use std::time::Duration;

use tracing::Level;
use ubdiag_agent::perfpoint::Region;
use ubdiag_protocol::report::{self, Apart, GroupBy, Grouping, Moment, check_mark_name, choose};
use ubdiag_protocol::vitals::Collector;

/// Keeps sums of times far from overflow.
const LONGEST: Duration = Duration::from_secs(10 * 366 * 86_400);

pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()).map_err(|error| error.to_string())? {
        Duration::ZERO => Err("it must be above 0".into()),
        duration if duration > LONGEST => Err("it must be at most 10 years".into()),
        duration => Ok(duration),
    }
}

/// Whole seconds, rounded up.
pub fn seconds(text: &str) -> Result<u64, String> {
    duration(text).map(|duration| duration.as_secs_f64().ceil() as u64)
}

pub fn interval(text: &str) -> Result<Duration, String> {
    let milliseconds = text.parse::<u32>().ok().filter(|&milliseconds| milliseconds > 0);
    Ok(Duration::from_millis(milliseconds.ok_or("expected a number of milliseconds above 0")?.into()))
}

pub fn bytes(text: &str) -> Result<u64, String> {
    let bytes = parse_size::parse_size(text).map_err(|error| format!("{error}; expected a size such as 64MiB"))?;
    if bytes >= 64 << 10 { Ok(bytes) } else { Err("it must be at least 64KiB".into()) }
}

pub fn sample_bytes(text: &str) -> Result<u32, &'static str> {
    let bytes = parse_size::parse_size(text).ok().filter(|bytes| (1..=1 << 30).contains(bytes));
    bytes.map(|bytes| bytes as u32).ok_or("expected a size from 1 to 1GiB, such as 64KiB")
}

pub fn pid(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().ok().filter(|&pid| pid > 0).ok_or("expected one process id")
}

pub fn count(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or("expected a number above 0")
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    rise(text).ok().filter(|&share| share > 0.0).ok_or("expected a percentage above 0, such as 20%")
}

pub fn grouping(text: &str) -> Result<Grouping, String> {
    choose(text, &[("tid+frame", Grouping::ThreadAndFrame), ("frame", Grouping::Frame), ("raw", Grouping::Raw)])
}

pub fn apart(text: &str) -> Result<Apart, String> {
    choose(text, &[("node", Apart::Nodes), ("process", Apart::Processes)])
}

pub fn cache_level(text: &str) -> Result<report::Level, String> {
    let is_generic = ["cache-references", "cache-misses", "generic"].contains(&text.trim());
    choose(if is_generic { "cache" } else { text }, &report::Level::CACHES.map(|level| (level.name(), level)))
}

pub fn frequency(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().ok().filter(|hertz| (1..=25_000).contains(hertz)).ok_or("expected a number from 1 to 25000")
}

pub fn collector(text: &str) -> Result<Collector, String> {
    choose(text, &Collector::ALL.map(|collector| (collector.name(), collector)))
}

pub fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.trim().is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

pub fn group_by(text: &str) -> Result<GroupBy, String> {
    match text {
        "" => Err("expected node, process, peer or a label's key".into()),
        "node" => Ok(GroupBy::Node),
        "peer" => Ok(GroupBy::Peer),
        "process" => Ok(GroupBy::Process),
        key => Ok(GroupBy::Label(key.to_owned())),
    }
}

pub fn metrics_by(text: &str) -> Result<GroupBy, &'static str> {
    group_by(text)
        .ok()
        .filter(|by| matches!(by, GroupBy::Node | GroupBy::Label(_)) && !text.contains([',', '=']))
        .ok_or("expected node, or one label's key")
}

/// As in Prometheus's own options, `:9420` is all interfaces.
pub fn tcp_address(text: &str) -> Result<String, &'static str> {
    let parts = text.trim().rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let (host, port) = parts.ok_or("expected HOST:PORT, such as 127.0.0.1:9420")?;
    Ok(format!("{}:{port}", if host.is_empty() { "0.0.0.0" } else { host }))
}

pub fn moment(text: &str) -> Result<Moment, String> {
    let text = text.trim();
    if text == "now" {
        Ok(Moment::Ago(0))
    } else if check_mark_name(text).is_ok() {
        Ok(Moment::Mark(text.to_owned()))
    } else if let Some(before) = text.strip_suffix("ago") {
        seconds(before).map(Moment::Ago)
    } else {
        let time: jiff::Timestamp = text
            .parse()
            .map_err(|_| "expected a mark, '10m ago', or a time with its offset such as 2027-01-02T15:04:05Z")?;
        Ok(Moment::At(time.as_second().max(0) as u64))
    }
}

#[derive(Clone)]
pub enum Side {
    Period(Moment, Moment),
    Label(String, String),
    Build(String),
}

pub fn side(text: &str) -> Result<Side, String> {
    let id = text.trim().trim_start_matches("build:").to_ascii_lowercase();
    if let Some((from, to)) = text.split_once("..") {
        Ok(Side::Period(moment(from)?, moment(to)?))
    } else if text.contains('=') {
        label(text).map(|(key, value)| Side::Label(key, value))
    } else if id.len() >= 6 && id.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        Ok(Side::Build(id.chars().take(16).collect()))
    } else {
        Err("expected TIME..TIME, KEY=VALUE, or build:ID with at least 6 hexadecimal digits".into())
    }
}

/// Takes `20%` or `20`.
pub fn rise(text: &str) -> Result<f64, &'static str> {
    let percent = text
        .trim()
        .trim_end_matches('%')
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|percent| percent.is_finite() && *percent >= 0.0);
    percent.map(|percent| percent / 100.0).ok_or("expected a percentage, such as 10%")
}

/// Decimal, hexadecimal after `0x` or with a letter in it, or a W3C traceparent or its trace id.
pub fn request_id(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let header = if text.len() == 32 { format!("00-{text}-0000000000000001-00") } else { text.clone() };
    let number = || text.parse().or_else(|_| u64::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16)).ok();
    (ubdiag::request::from_traceparent(&header).or_else(number))
        .filter(|&id| id != 0)
        .ok_or("expected a 64-bit id other than 0, as 0x1f or 31, or a W3C trace id or traceparent")
}

pub fn percentile(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|percentile| (0.0..100.0).contains(percentile))
        .ok_or("expected a number below 100, such as 99.9")
}

pub fn export(text: &str) -> Result<Region, &'static str> {
    Region::parse(text.strip_prefix("UBDIAG_SHM_PATH=").ok_or("expected UBDIAG_SHM_PATH=PATH")?)
}

pub fn log_level(text: &str) -> Result<Level, &'static str> {
    let levels = [Level::DEBUG, Level::INFO, Level::WARN, Level::ERROR];
    levels
        .into_iter()
        .find(|level| level.as_str().eq_ignore_ascii_case(text))
        .ok_or("expected DEBUG, INFO, WARN or ERROR")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moments_are_marks_times_or_spans_ago() {
        assert_eq!(moment("10m ago"), Ok(Moment::Ago(600)));
        assert_eq!(moment("chicago"), Ok(Moment::Mark("chicago".into())));
        assert_eq!(moment("1970-01-01T02:00:00+01:00"), Ok(Moment::At(3600)));
        assert!(moment("2027-01-02T15:04:05").is_err(), "a time without an offset is ambiguous");
    }
}
