//! A history file: a header, the sections of its blocks, their indexes, and the extent of those indexes.
//!
//! A file stands alone. It names its own nodes and series and carries the receipts for its own batches, so renaming it
//! into place commits all of that at once, and damage to it costs nothing else.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use ubdiag_protocol::codec;
use ubdiag_protocol::files::{Format, FormatError};

use super::block::{Block, Index};

const FORMAT: Format = Format { magic: *b"ubdiagHB", version: 2 };
const TRAILER: u64 = 16;
pub const EXTENSION: &str = "blocks";

/// Later files have higher numbers.
pub type FileId = u64;

/// Where a section is, and its checksum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    offset: u64,
    length: u32,
    checksum: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct ReadError {
    pub id: FileId,
    path: PathBuf,
    pub cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl ReadError {
    pub fn is_damage(&self) -> bool {
        const EIO: i32 = 5;
        match &self.cause {
            Cause::Format(error) => *error == FormatError::Damaged,
            Cause::Io(error) => error.kind() == std::io::ErrorKind::UnexpectedEof || error.raw_os_error() == Some(EIO),
        }
    }
}

pub struct File {
    pub id: FileId,
    pub path: PathBuf,
    pub length: u64,
    storage: Storage,
}

enum Storage {
    Disk(std::fs::File),
    /// The disk would not take it.
    Memory(Vec<u8>),
}

pub fn path_of(directory: &Path, id: FileId) -> PathBuf {
    directory.join(format!("{id:012}.{EXTENSION}"))
}

impl File {
    pub fn open(directory: &Path, id: FileId) -> Result<(Arc<Self>, Vec<Index>), ReadError> {
        let path = path_of(directory, id);
        let opened = std::fs::File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (length, file) = opened.map_err(|error| ReadError { id, path: path.clone(), cause: error.into() })?;
        let file = Self { id, path, length, storage: Storage::Disk(file) };
        let (mut header, mut trailer) = ([0; Format::LENGTH], [0; TRAILER as usize]);
        file.read_at(&mut header, 0)?;
        FORMAT.check(&header).map_err(|error| file.error(error))?;
        file.read_at(&mut trailer, length.saturating_sub(TRAILER))?;
        let packed = u128::from_le_bytes(trailer);
        let extent = Extent { offset: packed as u64, length: (packed >> 64) as u32, checksum: (packed >> 96) as u32 };
        let indexes =
            codec::decode(file.read(extent, &mut Vec::new())?).map_err(|_| file.error(FormatError::Damaged))?;
        Ok((Arc::new(file), indexes))
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.storage, Storage::Disk(_))
    }

    pub fn read<'a>(&self, extent: Extent, buffer: &'a mut Vec<u8>) -> Result<&'a [u8], ReadError> {
        let length = extent.length as usize;
        if extent.offset.saturating_add(length as u64) <= self.length {
            // Never shrunk, so that it is not zeroed again for each section.
            buffer.resize(buffer.len().max(length), 0);
            self.read_at(&mut buffer[..length], extent.offset)?;
            if crc32fast::hash(&buffer[..length]) == extent.checksum {
                return Ok(&buffer[..length]);
            }
        }
        Err(self.error(FormatError::Damaged))
    }

    pub fn read_at(&self, bytes: &mut [u8], offset: u64) -> Result<(), ReadError> {
        let read = match &self.storage {
            Storage::Disk(file) => file.read_exact_at(bytes, offset),
            Storage::Memory(all) => {
                std::io::Read::read_exact(&mut all.get(offset as usize..).unwrap_or_default(), bytes)
            }
        };
        read.map_err(|error| self.error(error))
    }

    pub fn error(&self, cause: impl Into<Cause>) -> ReadError {
        ReadError { id: self.id, path: self.path.clone(), cause: cause.into() }
    }

    pub fn blocks(self: &Arc<Self>, indexes: Vec<Index>) -> Vec<Arc<Block>> {
        (0..)
            .zip(indexes)
            .map(|(place, index)| Arc::new(Block { id: (self.id, place), file: self.clone(), index }))
            .collect()
    }
}

/// A file in the making.
pub struct Draft {
    pub bytes: Vec<u8>,
    pub indexes: Vec<Index>,
}

impl Draft {
    /// `buffer` is reused: a fresh one of several megabytes a second would cost more in page faults than the writing.
    pub fn new(mut buffer: Vec<u8>) -> Self {
        buffer.clear();
        buffer.extend(FORMAT.header());
        Self { bytes: buffer, indexes: Vec::new() }
    }

    pub fn section(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Extent {
        let start = self.bytes.len();
        write(&mut self.bytes);
        let written = &self.bytes[start..];
        Extent { offset: start as u64, length: written.len() as u32, checksum: crc32fast::hash(written) }
    }

    pub fn encoded(&mut self, value: &impl Serialize) -> Extent {
        self.section(|bytes| codec::encode_into(value, bytes))
    }

    /// Ends the draft and writes it under a temporary name.
    pub fn write(&mut self, directory: &Path, durably: bool) -> std::io::Result<NamedTempFile> {
        let indexes = std::mem::take(&mut self.indexes);
        let Extent { offset, length, checksum } = self.encoded(&indexes);
        self.indexes = indexes;
        self.bytes.extend((u128::from(checksum) << 96 | u128::from(length) << 64 | u128::from(offset)).to_le_bytes());
        let mut file = NamedTempFile::new_in(directory)?;
        file.as_file_mut().write_all(&self.bytes)?;
        if durably {
            file.as_file().sync_data()?;
        }
        Ok(file)
    }

    /// The blocks of a draft that has been through [`write`](Self::write): in `file`, or without one in memory.
    pub fn finish(&mut self, directory: &Path, id: FileId, file: Option<std::fs::File>) -> Vec<Arc<Block>> {
        let storage = file.map_or_else(|| Storage::Memory(self.bytes.clone()), Storage::Disk);
        let file = File { id, path: path_of(directory, id), length: self.bytes.len() as u64, storage };
        Arc::new(file).blocks(std::mem::take(&mut self.indexes))
    }
}
