//! Histograms as they travel and are stored: about 3 bits a call at 100 calls, and 7 bits a bucket beyond.
//!
//! Each bucket that is not empty gives two numbers: the empty buckets before it, and its count less one. Both are
//! Rice-coded, with one parameter each for the whole histogram. The fixed-width low parts of all numbers come first and
//! the unary high parts after them, so that decoding is a walk over set bits with no chain of dependent shifts.
//!
//! Bits fill bytes from the lowest. The header is the number of buckets (12 bits), the first bucket (12), and the
//! widths of the gaps' (4) and the counts' (6) low parts. An empty histogram is no bytes.

use serde::{Deserialize, Serialize};
use ubdiag_buckets::PER_OCTAVE;

use super::Histogram;

const HEADER_BITS: usize = 34;
/// What one unaligned 64-bit load is sure to hold.
const WIDEST: u32 = 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed histogram")]
pub struct Malformed;

/// Appends `histogram` to `out`.
pub fn pack(histogram: &Histogram, out: &mut Vec<u8>) {
    // Bit masks find the buckets in use, since a branch for each would be mispredicted half the time.
    let mut masks = [0_u64; ubdiag_buckets::OCTAVES];
    let (mut used, mut calls, mut first, mut last) = (0, 0_u128, usize::MAX, 0);
    for (octave, counts) in histogram.octaves() {
        let mask = counts.iter().enumerate().fold(0, |mask, (bit, &count)| mask | u64::from(count != 0) << bit);
        if mask != 0 {
            masks[octave] = mask;
            used += mask.count_ones() as usize;
            calls += counts.iter().map(|&count| u128::from(count)).sum::<u128>();
            first = first.min(octave * PER_OCTAVE + mask.trailing_zeros() as usize);
            last = octave * PER_OCTAVE + mask.ilog2() as usize;
        }
    }
    if used == 0 {
        return;
    }
    let (gaps, extra_calls) = (last + 1 - first - used, calls - used as u128);
    let gap_width = (gaps / used).max(1).ilog2();
    let count_width = ((extra_calls / used as u128) as u64).max(1).ilog2().min(WIDEST);
    let mut low_at = HEADER_BITS;
    let mut high_at = HEADER_BITS + used * (gap_width + count_width) as usize;
    let most_bits = high_at + 2 * used + (gaps >> gap_width) + (extra_calls >> count_width) as usize;
    let start = out.len();
    out.resize(start + most_bits / 8 + 16, 0);
    let bytes = &mut out[start..];
    put(bytes, 0, (used | first << 12) as u64 | u64::from(gap_width) << 24 | u64::from(count_width) << 28);
    let mut next = first;
    for (octave, counts) in histogram.octaves() {
        let mut mask = masks[octave];
        while mask != 0 {
            let bit = mask.trailing_zeros() as usize;
            mask &= mask - 1;
            let bucket = octave * PER_OCTAVE + bit;
            for (number, width) in [((bucket - next) as u64, gap_width), (counts[bit] - 1, count_width)] {
                if width != 0 {
                    put(bytes, low_at, number & ((1 << width) - 1));
                    low_at += width as usize;
                }
                high_at += (number >> width) as usize;
                bytes[high_at / 8] |= 1 << (high_at % 8);
                high_at += 1;
            }
            next = bucket + 1;
        }
    }
    out.truncate(start + high_at.div_ceil(8));
}

/// Calls `visit` with each bucket that is not empty and its count, in order. Any bytes are safe to pass.
#[inline]
pub fn unpack(bytes: &[u8], mut visit: impl FnMut(usize, u64)) -> Result<(), Malformed> {
    if bytes.is_empty() {
        return Ok(());
    }
    let header = get(bytes, 0);
    let (used, mut next) = ((header & 0xfff) as usize, (header >> 12 & 0xfff) as usize);
    let (gap_width, count_width) = ((header >> 24 & 15) as u32, (header >> 28 & 63) as u32);
    if used == 0 || count_width > WIDEST {
        return Err(Malformed);
    }
    let mut low_at = HEADER_BITS;
    let mut high = Unary::at(bytes, HEADER_BITS + used * (gap_width + count_width) as usize);
    for _ in 0..used {
        let gap = high.next()? << gap_width | get(bytes, low_at) & ((1 << gap_width) - 1);
        low_at += gap_width as usize;
        let extra = high.next()? << count_width | get(bytes, low_at) & ((1 << count_width) - 1);
        low_at += count_width as usize;
        let bucket = next + gap as usize;
        if bucket >= ubdiag_buckets::COUNT {
            return Err(Malformed);
        }
        visit(bucket, extra.saturating_add(1));
        next = bucket + 1;
    }
    if high.word == 0 && high.position.div_ceil(8) == bytes.len() { Ok(()) } else { Err(Malformed) }
}

