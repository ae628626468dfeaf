//! Which segments there are.

use std::io;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use ubdiag::layout::region::{DIRECTORY, Region, SegmentName, UNFINISHED};

use super::containers;
use super::files::{SegmentFile, remove};

/// Younger unfinished segments may still be in the making.
const UNFINISHED_AGE: Duration = Duration::from_secs(5);
/// A directory's time is coarse, so a second change within this might leave it as it is.
const SETTLED: Duration = Duration::from_millis(100);

/// The segments of a region, and the files that go with them.
#[derive(Clone, Default)]
pub struct Listing {
    pub segments: Vec<SegmentName>,
    companions: Vec<(SegmentName, String)>,
}

impl Listing {
    pub fn of(region: &Region) -> io::Result<Self> {
        let mut listing = Self::on_this_host(region)?;
        listing.segments.extend(containers::segments(region));
        listing.segments.sort();
        listing.segments.dedup();
        Ok(listing)
    }

    /// The directory is read only if it has changed, since other programs may keep thousands of files there.
    fn on_this_host(region: &Region) -> io::Result<Self> {
        static LAST: Mutex<Option<((Region, SystemTime), Listing)>> = Mutex::new(None);
        let (mut last, changed_at) = (LAST.lock(), std::fs::metadata(DIRECTORY)?.modified()?);
        if let Some((_, listing)) = last.as_ref().filter(|(known, _)| *known == (*region, changed_at)) {
            return Ok(listing.clone());
        }
        let (mut listing, is_settled) = (Self::default(), changed_at.elapsed().is_ok_and(|age| age > SETTLED));
        for entry in std::fs::read_dir(DIRECTORY)? {
            match entry?.file_name().to_str().and_then(|name| region.parse_segment(name)) {
                Some((name, "")) => listing.segments.push(name),
                Some((name, suffix)) => listing.companions.push((name, suffix.to_owned())),
                None => {}
            }
        }
        *last = is_settled.then(|| ((*region, changed_at), listing.clone()));
        Ok(listing)
    }

    /// Removes what killed processes left unfinished, and the baselines of segments that are gone.
    pub fn remove_leftovers(&self, region: &Region) {
        for (name, suffix) in &self.companions {
            let path = region.segment(*name, suffix);
            let age = || std::fs::symlink_metadata(path.as_str()).ok()?.modified().ok()?.elapsed().ok();
            let is_left_over = match suffix.as_str() {
                UNFINISHED => age().is_some_and(|age| age > UNFINISHED_AGE),
                _ => std::fs::symlink_metadata(region.segment(*name, "").as_str()).is_err(),
            };
            if is_left_over {
                remove(&path);
            }
        }
    }
}

/// The program of each segment that is `wanted`, by its device's minor number and its inode.
pub fn programs_by_inode(region: &Region, wanted: impl Fn(&(u32, u64)) -> bool) -> Vec<((u32, u64), String)> {
    let describe = |name| {
        let segment = SegmentFile::open(region, name).ok()?;
        let id = segment.lock_id().filter(&wanted)?;
        let mut unit = [bytemuck::Zeroable::zeroed()];
        let header = super::reader::header(&segment.file, &mut unit).ok()?;
        let names = [&header.program, &header.executable]
            .map(|name| super::snapshot::text(&ubdiag::layout::text::Name::load(name)));
        Some((id, names.into_iter().find(|name| !name.is_empty())?))
    };
    Listing::of(region).unwrap_or_default().segments.into_iter().filter_map(describe).collect()
}

#[test]
fn a_listing_is_never_stale() {
    let region = Region::parse(&format!("ubdiag_listing_{:x}", fastrand::u64(..))).unwrap();
    for (id, pause) in (0..).zip([Duration::ZERO, Duration::ZERO, 2 * SETTLED, Duration::ZERO]) {
        std::thread::sleep(pause);
        assert_eq!(Listing::of(&region).unwrap().segments, []);
        let name = SegmentName { uid: 0, program: 0, id };
        std::fs::write(region.segment(name, "").as_str(), "").unwrap();
        let found = Listing::of(&region).unwrap().segments;
        remove(&region.segment(name, ""));
        assert_eq!(found, [name]);
    }
}
