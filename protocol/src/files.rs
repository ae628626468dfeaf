//! What the daemons' data directories have in common: privacy, one owner, and files that are whole or absent.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, bail};

pub fn create_private_directory(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create {}", path.display()))
}

/// Creates `directory` if need be, and keeps other daemons out of it while the result lives.
pub fn claim_directory(directory: &Path) -> Result<File> {
    create_private_directory(directory)?;
    let lock = File::open(directory).with_context(|| format!("cannot open {}", directory.display()))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("{} is in use by another ubdiag process", directory.display()),
        locked => locked.with_context(|| format!("cannot lock {}", directory.display())).map(|()| lock),
    }
}

/// Replaces `path` in one step, durably. Only its owner may read the new file.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.as_file_mut().write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(directory)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// For a file that a user names, who may name the wrong one.
pub fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    const MOST_BYTES: usize = 1 << 20;
    let mut bytes = Vec::new();
    File::open(path)?.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MOST_BYTES { Err(io::Error::other("it is larger than 1 MiB")) } else { Ok(bytes) }
}

/// `None` if there is no such file.
pub fn read_if_present(path: &Path, read: fn(&Path) -> io::Result<Vec<u8>>) -> Result<Option<Vec<u8>>> {
    match read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// A daemon holds a descriptor for each segment or history file.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Says what a file is and which format it has. It is the first 12 bytes of each.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub magic: [u8; 8],
    pub version: u16,
}

impl Format {
    pub const LENGTH: usize = 12;

    pub fn header(&self) -> Vec<u8> {
        // The complement tells a damaged version from a later one.
        [&self.magic[..], &self.version.to_le_bytes(), &(!self.version).to_le_bytes()].concat()
    }

    /// What follows the header.
    pub fn check<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8], FormatError> {
        let (&[low, high, not_low, not_high], rest) =
            bytes.strip_prefix(&self.magic).and_then(<[u8]>::split_first_chunk).ok_or(FormatError::Damaged)?;
        match u16::from_le_bytes([low, high]) {
            _ if [not_low, not_high] != [!low, !high] => Err(FormatError::Damaged),
            found if found == self.version => Ok(rest),
            found => Err(FormatError::Version { found, known: self.version }),
        }
    }

    /// A whole small file: the header, a checksum and `value`.
    pub fn encode(&self, value: &impl serde::Serialize) -> Vec<u8> {
        let body = crate::codec::encode(value);
        [self.header(), crc32fast::hash(&body).to_le_bytes().to_vec(), body].concat()
    }

    pub fn decode<T: serde::de::DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, FormatError> {
        match self.check(bytes)?.split_first_chunk() {
            Some((&checksum, body)) if u32::from_le_bytes(checksum) == crc32fast::hash(body) => {
                crate::codec::decode(body).map_err(|_| FormatError::Damaged)
            }
            _ => Err(FormatError::Damaged),
        }
    }

    /// `None` if there is no such file.
    pub fn load<T: serde::de::DeserializeOwned>(&self, path: &Path) -> Result<Option<T>> {
        let decode = |bytes: Vec<u8>| self.decode(&bytes).with_context(|| format!("cannot read {}", path.display()));
        read_if_present(path, |path| std::fs::read(path))?.map(decode).transpose()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("the file is damaged")]
    Damaged,
    #[error(
        "the file has format {found} and this ubdiag reads format {known}; use the release that wrote it, or a later one"
    )]
    Version { found: u16, known: u16 },
}
