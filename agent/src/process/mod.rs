//! A process that is observed, as `/proc` shows it.

pub mod board;
pub mod cgroup;
pub mod find;
pub mod maps;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::process::maps::Line;
use anyhow::{Result, anyhow};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use ubdiag_protocol::report::{ProcessName, file_name};

/// The kernel cuts a task's name at this length.
const COMM_BYTES: usize = 15;
const EXITED: &str = "it has exited";

pub struct Process {
    pub name: ProcessName,
    /// The main thread, or another if that has exited, since `/proc` then shows nothing under the pid.
    pub tid: u32,
    /// Of that thread. Unlike a path, it cannot come to mean another process.
    directory: OwnedFd,
}

/// The path by which a descriptor of this process can be opened again.
pub fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A file of `/proc` or `/sys`, in as few calls as can be. The kernel makes its contents anew for each, and for
/// `/proc/locks` it holds up every `flock` on the host meanwhile.
fn read_at(directory: impl AsFd, path: &Path) -> io::Result<Vec<u8>> {
    let file = rustix::fs::openat(directory, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let mut bytes = Vec::with_capacity(4096);
    // Through `take`, which spares the calls that ask a file for its length.
    File::from(file).take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn kernel_text(path: impl AsRef<Path>) -> Option<String> {
    String::from_utf8(read_at(rustix::fs::CWD, path.as_ref()).ok()?).ok()
}

/// The first word after `key` in a file of lines such as `VmSwap:  12 kB`.
pub fn value<T: std::str::FromStr>(text: &str, key: &str) -> Option<T> {
    let after_key = |line| str::strip_prefix(line, key).filter(|rest| rest.starts_with([':', ' ']));
    text.lines().find_map(after_key)?[1..].split_whitespace().next()?.parse().ok()
}

impl Process {
    pub fn open(pid: u32) -> Result<Self> {
        let gone = || anyhow!("there is no process with the pid {pid}; it may have exited, so look it up again");
        let named = Self::through(pid, pid).map_err(|_| gone())?;
        let pid = value(&named.text("status").map_err(|_| gone())?, "Tgid").ok_or_else(gone)?;
        let mut threads = [pid]
            .into_iter()
            .chain(std::iter::once_with(|| named.threads()).flatten())
            .filter_map(|tid| Self::through(pid, tid).ok());
        let mut process = threads.find(Self::is_running).ok_or_else(gone)?;
        process.name.program = program_names(process.tid).into_iter().next().unwrap_or_default();
        Ok(process)
    }

    fn through(pid: u32, tid: u32) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = rustix::fs::open(format!("/proc/{tid}"), flags, Mode::empty())?;
        Ok(Self { name: ProcessName { pid, ..ProcessName::default() }, tid, directory })
    }

    pub fn pid(&self) -> u32 {
        self.name.pid
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        path_of(&self.directory).join(name)
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        read_at(&self.directory, name.as_ref())
    }

    pub fn text(&self, name: &str) -> io::Result<String> {
        self.read(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The error says what to do about it.
    pub fn maps(&self) -> Result<Vec<u8>> {
        self.read("maps").map_err(|error| self.explain(&error))
    }

    pub fn explain(&self, error: &io::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::PermissionDenied => {
                anyhow!("permission to read the process is denied; run as its user, as root, or with CAP_SYS_PTRACE")
            }
            _ if !self.is_running() => anyhow!("the process has exited; look up its pid again"),
            _ => anyhow!("cannot read the process: {error}"),
        }
    }

    /// A field of `stat`, by its number in proc(5).
    pub fn stat<T: std::str::FromStr>(&self, number: usize) -> Option<T> {
        self.stats_in("stat", [number]).map(|[value]| value)
    }

    /// Several at once, since the kernel sums over all threads at each reading.
    pub fn stats_in<T: std::str::FromStr, const N: usize>(&self, file: &str, numbers: [usize; N]) -> Option<[T; N]> {
        let text = self.text(file).ok()?;
        let fields = Vec::from_iter(text.rsplit_once(')')?.1.split_whitespace());
        Vec::from_iter(numbers.iter().filter_map(|number| fields.get(number - 3)?.parse().ok())).try_into().ok()
    }

    /// False too if only the thread that it is read through has exited.
    pub fn is_running(&self) -> bool {
        self.stat(3).is_some_and(|state: char| !matches!(state, 'Z' | 'X'))
    }

    /// Why an observation has ended, if it has.
    pub fn end(&self) -> Option<&'static str> {
        let lives_on =
            || self.threads().into_iter().any(|tid| Self::through(0, tid).is_ok_and(|thread| thread.is_running()));
        (!self.is_running()).then(|| match lives_on() {
            true => "its main thread has exited, which ends the observation; attach again to go on",
            false => EXITED,
        })
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        let ticks = self.stats_in::<u64, 2>("stat", [14, 15])?.iter().sum::<u64>();
        Some(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
    }

    /// Unlike [`end`](Self::end), it is `None` while any thread runs.
    pub fn exit(&self) -> Option<String> {
        self.end().filter(|&end| end == EXITED).map(String::from)
    }

    /// Minor and major.
    pub fn page_faults(&self) -> Option<[u64; 2]> {
        self.stats_in("stat", [10, 12])
    }

    /// A thread's time on a CPU and on a run queue, and its turns on a CPU.
    pub fn schedule_of(&self, tid: u32) -> Option<[u64; 3]> {
        Vec::from_iter(self.text(&format!("task/{tid}/schedstat")).ok()?.split_whitespace().flat_map(str::parse))
            .try_into()
            .ok()
    }

    pub fn threads(&self) -> Vec<u32> {
        numbered_entries(&self.path("task"))
    }

    /// The ids that a task has in each pid namespace from ours down to its own.
    fn ids(&self, status: &str, key: &str) -> Option<Vec<u32>> {
        let status = self.text(status).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().flat_map(str::parse).collect())
    }

    /// What the process calls itself, which in a container is not what we call it.
    pub fn inner_pid(&self) -> Option<u32> {
        self.ids("status", "NStgid:")?.pop()
    }

    /// From the threads' own ids to ours. Empty if they are the same.
    pub fn outer_tids(&self) -> HashMap<u32, u32> {
        let is_nested = self.ids("status", "NStgid:").is_some_and(|ids| ids.len() > 1);
        let inner = |tid| Some((self.ids(&format!("task/{tid}/status"), "NSpid:")?.pop()?, tid));
        if is_nested { self.threads().into_iter().filter_map(inner).collect() } else { HashMap::new() }
    }

    /// The very file that is mapped, even if its path now names another.
    pub fn open_mapped(&self, mapping: &Line) -> Option<File> {
        let linked = |name: &str| {
            regular(rustix::fs::open(self.path(name), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?)
        };
        // An overlay may put its layer in the high bits.
        let is_it = |file: &File| file.metadata().is_ok_and(|metadata| metadata.ino() as u32 == mapping.inode as u32);
        linked(&format!("map_files/{:x}-{:x}", mapping.range.start, mapping.range.end))
            .filter(is_it)
            .or_else(|| self.open_in_root(OsStr::from_bytes(mapping.path).as_ref()).filter(is_it))
            .or_else(|| linked("exe").filter(is_it))
    }

    /// No link in a container can lead out of it.
    pub fn open_in_root(&self, path: &Path) -> Option<File> {
        regular(self.find_in_root(path, OFlags::empty())?)
    }

    /// As a path descriptor.
    pub fn directory_in_root(&self, path: &Path) -> Option<File> {
        self.find_in_root(path, OFlags::DIRECTORY).map(File::from)
    }

    fn find_in_root(&self, path: &Path, kind: OFlags) -> Option<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let root = rustix::fs::open(self.path("root"), flags, Mode::empty()).ok()?;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        rustix::fs::openat2(root, path, flags | kind, Mode::empty(), resolve).ok()
    }
}

/// Opens what a path descriptor names, unless it is a device or a pipe.
fn regular(path: OwnedFd) -> Option<File> {
    let is_regular = FileType::from_raw_mode(rustix::fs::fstat(&path).ok()?.st_mode).is_file();
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    is_regular.then(|| rustix::fs::open(path_of(&path), flags, Mode::empty()).ok().map(File::from))?
}

fn numbered_entries(directory: &Path) -> Vec<u32> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The name that the program was started by, and that of its file. Kernel threads have neither.
pub fn program_names(pid: u32) -> Vec<String> {
    let executable = match std::fs::read_link(format!("/proc/{pid}/exe")) {
        Ok(path) => Some(file_name(path.to_string_lossy().trim_end_matches(" (deleted)")).to_owned()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
        Err(_) => return Vec::new(),
    };
    let comm = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    let comm = String::from_utf8_lossy(comm.trim_ascii_end()).into_owned();
    let is_cut = comm.len() == COMM_BYTES && executable.as_ref().is_some_and(|name| name.starts_with(&comm));
    Some(comm).filter(|_| !is_cut).into_iter().chain(executable).collect()
}
