//! Which rows a report has, and in what order. Every view of points goes through this.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::{PointRow, Series};
use crate::summary::Percentile;

/// Patterns with `*` and `?`. Any of them may match, and none at all match everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<String>")]
pub struct Globs {
    /// Apart from the rest, since a list of nodes may have thousands.
    exact: BTreeSet<String>,
    wild: Vec<WildMatch>,
}

impl Globs {
    pub fn matches(&self, text: &str) -> bool {
        self.is_empty() || self.exact.contains(text) || self.wild.iter().any(|glob| glob.matches(text))
    }

    pub fn is_empty(&self) -> bool {
        self.exact.is_empty() && self.wild.is_empty()
    }
}

impl From<Vec<String>> for Globs {
    fn from(patterns: Vec<String>) -> Self {
        let (wild, exact): (Vec<_>, Vec<_>) = patterns.into_iter().partition(|pattern| pattern.contains(['*', '?']));
        Self { exact: exact.into_iter().collect(), wild: wild.iter().map(|pattern| WildMatch::new(pattern)).collect() }
    }
}

/// Of an option that is given several times.
impl From<&[Globs]> for Globs {
    fn from(all: &[Globs]) -> Self {
        Vec::from_iter(all.iter().cloned().flat_map(Vec::from)).into()
    }
}

impl From<Globs> for Vec<String> {
    fn from(globs: Globs) -> Self {
        globs.exact.into_iter().chain(globs.wild.iter().map(WildMatch::pattern)).collect()
    }
}

impl FromStr for Globs {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let patterns: Vec<_> =
            text.split(',').map(str::trim).filter(|glob| !glob.is_empty()).map(String::from).collect();
        if patterns.is_empty() { Err("expected GLOB[,GLOB...]".into()) } else { Ok(patterns.into()) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    /// Matched against `Module.Point`.
    pub names: Globs,
    pub programs: Globs,
    pub levels: Option<RangeInclusive<u8>>,
    pub cores: Option<RangeInclusive<u16>>,
}

impl Selection {
    pub fn admits(&self, series: &Series) -> bool {
        self.programs.matches(&series.program) && (self.names.is_empty() || self.names.matches(&series.name()))
    }

    pub fn admits_level(&self, level: u8) -> bool {
        self.levels.as_ref().is_none_or(|levels| levels.contains(&level))
    }

