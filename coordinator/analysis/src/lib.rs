//! The analyses of ubdiag. They take numbers and return numbers: no clock, no files and no names.

pub mod change;
pub mod correlation;
pub mod critical_path;
pub mod growth;
pub mod outliers;

/// The lower one, of the values that are not NaN. It is NaN if all are.
pub fn median(values: impl IntoIterator<Item = f32>) -> f32 {
    let mut values = Vec::from_iter(values);
    values.retain(|value| !value.is_nan());
    let middle = values.len().saturating_sub(1) / 2;
    if values.is_empty() { f32::NAN } else { *values.select_nth_unstable_by(middle, f32::total_cmp).1 }
}
