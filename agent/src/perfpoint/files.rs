//! Finding, opening and replacing files in a directory where any user may have put anything.

use std::cell::Cell;
use std::fs::{File, Metadata, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};
use ubdiag::layout::control::{ControlPage, Found, UNTRUSTED};
use ubdiag::layout::region::{DIRECTORY, Path, Region, SegmentName};
use ubdiag::layout::segment::{Header, MAGIC};

use super::containers;
use crate::process::{Process, find};

pub fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// What may not be removed is somebody else's, and stays.
pub fn remove(path: &Path) {
    let _ = std::fs::remove_file(path.as_str());
}

/// Opens a regular file, through no link and without waiting.
pub fn open_regular(path: &Path, access: OFlags) -> io::Result<(File, Metadata)> {
    let not_regular = || io::Error::new(ErrorKind::InvalidData, "it is not a regular file");
    let file = match rustix::fs::open(path.as_c_str(), UNTRUSTED | access, Mode::RUSR | Mode::WUSR) {
        Err(rustix::io::Errno::LOOP | rustix::io::Errno::NXIO) => return Err(not_regular()),
        opened => File::from(opened?),
    };
    let metadata = file.metadata()?;
    if metadata.is_file() { Ok((file, metadata)) } else { Err(not_regular()) }
}

/// Makes a file appear whole. Renaming never writes through whatever was at `path`.
pub fn publish(region: &Region, path: &Path, bytes: &[u8], owner: u32, mode: u32, replace: bool) -> io::Result<()> {
    let path = PathBuf::from(path.as_str());
    let directory = path.parent().unwrap_or(DIRECTORY.as_ref());
    let mut file = tempfile::Builder::new().prefix(&format!("{}.tmp.", region.name())).tempfile_in(directory)?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    if owner != uid() {
        std::os::unix::fs::fchown(file.as_file(), Some(owner), None)?;
    }
    if replace { file.persist(path) } else { file.persist_noclobber(path) }.map(drop).map_err(|error| error.error)
}

/// Every user's programs may read it.
pub fn publish_page(region: &Region, path: &Path, page: &ControlPage, owner: u32, replace: bool) -> io::Result<()> {
    publish(region, path, bytemuck::bytes_of(page), owner, 0o644, replace)
}

/// The pages among `paths` that programs of `owner` obey.
pub fn pages_for(owner: u32, paths: impl Iterator<Item = Path>) -> impl Iterator<Item = (Path, ControlPage)> {
    paths.filter_map(move |path| Some((path, ControlPage::read(&path).unwrap_or(Found::Nothing).governing(owner)?)))
}

pub struct SegmentFile {
    pub name: SegmentName,
    pub file: File,
    /// The pid in the header, and ours for that process.
    pids: Cell<(u32, u32)>,
}

impl SegmentFile {
    pub fn open(region: &Region, name: SegmentName) -> io::Result<Self> {
        Self::open_for(region, name, OFlags::RDONLY)
    }

    fn open_for(region: &Region, name: SegmentName, access: OFlags) -> io::Result<Self> {
        let (file, metadata) = containers::with_path(region, name, |path| open_regular(path, access))?;
        if metadata.uid() != name.uid && !containers::is_account(name.uid) {
            return Err(io::Error::new(ErrorKind::InvalidData, "it does not belong to the user that its name says"));
        }
        Ok(Self { name, file, pids: Cell::default() })
    }

    /// Its device's minor number and its inode.
    pub fn lock_id(&self) -> Option<(u32, u64)> {
        self.file.metadata().ok().map(|metadata| (rustix::fs::minor(metadata.dev()), metadata.ino()))
    }

    /// Our pid for the writer, which in a container has another for itself. 0 if it has exited unseen.
    pub fn outer_pid(&self, own: u32) -> u32 {
        if self.pids.get().0 != own {
            let holder = || find::holder_of(self.lock_id()?);
            let is_writer = |&pid: &u32| Process::open(pid).is_ok_and(|process| process.inner_pid() == Some(own));
            let is_nested = containers::is_account(self.name.uid);
            self.pids.set((own, if is_nested { holder().filter(is_writer).unwrap_or(0) } else { own }));
        }
        self.pids.get().1
    }

    /// True if no process writes the segment. None can then adopt it until [`release`](Self::release).
    pub fn hold_if_dead(&self) -> io::Result<bool> {
        match self.file.try_lock_shared() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    pub fn release(&self) {
        let _ = self.file.unlock();
    }
}

/// The means to make a process look at the control pages at its next call, and not up to a second later.
pub struct Nudge(File);

impl Nudge {
    /// `None` unless the file is a segment under this one name, so that root cannot be led to write elsewhere.
    pub fn prepare(region: &Region, name: SegmentName) -> Option<Self> {
        let file = SegmentFile::open_for(region, name, OFlags::RDWR).ok()?.file;
        let mut magic = [0; 8];
        file.read_exact_at(&mut magic, 0).ok()?;
        (u64::from_ne_bytes(magic) == MAGIC && file.metadata().ok()?.nlink() == 1).then_some(Self(file))
    }

    pub fn send(self) {
        let _ = self.0.write_at(&[0; 8], std::mem::offset_of!(Header, checked_at) as u64);
    }

    /// `until` is a wall-clock second.
    pub fn ask_for_all_calls(self, until: u64) {
        let _ = self.0.write_at(&until.to_ne_bytes(), std::mem::offset_of!(Header, keeps_all_until) as u64);
        self.send();
    }

    pub fn send_to_all(region: &Region, segments: &[SegmentName]) {
        segments.iter().filter_map(|&name| Self::prepare(region, name)).for_each(Self::send);
    }
}

/// One line for the user about a segment that could not be read.
pub fn explain(region: &Region, name: SegmentName, error: &io::Error) -> String {
    let path = region.segment(name, "");
    match error.kind() {
        _ if containers::is_account(name.uid) => format!("a container's segment {:016x} is left out: {error}", name.id),
        ErrorKind::PermissionDenied => {
            format!("{} is left out: it belongs to uid {}; run as that user or as root", path.as_str(), name.uid)
        }
        _ => format!("{} is left out: {error}", path.as_str()),
    }
}

/// In bytes. A size of 0 means no limit.
pub struct Room {
    pub size: u64,
    pub free: u64,
}

impl Room {
    pub fn in_shared_memory() -> io::Result<Self> {
        let space = rustix::fs::statvfs(DIRECTORY)?;
        let [size, free] = [space.f_blocks, space.f_bavail].map(|blocks| blocks.saturating_mul(space.f_frsize));
        Ok(Self { size, free })
    }

    pub fn has(&self, bytes: u64) -> bool {
        self.size == 0 || self.free >= bytes
    }
}

/// A program that finds no room for its segment has nowhere to say so.
pub fn warn_if_full() -> Option<String> {
    let is_full = Room::in_shared_memory().is_ok_and(|room| !room.has(64 << 10));
    is_full.then(|| format!("{DIRECTORY} is full, so programs may be recording nothing"))
}
