//! Numbers and times as people read them.

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// As UbDiag writes it, also in CSV.
pub const NOT_MEASURED: &str = "         N/A";

/// A plain integer, or past `digits` digits the form `1.23e+14`.
pub fn plain_ns(ns: u128, digits: u32) -> String {
    if ns < 10_u128.pow(digits) { ns.to_string() } else { format!("{:.2e}", ns as f64).replace('e', "e+") }
}

pub fn optional_ns(ns: Option<u64>) -> String {
    ns.map_or(NOT_MEASURED.into(), |ns| plain_ns(ns.into(), 11))
}

/// Three significant digits and a unit.
pub fn short_ns(ns: u64) -> String {
    scaled(ns as f64, 1000.0, &["ns", "µs", "ms", "s"])
}

pub fn signed_ns(ns: i64) -> String {
    format!("{}{}", if ns < 0 { '-' } else { '+' }, short_ns(ns.unsigned_abs()))
}

pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// With thousands commas.
pub fn count(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", self::count(count / 1000), count % 1000) }
}

fn scaled(value: f64, base: f64, units: &[&str]) -> String {
    let step = (value.max(1.0).log(base) as usize).min(units.len() - 1);
    let value = value / base.powi(step as i32);
    let decimals = if step == 0 || value >= 100.0 { 0 } else { 1 + usize::from(value < 10.0) };
    format!("{value:.decimals$} {}", units[step])
}

/// Enough decimals that a rare point does not read as zero.
pub fn rate(per_second: f64) -> String {
    let decimals =
        if per_second >= 100.0 || per_second == 0.0 { 0 } else { (1.0 - per_second.log10().floor()).max(1.0) as usize };
    format!("{per_second:.decimals$}")
}

pub fn factor(times: f64) -> String {
    if times < 10.0 { format!("{times:.1}") } else { count(times.round() as u64) }
}

pub fn span(seconds: u64) -> String {
    humantime::format_duration(std::time::Duration::from_secs(seconds)).to_string()
}

/// For a forecast: one unit only.
pub fn rough_span(seconds: u64) -> String {
    let (length, unit) = [(86_400, "d"), (3600, "h"), (60, "min")]
        .into_iter()
        .find(|(length, _)| seconds >= 2 * length)
        .unwrap_or((1, "s"));
    format!("{} {unit}", count((seconds as f64 / length as f64).round() as u64))
}

/// In the local zone.
pub fn time_of_day(wall_ns: u64) -> String {
    datetime(wall_ns, &TimeZone::system())[11..19].into()
}

/// In the local zone, as RFC 3339, so that it can be passed back to `--from`.
pub fn moment(second: u64) -> String {
    let time =
        i64::try_from(second).ok().and_then(|second| Timestamp::from_second(second).ok()).unwrap_or(Timestamp::MAX);
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%dT%H:%M:%S%:z").to_string()
}

pub fn datetime(wall_ns: u64, zone: &TimeZone) -> String {
    zone.to_datetime(Timestamp::from_nanosecond(wall_ns.into()).unwrap_or(Timestamp::MAX))
        .strftime("%Y-%m-%d %H:%M:%S.%9f")
        .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_take_the_documented_forms() {
        assert_eq!([plain_ns(99_999_999_999, 11), plain_ns(123_400_000_000_000, 13)], ["99999999999", "1.23e+14"]);
        assert_eq!(
            [short_ns(999), short_ns(2_130_000), bytes(2048), bytes(150 << 20)],
            ["999 ns", "2.13 ms", "2.00 KiB", "150 MiB"]
        );
        assert_eq!([0.0, 1.0 / 86_400.0, 0.25, 33.33, 1234.5].map(rate), ["0", "0.000012", "0.25", "33.3", "1234"]);
        assert_eq!(datetime(1_000_000_007, &TimeZone::UTC), "1970-01-01 00:00:01.000000007");
    }
}
