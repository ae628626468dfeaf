use std::sync::LazyLock;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::perfpoint::listing::Listing;
use crate::perfpoint::{LocalView, Recording, Region};

const CALLS: u64 = 900;

impl Source for Vec<u8> {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        io::Read::read_exact(&mut self.get(offset as usize..).unwrap_or_default(), bytes)
    }

    fn allocated(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }
}

/// Written by the real SDK, in this process.
static SEGMENT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let region = Region::parse(&format!("ubdiag_reader_test_{}", std::process::id())).unwrap();
    LocalView::start(&region, Recording { perflog: true, ..Recording::default() }, false).unwrap();
    ubdiag::raw::select_region(Some(region));
    let points = [ubdiag::point!("Test", "A"), ubdiag::point!("Test", "B"), ubdiag::point!("Test", "C")];
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                (0..CALLS / 3).for_each(|call| points[call as usize % 3].record(Duration::from_nanos(call * call)))
            });
        }
    });
    let name = Listing::of(&region).unwrap().segments[0];
    let bytes = std::fs::read(region.segment(name, "").as_str()).unwrap();
    LocalView::stop(&region, false).unwrap();
    bytes
});

fn ticks(bytes: &Vec<u8>, view: View) -> io::Result<u64> {
    let mut reader = Reader::new();
    let snapshot = reader.read_steadily(bytes, Detail { view, epoch: Some(0) })?;
    Ok(snapshot.points.iter().map(|point| point.stats.figures(None, None).ticks).sum())
}

#[test]
fn an_intact_segment_gives_every_call_and_is_skipped_while_idle() {
    assert_eq!(ticks(&SEGMENT, View::Summary).unwrap(), CALLS);
    let mut reader = Reader::new();
    assert!(reader.read_if_changed(&*SEGMENT, Detail::default(), None).unwrap());
    assert!(!reader.read_if_changed(&*SEGMENT, Detail::default(), reader.snapshot.progress).unwrap());
}

#[test]
fn only_the_histograms_of_changed_points_are_read_and_they_are_whole() {
    let (mut whole, mut sparse) = (Reader::new(), Reader::new());
    whole.read_if_changed(&*SEGMENT, Detail::default(), None).unwrap();
    sparse.read_changes(&*SEGMENT, Detail::default(), None, Some(&|slot, _| slot % 2 == 0)).unwrap();
    let pairs = || whole.snapshot.points.iter().zip(&sparse.snapshot.points);
    assert!(pairs().all(|(whole, sparse)| whole.stats.counts == sparse.stats.counts));
    assert!(pairs().all(|(whole, sparse)| sparse.lacks_histogram || whole.stats == sparse.stats));
    assert!(
        pairs().any(|(_, sparse)| sparse.lacks_histogram)
            && pairs().skip(1).step_by(2).all(|(_, sparse)| !sparse.lacks_histogram)
    );
}

proptest! {
    #![proptest_config(ubdiag_protocol::fuzzing::config())]

    /// Aims at the words in use, since most of a segment is zeros.
    #[test]
    fn damage_is_named_or_invents_no_flood_of_calls(
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u32>(), 0..32_u32), 1..6),
        cut in prop::option::weighted(0.1, any::<prop::sample::Index>()),
        view in prop::sample::select(vec![View::Summary, View::PerCore, View::PerfLog]),
    ) {
        static USED: LazyLock<Vec<usize>> =
            LazyLock::new(|| (0..SEGMENT.len()).step_by(4).filter(|&at| SEGMENT[at..at + 4] != [0; 4]).collect());
        let mut bytes = SEGMENT.clone();
        for (at, value, shift) in edits {
            bytes[*at.get(&USED)..][..4].copy_from_slice(&(value >> shift).to_ne_bytes());
        }
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        let ended = sequences(&bytes).map(|lanes| lanes.iter().map(|lane| u128::from(lane.1 / 2)).sum::<u128>());
        match ticks(&bytes, view) {
            Ok(ticks) => prop_assert!(u128::from(ticks) <= ended.unwrap()),
            Err(error) => prop_assert!(error.to_string().contains("damaged") || error.to_string().contains("layout")),
        }
    }
}
