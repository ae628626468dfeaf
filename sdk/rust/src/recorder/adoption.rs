//! Taking over the segment of a process that has exited, so that restarts pile nothing up.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags, RawDir};

use super::segment::{Segment, Writer};
use crate::layout::VERSION;
use crate::layout::control::UNTRUSTED;
use crate::layout::region::{DIRECTORY, Path, Region, UNFINISHED};
use crate::layout::segment::{MAGIC, PAGE};
use crate::layout::text::Name;
use crate::sys::clock;
use crate::sys::memory::MappedBox;

/// Dead segments of one program that are left alone, so that the processes of a small test keep their own rows.
const KEPT: usize = 4;
/// An unfinished segment older than this was left by a process that was killed while making it.
const UNFINISHED_SECONDS: i64 = 2;

pub fn adopt(region: &Region, writer: &Writer) -> Option<Segment> {
    let directory = fs::open(Path::new(DIRECTORY.as_bytes()).as_c_str(), UNTRUSTED - OFlags::NOFOLLOW, Mode::empty());
    // Not on the stack, which may be a fiber's or a signal handler's.
    let mut buffer = MappedBox::<[MaybeUninit<u8>; 16_384]>::zeroed().ok()?;
    let mut entries = RawDir::new(directory.ok()?, &mut buffer[..]);
    let (program, mut dead) = (writer.program_hash(), 0);
    while let Some(Ok(entry)) = entries.next() {
        let Some((name, suffix)) = entry.file_name().to_str().ok().and_then(|text| region.parse_segment(text)) else {
            continue;
        };
        if (name.uid, name.program) != (writer.uid, program) || !matches!(suffix, "" | UNFINISHED) {
            continue;
        }
        let path = region.segment(name, suffix);
        if suffix == UNFINISHED {
            if fs::lstat(path.as_c_str()).is_ok_and(|stat| clock::wall_second() - stat.st_ctime > UNFINISHED_SECONDS) {
                let _ = fs::unlink(path.as_c_str());
            }
        } else if let Some(file) = lock_if_dead(&path) {
            dead += 1;
            if dead > KEPT
                && let Some(segment) = take_over(&file, path, writer)
            {
                return Some(segment);
            }
        }
    }
    None
}

fn lock_if_dead(path: &Path) -> Option<OwnedFd> {
    let file = fs::open(path.as_c_str(), UNTRUSTED | OFlags::RDWR, Mode::empty()).ok()?;
    fs::flock(&file, FlockOperation::NonBlockingLockExclusive).ok()?;
    Some(file)
}

fn take_over(file: &OwnedFd, path: Path, writer: &Writer) -> Option<Segment> {
    let stat = fs::fstat(file).ok()?;
    let is_ours = FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_uid == writer.uid && stat.st_nlink == 1;
    let pages = u32::try_from(stat.st_size / PAGE as i64).ok().filter(|&pages| is_ours && pages > 0)?;
    let segment = Segment::map(file, path, pages).ok()?;
    let header = segment.header();
    let is_fit = (header.magic.get(), header.version.get(), header.full.get()) == (MAGIC, VERSION, 0)
        && (1..=pages).contains(&header.pages.get())
        && (Name::load(&header.program), Name::load(&header.executable)) == (writer.program, writer.executable);
    is_fit.then_some(segment)
}
