//! The columns of memory reports, and their order.

use std::cmp::Ordering;
use std::str::FromStr;

use ubdiag_protocol::report::{Usage, choose, parse_sort};

use crate::render::{Column, units};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Current,
    Total,
    Peak,
    Allocs,
    Frees,
    Leaked,
    MinSize,
    MaxSize,
    AvgSize,
    FirstSeen,
    Churn,
    ChurnRate,
    AllocRate,
}

const NAMES: [(&str, Measure); 13] = [
    ("current", Measure::Current),
    ("total", Measure::Total),
    ("peak", Measure::Peak),
    ("allocs", Measure::Allocs),
    ("frees", Measure::Frees),
    ("leaked", Measure::Leaked),
    ("min_size", Measure::MinSize),
    ("max_size", Measure::MaxSize),
    ("avg_size", Measure::AvgSize),
    ("first_seen", Measure::FirstSeen),
    ("churn", Measure::Churn),
    ("churn_rate", Measure::ChurnRate),
    ("alloc_rate", Measure::AllocRate),
];

pub fn size(bytes: u64, is_exact: bool) -> String {
    if is_exact { format!("{} B", units::count(bytes)) } else { units::bytes(bytes) }
}

impl Measure {
    pub const USUAL: [Self; 8] = [
        Self::Current,
        Self::Total,
        Self::Allocs,
        Self::Frees,
        Self::Peak,
        Self::AvgSize,
        Self::MaxSize,
        Self::FirstSeen,
    ];

    pub fn is_rate(self) -> bool {
        matches!(self, Self::ChurnRate | Self::AllocRate)
    }

    fn is_count(self) -> bool {
        matches!(self, Self::Allocs | Self::Frees | Self::Leaked)
    }

    /// For a rate, what it is the rate of.
    fn of(self, usage: &Usage) -> Option<u64> {
        match self {
            Self::Current => Some(usage.current),
            Self::Total => Some(usage.total),
            Self::Peak => Some(usage.peak),
            Self::Allocs | Self::AllocRate => Some(usage.allocs),
            Self::Frees => Some(usage.frees),
            Self::Leaked => Some(usage.allocs.saturating_sub(usage.frees)),
            Self::MinSize => usage.sizes.map(|(least, _)| least),
            Self::MaxSize => usage.sizes.map(|(_, most)| most),
            Self::AvgSize => usage
                .total
                .checked_div(usage.allocs)
                .zip(usage.sizes)
                .map(|(mean, (least, most))| mean.min(most).max(least)),
            Self::FirstSeen => usage.first_seen_ns,
            Self::Churn | Self::ChurnRate => Some(usage.total.saturating_sub(usage.current)),
        }
    }

    pub(super) fn column(self, is_exact: bool, is_flexible: bool) -> Column {
        let column = match self {
            _ if self.is_count() || self.is_rate() => Column::number(format!("{self:?}"), 10),
            _ if is_exact && self != Self::FirstSeen => Column::number(format!("{self:?}(B)"), 14),
            _ => Column::number(format!("{self:?}"), 9),
        };
        let rank =
            Self::USUAL.iter().position(|&usual| usual == self).map_or(1, |place| [0, 4, 3, 5, 2, 6, 7, 8][place]);
        if is_flexible { column.flexible(rank) } else { column }
    }

    /// `since_first` has the row's figures in the first report, and the seconds since.
    pub(super) fn cell(self, usage: &Usage, since_first: Option<(Usage, f64)>, is_exact: bool) -> String {
        match (self.of(usage), since_first) {
            (None, _) => "N/A".into(),
            (Some(value), Some((first, seconds))) if self.is_rate() => {
                let rate = (value.saturating_sub(self.of(&first).unwrap_or(0)) as f64 / seconds) as u64;
                let step = (rate.max(1).ilog10() / 3).min(3);
                format!("{}{}/s", rate / 1000_u64.pow(step), ["", "K", "M", "G"][step as usize])
            }
            _ if self.is_rate() => "?".into(),
            (Some(value), _) if self == Self::FirstSeen => units::time_of_day(value),
            (Some(value), _) if self.is_count() => units::count(value),
            (Some(value), _) => size(value, is_exact),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Measures(pub Vec<Measure>);

impl FromStr for Measures {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(',').map(|name| choose(name, &NAMES)).collect::<Result<_, _>>().map(Self)
    }
}

/// Keys, each with whether it descends. `None` is the row's label.
#[derive(Clone, Debug)]
pub struct Order(Vec<(Option<Measure>, bool)>);

impl Default for Order {
    fn default() -> Self {
        Self([Measure::Current, Measure::Peak, Measure::Allocs].map(|measure| (Some(measure), true)).into())
    }
}

impl FromStr for Order {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let measures =
            NAMES.into_iter().filter(|(_, measure)| !measure.is_rate()).map(|(name, measure)| (name, Some(measure)));
        let keys = Vec::from_iter(measures.chain([("frame", None)]));
        parse_sort(text, &keys, |key| !matches!(key, None | Some(Measure::FirstSeen))).map(Self)
    }
}

impl Order {
    pub fn first(&self) -> Option<Measure> {
        self.0.first()?.0
    }

    pub(super) fn compare(&self, a: (&str, &Usage), b: (&str, &Usage)) -> Ordering {
        let by_key = self.0.iter().map(|&(key, descends)| {
            let ordering = key.map_or_else(|| a.0.cmp(b.0), |measure| measure.of(a.1).cmp(&measure.of(b.1)));
            if descends { ordering.reverse() } else { ordering }
        });
        by_key.fold(Ordering::Equal, Ordering::then)
    }
}
