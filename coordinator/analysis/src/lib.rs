//! The analyses of ubdiag. They take numbers and return numbers: no clock, no files and no names.

pub mod change;
pub mod correlation;
pub mod critical_path;
pub mod growth;
pub mod outliers;
