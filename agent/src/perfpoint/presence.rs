//! The agent's control page. It outlives the agent, so that programs go on recording while the agent restarts.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail};
use rustix::fs::OFlags;
use ubdiag::layout::control::{ControlPage, Found};
use ubdiag::layout::region::Region;

use super::Recording;
use super::files::{self, Nudge};
use super::listing::Listing;

pub struct Presence {
    region: Region,
    pub page: ControlPage,
    /// Two agents on one region would each report all of its calls.
    lock: File,
}

impl Presence {
    pub fn claim(region: &Region, recording: Recording) -> Result<Self> {
        let (lock, mut page) = (lock(region)?, recording.page());
        if let Ok(Found::Page { page: earlier, .. }) = ControlPage::read(&region.agent_page()) {
            page.view = earlier.view;
        }
        Ok(Self { region: *region, page, lock })
    }

    /// Whether calls have been sent that the spool does not know of. The mark is the lock file's length, which takes
    /// no room, needs no working disk, and lasts exactly as long as the segments do.
    pub fn is_spool_behind(&self) -> bool {
        self.lock.metadata().is_ok_and(|lock| lock.len() > 0)
    }

    pub fn set_spool_behind(&self, is_behind: bool) {
        let _ = self.lock.set_len(is_behind.into());
    }

    /// Puts the page in place, and puts it back after scripts have emptied `/dev/shm`.
    pub fn maintain(&mut self) -> Result<()> {
        let (path, owner) = (self.region.agent_page(), files::uid());
        if ControlPage::read(&path) == Ok(Found::Page { page: self.page, owner }) {
            return Ok(());
        }
        if self.lock.metadata()?.nlink() == 0 {
            self.lock = lock(&self.region)?;
        }
        // Renaming replaces anything but a directory.
        let _ = std::fs::remove_dir_all(path.as_str());
        files::publish_page(&self.region, &path, &self.page, owner, true)
            .with_context(|| format!("cannot write {}", path.as_str()))?;
        Nudge::send_to_all(&self.region, &Listing::of(&self.region)?.segments);
        Ok(())
    }
}

fn lock(region: &Region) -> Result<File> {
    let path = region.agent_lock();
    match std::fs::symlink_metadata(path.as_str()) {
        Ok(found) if found.uid() != files::uid() && files::uid() != 0 => {
            bail!("an agent of uid {} has the region /{}; set UBDIAG_SHM_PATH for another", found.uid(), region.name())
        }
        // No user may keep root's agent from starting.
        Ok(found) if found.is_dir() => std::fs::remove_dir_all(path.as_str())?,
        Ok(found) if found.uid() != files::uid() || !found.is_file() => files::remove(&path),
        _ => {}
    }
    let (file, _) = files::open_regular(&path, OFlags::RDWR | OFlags::CREATE)
        .with_context(|| format!("cannot create {}", path.as_str()))?;
    match file.try_lock().map_err(io::Error::from) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            bail!("another agent is running on the region /{}; set UBDIAG_SHM_PATH for another", region.name())
        }
        locked => Ok(locked.map(|()| file)?),
    }
}
