//! Whether a level of memory is growing, and how fast.
//!
//! A leak raises the floor, and keeps raising it. So a stretch is cut into quarters, and each quarter's lowest level must
//! lie well above the last one's. That passes over a step, a warm-up that has ended, and the rise of a sawtooth. The
//! longest such stretch that ends now is taken, so a leak that began a moment ago has its true rate.

/// A second, and the level in bytes. They come in order, and need not be evenly spaced.
pub type Level = (u64, u64);

/// A shorter stretch says nothing.
const SHORTEST_SECONDS: u64 = 8;
const PARTS: u64 = 4;
const LEAST_RISE_BYTES: u64 = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Growth {
    pub since: u64,
    pub bytes_per_second: f64,
}

fn span(levels: &[Level]) -> u64 {
    levels.first().zip(levels.last()).map_or(0, |(first, last)| last.0 - first.0)
}

/// Whether [`find`] has anything to go by.
pub fn can_judge(levels: &[Level]) -> bool {
    stretches(levels).next().is_some()
}

/// Those that end now and have levels in each quarter, longest first: what came before, the stretch, and its floors.
fn stretches(levels: &[Level]) -> impl Iterator<Item = (&[Level], &[Level], [u64; PARTS as usize])> {
    let lengths = std::iter::successors(Some(span(levels)), |length| Some(length * 3 / 4));
    lengths.take_while(|&length| length >= SHORTEST_SECONDS).filter_map(|length| {
        let start = levels.last()?.0 - length;
        let (before, stretch) = levels.split_at(levels.partition_point(|&(second, _)| second < start));
        Some((before, stretch, floors(stretch)?))
    })
}

pub fn find(levels: &[Level]) -> Option<Growth> {
    stretches(levels).find_map(|(before, stretch, floors)| {
        let (rise, highest_before) = (floors[3].checked_sub(floors[0])?, before.iter().map(|&(_, bytes)| bytes).max());
        let is_steady = floors.windows(2).all(|pair| pair[1] >= pair[0] + rise / (2 * (PARTS - 1)));
        let bytes_per_second =
            (is_steady && rise >= LEAST_RISE_BYTES && Some(floors[3]) > highest_before).then(|| slope(stretch))??;
        (bytes_per_second > 0.0).then_some(Growth { since: stretch[0].0, bytes_per_second })
    })
}

fn floors(levels: &[Level]) -> Option<[u64; PARTS as usize]> {
    let (mut floors, length) = ([None; PARTS as usize], span(levels) + 1);
    for &(second, bytes) in levels {
        let floor = &mut floors[((second - levels[0].0) * PARTS / length) as usize];
        *floor = Some(floor.map_or(bytes, |floor: u64| floor.min(bytes)));
    }
    Some([floors[0]?, floors[1]?, floors[2]?, floors[3]?])
}

/// The median slope (Theil and Sen), of the pairs far enough apart that memory which comes in lumps has one.
pub fn slope(levels: &[Level]) -> Option<f64> {
    let apart = (span(levels) / 2).max(1);
    let pairs = levels.iter().enumerate().flat_map(|(place, a)| levels[place..].iter().map(move |b| (a, b)));
    let slopes = pairs.filter(|(a, b)| b.0 - a.0 >= apart).map(|(a, b)| (b.1 as f64 - a.1 as f64) / (b.0 - a.0) as f64);
    Some(crate::median(slopes.map(|slope| slope as f32)).into()).filter(|median: &f64| !median.is_nan())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn rate(level: impl Fn(u64) -> u64) -> Option<u64> {
        find(&Vec::from_iter((0..300).step_by(2).map(|second| (second, level(second)))))
            .map(|growth| (growth.bytes_per_second / MIB as f64).round() as u64)
    }

    #[test]
    fn a_leak_has_its_rate_whenever_it_began_and_under_a_sawtooth() {
        assert_eq!(rate(|second| second * MIB), Some(1));
        assert_eq!(rate(|second| (100 + 3 * second.saturating_sub(280)) * MIB), Some(3));
        assert_eq!(rate(|second| (second * 2 + second % 20 * 5) * MIB), Some(2));
    }

    #[test]
    fn a_step_a_warm_up_and_a_sawtooth_are_no_growth() {
        assert_eq!(rate(|second| if second < 290 { MIB } else { 500 * MIB }), None);
        assert_eq!(rate(|second| second.min(150) * MIB), None);
        assert_eq!(rate(|second| (100 + second % 60 * 4) * MIB), None);
    }

    #[test]
    fn three_levels_far_apart_are_too_few_to_judge() {
        let levels = [0, 600, 1200, 1800].map(|second| (second, second * MIB));
        assert_eq!([can_judge(&levels[..3]), can_judge(&levels), can_judge(&[])], [false, true, false]);
    }

    #[test]
    fn noise_is_rarely_taken_for_growth() {
        let noisy = |seed| {
            let random = std::cell::RefCell::new(fastrand::Rng::with_seed(seed));
            rate(|_| 1000 * MIB + random.borrow_mut().u64(..50 * MIB))
        };
        assert!((0..1000).filter_map(noisy).count() <= 10);
    }
}
