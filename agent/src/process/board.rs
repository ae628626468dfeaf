//! Reading the boards of a process. Their contents are not trusted.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::process::maps::Line;
use anyhow::{Result, bail};
use ubdiag::layout::Word;
use ubdiag::layout::board::{Header, MAGIC, MOST_BYTES, Subject, UNIT};
use ubdiag::layout::text::Name;

use super::{Process, numbered_entries};

/// A process has one for each copy of the SDK in it.
const MOST_BOARDS: usize = 16;

pub struct Board {
    file: File,
    pub inode: u64,
    pub region: Name,
    copy: Vec<u64>,
}

impl Board {
    /// Those that are not among `known`.
    pub fn find(process: &Process, subject: Subject, known: &[u64]) -> Result<Vec<Self>> {
        let (maps, name) = (process.maps()?, format!("/memfd:{}", subject.file_name()));
        let mut boards = Vec::new();
        for line in Line::all(&maps).filter(|line| line.path == name.as_bytes() && line.offset == 0).take(MOST_BOARDS) {
            if !known.contains(&line.inode) {
                let Some(file) = process.open_mapped(&line).or_else(|| open_by_descriptor(process, &name, line.inode))
                else {
                    // It is still being made, or the process has just gone.
                    if !line.access.starts_with(b"rw") || !process.is_running() {
                        continue;
                    }
                    bail!("the program has closed the SDK's descriptor, so only root can read it; run as root");
                };
                boards.extend(Self::open(file, line.inode)?);
            }
        }
        Ok(boards)
    }

    fn open(file: File, inode: u64) -> Result<Option<Self>> {
        let mut board = Self { file, inode, region: Name::EMPTY, copy: Vec::new() };
        let header = board.header()?;
        match header.magic.get() {
            0 => return Ok(None),
            MAGIC => board.region = Name::load(&header.region),
            _ => bail!("the program's SDK is of another release than this ubdiag; upgrade the older one"),
        }
        Ok(Some(board))
    }

    fn header(&mut self) -> io::Result<&Header> {
        Word::view(self.read_start(size_of::<Header>())?).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    pub fn read_start(&mut self, bytes: usize) -> io::Result<&[Word]> {
        if self.copy.len() < bytes / 8 {
            self.copy.resize(bytes / 8, 0);
        }
        let copy = &mut self.copy[..bytes / 8];
        self.file.read_exact_at(bytemuck::cast_slice_mut(copy), 0)?;
        Ok(Word::all(copy))
    }

    /// All of it, and how many events it had no room for.
    pub fn read(&mut self) -> io::Result<(&[Word], u64)> {
        let header = self.header()?;
        let (units, dropped) = (header.used_units.get().min((MOST_BYTES / UNIT) as u64), header.dropped.get());
        Ok((self.read_start(units as usize * UNIT)?, dropped))
    }

    /// Its process has exited, or executed another program.
    pub fn is_abandoned(&self) -> bool {
        self.file.try_lock_shared().is_ok()
    }
}

/// Opening a mapping takes a capability, and opening a descriptor only the same user.
fn open_by_descriptor(process: &Process, name: &str, inode: u64) -> Option<File> {
    let mut paths =
        numbered_entries(&process.path("fd")).into_iter().map(|number| process.path(format!("fd/{number}")));
    paths.find_map(|path| {
        std::fs::read_link(&path).ok().filter(|target| target.to_string_lossy().starts_with(name))?;
        let flags = rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC;
        let file = super::regular(rustix::fs::open(&path, flags, rustix::fs::Mode::empty()).ok()?)?;
        file.metadata().is_ok_and(|metadata| metadata.ino() == inode).then_some(file)
    })
}
