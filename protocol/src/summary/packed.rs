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
/// More than every bucket at its largest count takes.
const MOST_BYTES: usize = 40 * ubdiag_buckets::COUNT;
/// Enough for a usual second in one go, and little enough to clear quickly.
const ONES_AT_ONCE: usize = 184;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed histogram")]
pub struct Malformed;

/// Appends `histogram` to `out`.
pub fn pack(histogram: &Histogram, out: &mut Vec<u8>) {
    // Bit masks find the buckets in use, since a branch for each would be mispredicted half the time.
    let mut masks = [0_u64; ubdiag_buckets::OCTAVES];
    let (mut used, mut calls, mut first, mut last) = (0, 0_u128, usize::MAX, 0);
    for (octave, counts) in histogram.octaves() {
        let mask = counts.iter().rev().fold(0, |mask, &count| mask + mask + u64::from(count != 0));
        if mask != 0 {
            masks[octave] = mask;
            used += mask.count_ones() as usize;
            // In halves, which can be summed in vectors.
            let [low, high] =
                [0, 32].map(|shift| counts.iter().map(|count| u64::from((count >> shift) as u32)).sum::<u64>());
            calls += u128::from(low) + (u128::from(high) << 32);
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
    let low_bits = used * (gap_width + count_width) as usize;
    let most_bits = HEADER_BITS + low_bits + 2 * used + (gaps >> gap_width) + (extra_calls >> count_width) as usize;
    let start = out.len();
    out.resize(start + most_bits / 8 + 16, 0);
    let mut bits = BitWriter { bytes: &mut out[start..], byte_at: 0, pending: 0, pending_bits: 0 };
    bits.put(
        (used | first << 12) as u64 | u64::from(gap_width) << 24 | u64::from(count_width) << 28,
        HEADER_BITS as u32,
    );
    if low_bits > 0 {
        let [gap_mask, count_mask] = [gap_width, count_width].map(|width| (1 << width) - 1);
        for_each_pair(histogram, &masks, first, |gap, extra| {
            bits.put_two([gap & gap_mask, extra & count_mask], [gap_width, count_width]);
        });
    }
    for_each_pair(histogram, &masks, first, |gap, extra| bits.put_unary([gap >> gap_width, extra >> count_width]));
    let length = bits.byte_at + usize::from(bits.pending_bits > 0);
    out.truncate(start + length);
}

/// For each bucket in `masks`: the empty buckets before it, and its count less one.
#[inline(always)]
fn for_each_pair(histogram: &Histogram, masks: &[u64], mut next: usize, mut visit: impl FnMut(u64, u64)) {
    for (octave, counts) in histogram.octaves() {
        let mut mask = masks[octave];
        while mask != 0 {
            let bit = mask.trailing_zeros() as usize;
            mask &= mask - 1;
            visit((octave * PER_OCTAVE + bit - next) as u64, counts[bit] - 1);
            next = octave * PER_OCTAVE + bit + 1;
        }
    }
}

/// Keeps the unfinished byte in a register. Reading it back from memory would wait for the store before.
struct BitWriter<'a> {
    bytes: &'a mut [u8],
    byte_at: usize,
    pending: u64,
    pending_bits: u32,
}

impl BitWriter<'_> {
    /// Writes `value`, which fits `width` bits, and up to 8 bytes of zeros after it.
    #[inline(always)]
    fn put(&mut self, value: u64, width: u32) {
        let (word, bits) = (self.pending | value << self.pending_bits, self.pending_bits + width);
        self.bytes[self.byte_at..][..8].copy_from_slice(&word.to_le_bytes());
        self.byte_at += bits as usize / 8;
        (self.pending, self.pending_bits) = (word >> (bits / 8 * 8), bits % 8);
    }

    /// As one, if they fit, since each `put` waits for the last.
    #[inline(always)]
    fn put_two(&mut self, values: [u64; 2], widths: [u32; 2]) {
        if widths[0] + widths[1] <= WIDEST {
            self.put(values[0] | values[1] << widths[0], widths[0] + widths[1]);
        } else {
            self.put(values[0], widths[0]);
            self.put(values[1], widths[1]);
        }
    }

    /// Each as so many zeros and a one.
    #[inline(always)]
    fn put_unary(&mut self, [first, second]: [u64; 2]) {
        if first + second + 2 <= WIDEST.into() {
            return self.put((2 << second | 1) << first, (first + second + 2) as u32);
        }
        std::hint::cold_path();
        for zeros in [first, second] {
            (0..zeros).for_each(|_| self.put(0, 1));
            self.put(1, 1);
        }
    }
}

