//! The one histogram layout of ubdiag: log-linear, in nanoseconds, 64 buckets per power of two.
//!
//! Values below 128 have a bucket each. Above that a bucket is at most 1/64 of its lowest value wide, so its
//! midpoint is within 0.8% of anything in it. Each bucket is a whole number of hdrhistogram's 2-digit buckets.
#![no_std]

/// Buckets in one octave.
pub const PER_OCTAVE: usize = 64;
/// Octaves that cover all of `u64`. The first one holds 0 to 63.
pub const OCTAVES: usize = 59;
/// Buckets that cover all of `u64`.
pub const COUNT: usize = OCTAVES * PER_OCTAVE;

/// The bucket that holds `value`.
#[inline(always)]
pub const fn index(value: u64) -> usize {
    let shift = (value | PER_OCTAVE as u64).ilog2() - PER_OCTAVE.ilog2();
    shift as usize * PER_OCTAVE + (value >> shift) as usize
}

/// The smallest value in bucket `index`.
pub const fn lowest(index: usize) -> u64 {
    ((index - width_log2(index) * PER_OCTAVE) as u64) << width_log2(index)
}

/// The largest value in bucket `index`.
pub const fn highest(index: usize) -> u64 {
    lowest(index) + ((1 << width_log2(index)) - 1)
}

/// The value that stands for bucket `index`.
pub const fn midpoint(index: usize) -> u64 {
    lowest(index).midpoint(highest(index))
}

const fn width_log2(index: usize) -> usize {
    (index / PER_OCTAVE).saturating_sub(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_tile_all_values_without_gaps() {
        assert_eq!((lowest(0), highest(COUNT - 1)), (0, u64::MAX));
        for bucket in 0..COUNT {
            assert_eq!((index(lowest(bucket)), index(highest(bucket))), (bucket, bucket));
            assert!(bucket == 0 || lowest(bucket) == highest(bucket - 1) + 1);
        }
    }

    #[test]
    fn midpoints_are_within_the_stated_error() {
        for bucket in 1..COUNT {
            for value in [lowest(bucket), highest(bucket)] {
                assert!(value.abs_diff(midpoint(bucket)) as f64 / value as f64 <= 0.008);
            }
        }
    }
}
