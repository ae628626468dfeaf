use ubdiag_buckets::PER_OCTAVE;

/// Counts in the layout of [`ubdiag_buckets`], dense over the octaves that have been hit.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// The bucket of `counts[0]`, which begins an octave.
    first: usize,
    counts: Vec<u64>,
}

impl Histogram {
    pub fn record(&mut self, ns: u64) {
        self.add(ubdiag_buckets::index(ns), 1);
    }

    #[inline(always)]
    pub fn add(&mut self, bucket: usize, count: u64) {
        let counter = match self.counts.get_mut(bucket.wrapping_sub(self.first)) {
            Some(counter) => counter,
            None => &mut self.octave_mut(bucket / PER_OCTAVE)[bucket % PER_OCTAVE],
        };
        *counter = counter.wrapping_add(count);
    }

    #[inline(never)]
    pub fn octave_mut(&mut self, octave: usize) -> &mut [u64] {
        let start = octave * PER_OCTAVE;
        if self.counts.is_empty() {
            self.first = start;
        } else if start < self.first {
            self.counts.splice(..0, std::iter::repeat_n(0, self.first - start));
            self.first = start;
        }
        let end = start - self.first + PER_OCTAVE;
        if self.counts.len() < end {
            self.counts.resize(end, 0);
        }
        &mut self.counts[end - PER_OCTAVE..end]
    }

    pub fn merge(&mut self, other: &Self) {
        for (octave, counts) in other.octaves() {
            for (sum, &count) in self.octave_mut(octave).iter_mut().zip(counts) {
                *sum = sum.wrapping_add(count);
            }
        }
    }

    /// Keeps only what exceeds `baseline`, bucket by bucket.
    pub fn subtract(&mut self, baseline: &Self) {
        for (octave, counts) in baseline.octaves() {
            for (rest, &count) in self.octave_mut(octave).iter_mut().zip(counts) {
                *rest = rest.saturating_sub(count);
            }
        }
    }

    /// Empties the histogram and keeps its memory.
    pub fn clear(&mut self) {
        self.counts.clear();
    }

    pub fn heap_bytes(&self) -> usize {
        self.counts.capacity() * size_of::<u64>()
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().fold(0, |sum, &count| sum.wrapping_add(count))
    }

    /// The buckets that are not empty, in order, with their counts.
    pub fn buckets(&self) -> impl DoubleEndedIterator<Item = (usize, u64)> {
        self.counts.iter().enumerate().filter(|&(_, &count)| count != 0).map(|(at, &count)| (self.first + at, count))
    }

    pub fn octaves(&self) -> impl Iterator<Item = (usize, &[u64; PER_OCTAVE])> {
        (self.first / PER_OCTAVE..).zip(self.counts.as_chunks().0)
    }

    /// For each of the ascending `ranks`, which count from 1, the bucket of the value with that rank.
    pub fn buckets_at<const N: usize>(&self, ranks: [u64; N]) -> [Option<usize>; N] {
        let (mut seen, mut next) = (0_u64, 0);
        ranks.map(|rank| {
            while seen < rank.max(1) {
                seen = seen.saturating_add(*self.counts.get(next)?);
                next += 1;
            }
            Some(self.first + next - 1)
        })
    }
}

impl PartialEq for Histogram {
    fn eq(&self, other: &Self) -> bool {
        self.buckets().eq(other.buckets())
    }
}

impl FromIterator<u64> for Histogram {
    fn from_iter<I: IntoIterator<Item = u64>>(durations: I) -> Self {
        let mut histogram = Self::default();
        durations.into_iter().for_each(|ns| histogram.record(ns));
        histogram
    }
}