/// Calls `visit` with each bucket that is not empty and its count, in order. Any bytes are safe to pass.
#[inline]
pub fn unpack(bytes: &[u8], visit: impl FnMut(usize, u64)) -> Result<(), Malformed> {
    if bytes.is_empty() {
        return Ok(());
    }
    let header = get(bytes, 0);
    if bytes.len() > MOST_BYTES {
        return Err(Malformed);
    }
    // The widths of a second or ten of calls get code of their own, in which the shifts are constants.
    match ((header >> 24 & 15) as u32, (header >> 28 & 63) as u32) {
        (0, 0) => unpack_with(bytes, 0, 0, visit),
        (1, 0) => unpack_with(bytes, 1, 0, visit),
        (2, 0) => unpack_with(bytes, 2, 0, visit),
        (0, count_width @ ..=WIDEST) => unpack_with(bytes, 0, count_width, visit),
        (gap_width, count_width @ ..=WIDEST) => unpack_with(bytes, gap_width, count_width, visit),
        _ => Err(Malformed),
    }
}

#[inline(always)]
fn unpack_with(
    bytes: &[u8],
    gap_width: u32,
    count_width: u32,
    mut visit: impl FnMut(usize, u64),
) -> Result<(), Malformed> {
    let (header, width) = (get(bytes, 0), gap_width + count_width);
    let (used, mut next) = ((header & 0xfff) as usize, (header >> 12 & 0xfff) as usize);
    let (mut low_at, high_at) = (HEADER_BITS, HEADER_BITS + used * width as usize);
    let (&first, mut rest) = bytes.get(high_at / 8..).and_then(<[u8]>::split_first).ok_or(Malformed)?;
    // The set bits that end the unary numbers are found byte by byte through a table, so that no branch depends on
    // the data. Their positions wrap at 16 bits, which is more than any run of zeros that `pack` writes.
    let (mut ends, mut base) = ([0_u16; ONES_AT_ONCE + 8], [0_u16; 8]);
    let (mut found, mut start, mut seen) =
        (find_ends(first & 0xff << (high_at % 8), &mut base, &mut ends), high_at as u16 % 8, 0);
    loop {
        while found <= ONES_AT_ONCE
            && let Some(&byte) = rest.split_off_first()
        {
            found += find_ends(byte, &mut base, &mut ends[found..]);
        }
        let (pairs, odd) = ends[..found].as_chunks();
        // As many buckets as one load has low parts for.
        for pairs in pairs.chunks(WIDEST.checked_div(width).map_or(usize::MAX, |count| count.max(1) as usize)) {
            let mut low = get(bytes, low_at);
            for &[gap_end, count_end] in pairs {
                let bucket = next
                    + (usize::from(gap_end.wrapping_sub(start)) << gap_width | low as usize & ((1 << gap_width) - 1));
                low = if width <= WIDEST { low >> gap_width } else { get(bytes, low_at + gap_width as usize) };
                let count_high = u64::from(count_end.wrapping_sub(gap_end).wrapping_sub(1));
                if bucket >= ubdiag_buckets::COUNT {
                    return Err(Malformed);
                }
                visit(bucket, (count_high << count_width | low & ((1 << count_width) - 1)).wrapping_add(1));
                (next, start, low) = (bucket + 1, count_end.wrapping_add(1), low >> count_width);
            }
            low_at += pairs.len() * width as usize;
        }
        seen += pairs.len();
        if rest.is_empty() {
            return if seen == used && odd.is_empty() && bytes.last() != Some(&0) { Ok(()) } else { Err(Malformed) };
        }
        (ends[0], found) = (ends[found - 1], odd.len());
    }
}

/// Writes the positions of the byte's set bits, counted from `base`, and moves that on. Returns how many there are.
#[inline(always)]
fn find_ends(byte: u8, base: &mut [u16; 8], ends: &mut [u16]) -> usize {
    let (places, count) = &SET_BITS[usize::from(byte)];
    ends[..8].copy_from_slice(&std::array::from_fn::<_, 8, _>(|at| base[at].wrapping_add(places[at])));
    *base = base.map(|position| position.wrapping_add(8));
    usize::from(*count)
}

/// Adds packed counts to `histogram`.
pub fn unpack_into(bytes: &[u8], histogram: &mut Histogram) -> Result<(), Malformed> {
    unpack(bytes, |bucket, count| histogram.add(bucket, count))
}

/// For each byte, the places of its set bits and their number.
static SET_BITS: [([u16; 8], u8); 256] = {
    let (mut table, mut at) = ([([0; 8], 0); 256], 0);
    while at < 256 * 8 {
        let (places, count) = &mut table[at / 8];
        places[*count as usize] = at as u16 % 8;
        *count += ((at / 8) >> (at % 8) & 1) as u8;
        at += 1;
    }
    table
};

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
        #![proptest_config(crate::fuzzing::config())]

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