/// Adds packed counts to `histogram`.
pub fn unpack_into(bytes: &[u8], histogram: &mut Histogram) -> Result<(), Malformed> {
    unpack(bytes, |bucket, count| histogram.add(bucket, count))
}

/// Reads runs of zeros, each ended by a one.
struct Unary<'a> {
    bytes: &'a [u8],
    /// The ones not yet read among the [`WIDEST`] bits from `word_at`.
    word: u64,
    word_at: usize,
    position: usize,
}

impl<'a> Unary<'a> {
    fn at(bytes: &'a [u8], position: usize) -> Self {
        Self { bytes, word: get(bytes, position) & ((1 << WIDEST) - 1), word_at: position, position }
    }

    #[inline(always)]
    fn next(&mut self) -> Result<u64, Malformed> {
        while self.word == 0 {
            self.word_at += WIDEST as usize;
            if self.word_at / 8 >= self.bytes.len() {
                return Err(Malformed);
            }
            self.word = get(self.bytes, self.word_at) & ((1 << WIDEST) - 1);
        }
        let one = self.word_at + self.word.trailing_zeros() as usize;
        self.word &= self.word - 1;
        Ok((one - std::mem::replace(&mut self.position, one + 1)) as u64)
    }
}

/// At least [`WIDEST`] bits from `bit` on. Bits past the end read as zero.
#[inline(always)]
fn get(bytes: &[u8], bit: usize) -> u64 {
    let rest = bytes.get(bit / 8..).unwrap_or_default();
    let word = match rest.first_chunk() {
        Some(&chunk) => u64::from_le_bytes(chunk),
        None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    word >> (bit % 8)
}

#[inline(always)]
fn put(bytes: &mut [u8], bit: usize, value: u64) {
    let word = get(bytes, bit / 8 * 8) | value << (bit % 8);
    bytes[bit / 8..][..8].copy_from_slice(&word.to_le_bytes());
}

impl Serialize for Histogram {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::new();
        pack(self, &mut bytes);
        serializer.serialize_bytes(&bytes)
    }
}

impl<'de> Deserialize<'de> for Histogram {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut histogram = Self::default();
        unpack_into(<&[u8]>::deserialize(deserializer)?, &mut histogram).map_err(serde::de::Error::custom)?;
        Ok(histogram)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn packed(histogram: &Histogram) -> Vec<u8> {
        let mut bytes = Vec::new();
        pack(histogram, &mut bytes);
        bytes
    }

    #[test]
    fn the_format_is_fixed() {
        // 2 buckets, from 5; a gap width of 1; low bits 0 and 1; then the unary numbers 0, 1, 2 and 0.
        assert_eq!(packed(&[5, 5, 11].into_iter().collect()), [0x02, 0x50, 0x00, 0x01, 0x58, 0x06]);
        assert_eq!(packed(&Histogram::default()), []);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn any_histogram_comes_back_whole(
            buckets in prop::collection::btree_map(0..ubdiag_buckets::COUNT, (any::<u64>(), 0..64_u32), 0..300),
            cap in 0..64_u32,
        ) {
            let (mut histogram, mut back) = (Histogram::default(), Histogram::default());
            buckets.into_iter().for_each(|(bucket, (count, shift))| histogram.add(bucket, count >> shift.max(cap)));
            let bytes = packed(&histogram);
            unpack_into(&bytes, &mut back).unwrap();
            prop_assert_eq!(back, histogram);
            if bytes.len() > 1 {
                prop_assert_eq!(unpack(&bytes[..bytes.len() - 1], |_, _| ()), Err(Malformed));
            }
        }

        #[test]
        fn noise_gives_an_error_or_buckets_in_order(used in 0..8_u8, rest in prop::collection::vec(any::<u8>(), 0..24)) {
            let bytes: Vec<u8> = [used, 0].into_iter().chain(rest).collect();
            let mut buckets = Vec::new();
            let _ = unpack(&bytes, |bucket, _| buckets.push(bucket));
            prop_assert!(buckets.is_sorted_by(|a, b| a < b) && buckets.iter().all(|&b| b < ubdiag_buckets::COUNT));
        }
    }
}
