//! `start`, `stop`, `clear` and `show`: one user's view of this host. None of it disturbs the agent or other views.

use std::io::{self, ErrorKind};

use ubdiag::layout::control::{ControlPage, Found};
use ubdiag::layout::region::{Path, Region, SegmentName};
use ubdiag_protocol::report::View;

use super::baseline::{self, Baseline};
use super::files::{self, Nudge, SegmentFile};
use super::listing::Listing;
use super::reader::{Detail, Reader};
use super::{Reading, Recording};

#[derive(Debug, thiserror::Error)]
pub enum ViewError {
    #[error("ubdiag is already running")]
    AlreadyRunning,
    #[error("ubdiag is not running")]
    NotRunning,
    #[error(
        "root started ubdiag on this region, so only root may do this; set UBDIAG_SHM_PATH for a region of your own"
    )]
    BelongsToRoot,
    #[error("{0} is not a control page of this ubdiag; 'ubdiag stop --force-remove' removes it")]
    Unrecognised(String),
    #[error("{path} belongs to uid {owner}; have them or root remove it, or set UBDIAG_SHM_PATH for another region")]
    Taken { path: String, owner: u32 },
    #[error("cannot write in /dev/shm: {0}")]
    Io(#[from] io::Error),
}

pub struct LocalView {
    region: Region,
    path: Path,
    page: ControlPage,
    owner: u32,
}

impl LocalView {
    /// The caller's own view, else root's. Root without one of its own gets that of the user who holds the main page.
    pub fn find(region: &Region) -> Result<Self, ViewError> {
        let uid = files::uid();
        let views = region.local_pages(uid).filter_map(|path| match ControlPage::read(&path) {
            Ok(Found::Page { page, owner }) => Some(Self { region: *region, path, page, owner }),
            _ => None,
        });
        let usable =
            views.filter(|view| view.owner == uid || view.owner == 0 || uid == 0 && view.path == region.page());
        usable.min_by_key(|view| view.owner != uid).ok_or(ViewError::NotRunning)
    }