    pub fn admits_core(&self, core: u16) -> bool {
        self.cores.as_ref().is_none_or(|cores| cores.contains(&core))
    }
}

/// Takes `N` (which means `<=N`), `<N`, `<=N`, `=N`, `>=N`, `>N` or `N-M`.
pub fn parse_levels(text: &str) -> Result<RangeInclusive<u8>, String> {
    let level = |text: &str| {
        let level = text.trim().parse().ok().filter(|level| (1..=4).contains(level));
        level.ok_or("expected N, <N, <=N, =N, >=N, >N or N-M, with levels from 1 to 4")
    };
    let number = text.trim().trim_start_matches(['<', '>', '=']);
    Ok(match (text.trim().strip_suffix(number).unwrap_or_default(), number.split_once('-')) {
        ("", Some((low, high))) if level(low)? <= level(high)? => level(low)?..=level(high)?,
        ("" | "<=", _) => 1..=level(number)?,
        ("<", _) => 1..=level(number)? - 1,
        ("=", _) => level(number)?..=level(number)?,
        (">=", _) => level(number)?..=4,
        (">", _) => level(number)? + 1..=4,
        (other, _) => return Err(format!("unknown comparison '{other}'")),
    })
}

/// Takes `N` or `N-M`.
pub fn parse_cores(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if low <= high => Ok(low..=high),
        _ => Err("expected N or N-M, with N at most M".into()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SortKey {
    Name,
    Level,
    Ticks,
    Good,
    Bad,
    Not,
    Total,
    Avg,
    Min,
    Max,
    Percentile(Percentile),
}

const SORT_KEYS: [(&str, SortKey); 15] = [
    ("name", SortKey::Name),
    ("lvl", SortKey::Level),
    ("ticks", SortKey::Ticks),
    ("good", SortKey::Good),
    ("bad", SortKey::Bad),
    ("not", SortKey::Not),
    ("total", SortKey::Total),
    ("avg", SortKey::Avg),
    ("min", SortKey::Min),
    ("max", SortKey::Max),
    ("p50", SortKey::Percentile(Percentile::P50)),
    ("p90", SortKey::Percentile(Percentile::P90)),
    ("p99", SortKey::Percentile(Percentile::P99)),
    ("p999", SortKey::Percentile(Percentile::P999)),
    ("p9999", SortKey::Percentile(Percentile::P9999)),
];

/// `KEY[:asc|:desc],...`, the leftmost key first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sort(Vec<(SortKey, bool)>);

impl Sort {
    /// Ties go by name, program and group, so the order is total. What was not measured comes last.
    pub fn apply(&self, rows: &mut [PointRow]) {
        rows.sort_by(|a, b| {
            self.compare(a, b)
                .then_with(|| compare_names(&a.series, &b.series))
                .then_with(|| (&a.series, &a.group).cmp(&(&b.series, &b.group)))
        });
    }

    /// By the keys that were asked for alone.
    pub fn compare(&self, a: &PointRow, b: &PointRow) -> Ordering {
        let by_key = self.0.iter().map(|&(key, descending)| {
            let ordering = match (key.of(a), key.of(b)) {
                _ if key == SortKey::Name => compare_names(&a.series, &b.series),
                (Some(a), Some(b)) => a.cmp(&b),
                (a, b) => return b.is_some().cmp(&a.is_some()),
            };
            if descending { ordering.reverse() } else { ordering }
        });
        by_key.fold(Ordering::Equal, Ordering::then)
    }
}

fn compare_names(a: &Series, b: &Series) -> Ordering {
    fn bytes(series: &Series) -> impl Iterator<Item = u8> {
        series.module.bytes().chain([b'.']).chain(series.point.bytes())
    }
    if a.module == b.module { a.point.cmp(&b.point) } else { bytes(a).cmp(bytes(b)) }
}

impl SortKey {
    fn of(self, row: &PointRow) -> Option<u128> {
        let figures = &row.figures;
        let value = match self {
            Self::Name => None,
            Self::Total => return Some(figures.total_ns),
            Self::Level => Some(row.level.into()),
            Self::Ticks => Some(figures.ticks),
            Self::Good => Some(figures.good),
            Self::Bad => Some(figures.bad),
            Self::Not => Some(figures.not),
            Self::Avg => figures.avg_ns,
            Self::Min => figures.min_ns,
            Self::Max => figures.max_ns,
            Self::Percentile(percentile) => figures.percentile_ns(percentile),
        };
        value.map(u128::from)
    }
}

impl FromStr for Sort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_sort(text, &SORT_KEYS, |key| !matches!(key, SortKey::Name | SortKey::Level)).map(Self)
    }
}

/// The one of `known` that is called `name`.
pub fn choose<T: Copy>(name: &str, known: &[(&str, T)]) -> Result<T, String> {
    let found = known.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
    let choices = || Vec::from_iter(known.iter().map(|(name, _)| *name)).join(", ");
    found.map(|&(_, value)| value).ok_or_else(|| format!("unknown key '{name}'; choose from {}", choices()))
}

/// Takes `KEY[:asc|:desc],...`, and says of each key whether it descends.
pub fn parse_sort<K: Copy>(text: &str, keys: &[(&str, K)], descends: fn(K) -> bool) -> Result<Vec<(K, bool)>, String> {
    let parse = |term: &str| {
        let (name, direction) = term.split_once(':').map_or((term, None), |(name, way)| (name, Some(way.trim())));
        let key = choose(name, keys)?;
        match direction {
            None => Ok((key, descends(key))),
            Some("asc") => Ok((key, false)),
            Some("desc") => Ok((key, true)),
            Some(other) => Err(format!("unknown direction '{other}'; choose asc or desc")),
        }
    };
    text.to_ascii_lowercase().split(',').map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Group;
    use crate::summary::Stats;

    #[test]
    fn level_expressions_select_the_documented_levels() {
        let levels = |text| parse_levels(text).map(Vec::from_iter);
        let expected: [(_, &[u8]); 8] = [
            ("2", &[1, 2]),
            ("<2", &[1]),
            ("<1", &[]),
            ("<=3", &[1, 2, 3]),
            ("=3", &[3]),
            (">=3", &[3, 4]),
            (">3", &[4]),
            ("2-3", &[2, 3]),
        ];
        for (text, selected) in expected {
            assert_eq!(levels(text).unwrap(), selected, "{text}");
        }
        for text in ["", "0", "5", "3-2", "<>2", "<1-2", "x"] {
            assert!(levels(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rows_without_a_value_sort_last_in_both_directions() {
        let row = |point: &str, durations: &[u64]| PointRow {
            series: Series { point: point.into(), ..Series::default() },
            group: Group::All,
            level: 1,
            figures: Stats::of(durations.iter().copied()).figures(None, None),
            spread: None,
        };
        let mut rows = [row("none", &[]), row("slow", &[90]), row("b", &[10]), row("a", &[10])];
        for (sort, expected) in [("p99", "slow a b none"), ("AVG:asc, name:desc", "b a slow none")] {
            sort.parse::<Sort>().unwrap().apply(&mut rows);
            assert_eq!(rows.each_ref().map(|row| &*row.series.point).join(" "), expected);
        }
    }
}
