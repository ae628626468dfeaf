//! The control page: its presence turns recording on, and its contents say how.
//!
//! Programs read it and never map it, so nothing done to the file can fault them.

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use super::VERSION;
use super::region::Path;

const MAGIC: u64 = u64::from_le_bytes(*b"ubdiagCP");

/// Opens a file in a directory that anyone can write to: it may be a link, a FIFO or a terminal.
pub const UNTRUSTED: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ControlPage {
    magic: u64,
    version: u64,
    /// Names the totals that `show` prints. `start` and `clear` choose a new one.
    pub view: u64,
    /// Nanoseconds per tick of the cycle counter, times 2^32; 0 where the counter is not to be trusted.
    pub counter_scale: u64,
    /// CPU numbers are shown modulo this, unless it is 0.
    pub cores: u32,
    pub gate: u16,
    pub perflog: u16,
}

/// What is at the path of a control page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Nothing,
    Page {
        page: ControlPage,
        owner: u32,
    },
    /// Something that is not a control page of this version.
    Foreign {
        owner: u32,
    },
}

impl ControlPage {
    pub fn new(view: u64, counter_scale: u64, cores: u32, gate: u8, perflog: bool) -> Self {
        Self { magic: MAGIC, version: VERSION, view, counter_scale, cores, gate: gate.into(), perflog: perflog.into() }
    }

    /// The part of the view that events carry, so that extremes begin anew after `clear`.
    pub fn epoch(&self) -> u16 {
        self.view as u16
    }

    /// An error means that the answer is unknown, as when the process is out of descriptors.
    pub fn read(path: &Path) -> Result<Found, Errno> {
        let file = match rustix::fs::open(path.as_c_str(), UNTRUSTED, Mode::empty()) {
            Ok(file) => file,
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(Found::Nothing),
            Err(Errno::LOOP | Errno::ACCESS | Errno::NXIO | Errno::AGAIN) => {
                return Ok(Found::Foreign { owner: rustix::fs::lstat(path.as_c_str())?.st_uid });
            }
            Err(error) => return Err(error),
        };
        let stat = rustix::fs::fstat(&file)?;
        let mut page: Self = bytemuck::Zeroable::zeroed();
        let is_page = FileType::from_raw_mode(stat.st_mode).is_file()
            && rustix::io::pread(&file, bytemuck::bytes_of_mut(&mut page), 0)? == size_of::<Self>()
            && (page.magic, page.version) == (MAGIC, VERSION);
        Ok(if is_page { Found::Page { page, owner: stat.st_uid } } else { Found::Foreign { owner: stat.st_uid } })
    }
}

impl Found {
    /// The page, if programs of `uid` obey it: it is their user's or root's.
    pub fn governing(self, uid: u32) -> Option<ControlPage> {
        match self {
            Found::Page { page, owner } if owner == uid || owner == 0 => Some(page),
            _ => None,
        }
    }
}