    pub fn start(region: &Region, recording: Recording, force_remove: bool) -> Result<(), ViewError> {
        let uid = files::uid();
        if files::pages_for(uid, region.local_pages(uid)).next().is_some() {
            return Err(ViewError::AlreadyRunning);
        }
        let view =
            Self { region: *region, path: vacant_page(region, uid, force_remove)?, page: recording.page(), owner: uid };
        match view.begin(None) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(ViewError::AlreadyRunning),
            begun => Ok(begun?),
        }
    }

    /// The page is replaced in one step, so running programs lose no call.
    pub fn restart(region: &Region, recording: Recording, force_remove: bool) -> Result<(), ViewError> {
        match Self::find(region) {
            Ok(view) if view.owner == files::uid() || view.owner == 0 => view.replace(recording.page()),
            _ => Self::start(region, recording, force_remove),
        }
    }

    pub fn clear(&self) -> Result<(), ViewError> {
        self.replace(ControlPage::new(
            fastrand::u64(..),
            self.page.counter_scale,
            self.page.cores,
            self.page.gate as u8,
            self.page.perflog != 0,
        ))
    }

    pub fn stop(region: &Region, force_remove: bool) -> Result<(), ViewError> {
        let view = match Self::find(region) {
            Ok(view) => view,
            Err(not_running) => {
                let Some(foreign) = foreign_page(region) else { return Err(not_running) };
                return remove_foreign(&foreign, force_remove);
            }
        };
        view.check_may_change()?;
        std::fs::remove_file(view.path.as_str())?;
        let listing = Listing::of(region)?;
        for &name in &listing.segments {
            let nudge = Nudge::prepare(region, name);
            files::remove(&baseline::path(region, name, &view.page));
            if !view.is_wanted_by_others(name) {
                files::remove(&region.segment(name, ""));
            }
            nudge.into_iter().for_each(Nudge::send);
        }
        listing.remove_leftovers(region);
        Ok(())
    }

    pub(crate) fn is_own(&self) -> bool {
        self.owner == files::uid()
    }

    /// Changes whenever the totals begin anew.
    pub fn id(&self) -> u64 {
        self.page.view
    }

    pub fn read(&self, view: View) -> io::Result<Reading> {
        Reading::take(&self.region, &self.page, view)
    }

    fn check_may_change(&self) -> Result<(), ViewError> {
        if [0, self.owner].contains(&files::uid()) { Ok(()) } else { Err(ViewError::BelongsToRoot) }
    }

    fn replace(&self, mut page: ControlPage) -> Result<(), ViewError> {
        self.check_may_change()?;
        // The epoch must differ from the last one, or extremes would not begin anew.
        page.view = page.view << 16 | u64::from(self.page.epoch().wrapping_add(1));
        Ok(Self { page, ..*self }.begin(Some(&self.page))?)
    }

    /// Baselines come first, so that `show` never sees the new view without them.
    fn begin(&self, replaced: Option<&ControlPage>) -> io::Result<()> {
        let listing = Listing::of(&self.region)?;
        let mut reader = Reader::new();
        let begun = (listing.segments.iter().try_for_each(|&name| self.take_baseline(name, &mut reader)))
            .and_then(|()| files::publish_page(&self.region, &self.path, &self.page, self.owner, replaced.is_some()));
        Nudge::send_to_all(&self.region, &listing.segments);
        if let Some(unused) = if begun.is_ok() { replaced } else { Some(&self.page) } {
            listing.segments.iter().for_each(|&name| files::remove(&baseline::path(&self.region, name, unused)));
        }
        listing.remove_leftovers(&self.region);
        begun
    }

    /// A segment that cannot be read gets none. `show` names it.
    fn take_baseline(&self, name: SegmentName, reader: &mut Reader) -> io::Result<()> {
        let Ok(segment) = SegmentFile::open(&self.region, name) else { return Ok(()) };
        if !self.is_wanted_by_others(name) && segment.hold_if_dead()? {
            files::remove(&self.region.segment(name, ""));
        } else if let Ok(snapshot) = reader.read_steadily(&segment.file, Detail { view: View::PerCore, epoch: None }) {
            Baseline::save(&self.region, name, &self.page, snapshot)?;
        }
        Ok(())
    }

    fn is_wanted_by_others(&self, name: SegmentName) -> bool {
        let pages = self.region.local_pages(name.uid).chain([self.region.agent_page()]);
        files::pages_for(name.uid, pages).any(|(path, _)| path != self.path)
    }
}

/// The main page, or the user's own if somebody else has put something there.
fn vacant_page(region: &Region, uid: u32, force_remove: bool) -> Result<Path, ViewError> {
    let mut taken = ViewError::AlreadyRunning;
    for path in [region.page(), region.user_page(uid)] {
        match ControlPage::read(&path).map_err(io::Error::from)? {
            Found::Nothing => return Ok(path),
            Found::Foreign { owner } if owner == uid => return remove_foreign(&path, force_remove).map(|()| path),
            Found::Page { owner, .. } if owner == uid => break,
            // Root's spare page is nobody else's to take.
            _ if uid == 0 && path != region.page() => return remove_foreign(&path, true).map(|()| path),
            Found::Foreign { owner } | Found::Page { owner, .. } => {
                taken = ViewError::Taken { path: path.as_str().into(), owner }
            }
        }
    }
    Err(taken)
}

fn foreign_page(region: &Region) -> Option<Path> {
    let uid = files::uid();
    let is_removable =
        |path: &Path| matches!(ControlPage::read(path), Ok(Found::Foreign { owner }) if owner == uid || uid == 0);
    region.local_pages(uid).find(is_removable)
}

fn remove_foreign(path: &Path, is_allowed: bool) -> Result<(), ViewError> {
    if is_allowed {
        Ok(std::fs::remove_file(path.as_str())?)
    } else {
        Err(ViewError::Unrecognised(path.as_str().into()))
    }
}
