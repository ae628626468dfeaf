//! The `/dev/shm` of each container in which a program uses the SDK.
//!
//! Such a program holds a lock there, on its segment or as a beacon, so `/proc/locks` leads to it. The directory is
//! found inside the container's root, and from then on reached by a descriptor, so no link there leads out.
//! A container's users are its own business: to the agent's limits it is one user, its *account*.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{Gid, Uid};
use ubdiag::layout::control::{ControlPage, Found};
use ubdiag::layout::region::{DIRECTORY, Path, Region, SegmentName};

use super::files;
use crate::process::{Process, find, path_of};

const FIRST_ACCOUNT: u32 = 0xfff0_0000;
const MOST_CONTAINERS: usize = 1024;
const MOST_ENTRIES: usize = 8192;
/// An ended container is held for this many updates, so that its last calls are read.
const GRACE: u8 = 2;

static CONTAINERS: Mutex<BTreeMap<u32, Container>> = Mutex::new(BTreeMap::new());

struct Container {
    directory: File,
    /// A process that has this `/dev/shm`.
    resident: u32,
    updates_since_end: u8,
    /// The uid in each segment's file name, by its id.
    inner_uids: HashMap<u64, u32>,
}

fn containers() -> MutexGuard<'static, BTreeMap<u32, Container>> {
    CONTAINERS.lock()
}

pub fn any() -> bool {
    !containers().is_empty()
}

pub fn is_account(uid: u32) -> bool {
    uid >= FIRST_ACCOUNT && containers().contains_key(&uid)
}

/// Of a container that has ended, or has an agent of its own by now.
pub fn is_past_account(uid: u32) -> bool {
    uid >= FIRST_ACCOUNT && !is_account(uid)
}

/// Memory file systems have the major number 0, and a minor one of 20 bits.
fn account_of(directory: &File) -> Option<u32> {
    let device =
        directory.metadata().ok().map(|metadata| metadata.dev()).filter(|&device| rustix::fs::major(device) == 0)?;
    Some(FIRST_ACCOUNT | rustix::fs::minor(device))
}

/// `None` for a process that shares ours.
fn shm_of(pid: u32) -> Option<(u32, File)> {
    let directory = Process::open(pid).ok()?.directory_in_root(DIRECTORY.as_ref())?;
    // Anything else might hang the agent, as a FUSE mount can.
    let is_tmpfs = rustix::fs::fstatfs(&directory).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC);
    let account = is_tmpfs.then(|| account_of(&directory))??;
    (Some(account) != account_of(&File::open(DIRECTORY).ok()?)).then_some((account, directory))
}

/// Makes the segments of this process's container part of the listings.
pub fn include(region: &Region, pid: u32) {
    let Some((account, directory)) = shm_of(pid).filter(|(_, directory)| !has_agent(directory, region)) else { return };
    let mut containers = containers();
    if containers.len() < MOST_CONTAINERS {
        containers.entry(account).or_insert(Container {
            directory,
            resident: pid,
            updates_since_end: 0,
            inner_uids: HashMap::new(),
        });
    }
}

/// After a restart: the containers that the last agent had, whether or not their programs still run.
pub fn resume(region: &Region) {
    if *region == Region::default() {
        let has_page = |&pid: &u32| {
            shm_of(pid).is_some_and(|(_, directory)| {
                std::fs::symlink_metadata(inside(&directory, &region.agent_page()).as_str()).is_ok()
            })
        };
        find::pids().into_iter().filter(has_page).for_each(|pid| include(region, pid));
    }
}

/// Finds new containers, gives each the agent's page, and lets go of those that have ended.
pub fn update(region: &Region, page: &ControlPage, lock_holders: &HashMap<(u32, u64), u32>) {
    // Agents of other regions share the host with that one, and leave its containers alone.
    if *region != Region::default() {
        return;
    }
    let own = File::open(DIRECTORY).ok().and_then(|directory| account_of(&directory));
    for (&(minor, _), &pid) in lock_holders {
        let account = FIRST_ACCOUNT | minor;
        let is_in_its_shm = || shm_of(pid).is_some_and(|(its, _)| its == account);
        if Some(account) != own && !is_account(account) && is_in_its_shm() {
            include(region, pid);
        }
    }
    let mut all_residents = None;
    containers().retain(|&account, container| {
        if has_agent(&container.directory, region) {
            return false;
        }
        let resident =
            Some(container.resident).filter(|&pid| shm_of(pid).is_some_and(|(its, _)| its == account)).or_else(|| {
                let scan = || {
                    HashMap::<u32, u32>::from_iter(
                        find::pids().into_iter().rev().filter_map(|pid| Some((shm_of(pid)?.0, pid))),
                    )
                };
                all_residents.get_or_insert_with(scan).get(&account).copied()
            });
        match resident {
            Some(pid) => {
                (container.resident, container.updates_since_end) = (pid, 0);
                if let Err(error) = container.publish(region, page) {
                    tracing::debug!("cannot write in the {DIRECTORY} of pid {pid}: {error}");
                }
            }
            None => container.updates_since_end += 1,
        }
        container.updates_since_end <= GRACE
    });
}

fn inside(directory: &File, path: &Path) -> Path {
    Path::format(format_args!("{}{}", path_of(directory).display(), &path.as_str()[DIRECTORY.len()..]))
}

/// An agent in the container has its lock file there, running or not.
fn has_agent(directory: &File, region: &Region) -> bool {
    std::fs::symlink_metadata(inside(directory, &region.agent_lock()).as_str()).is_ok()
}

impl Container {
    fn publish(&self, region: &Region, page: &ControlPage) -> io::Result<()> {
        let (path, directory) = (inside(&self.directory, &region.agent_page()), self.directory.metadata()?);
        if ControlPage::read(&path) == Ok(Found::Page { page: *page, owner: directory.uid() }) {
            return Ok(());
        }
        // Under a user namespace only its own users can create files, and its programs obey its own root, who made
        // the directory. Ids are changed for one thread, which then ends.
        let as_its_root = || {
            if directory.uid() != files::uid() {
                rustix::thread::set_thread_gid(Gid::from_raw(directory.gid()))?;
                rustix::thread::set_thread_uid(Uid::from_raw(directory.uid()))?;
            }
            files::publish_page(region, &path, page, directory.uid(), true)
        };
        std::thread::scope(|scope| {
            std::thread::Builder::new()
                .spawn_scoped(scope, as_its_root)?
                .join()
                .map_err(|_| io::Error::other("it failed"))?
        })
    }
}

/// The containers' segments, each under its container's account.
pub fn segments(region: &Region) -> Vec<SegmentName> {
    let mut found = Vec::new();
    let mut containers = containers();
    containers.retain(|_, container| !has_agent(&container.directory, region));
    for (&account, container) in containers.iter_mut() {
        container.inner_uids.clear();
        for entry in std::fs::read_dir(path_of(&container.directory)).into_iter().flatten().flatten().take(MOST_ENTRIES)
        {
            if let Some((name, "")) = entry.file_name().to_str().and_then(|name| region.parse_segment(name))
                && container.inner_uids.insert(name.id, name.uid).is_none()
            {
                found.push(SegmentName { uid: account, ..name });
            }
        }
    }
    found
}

/// Runs `work` on a segment's path, which for a container's holds only meanwhile.
pub fn with_path<R>(region: &Region, name: SegmentName, work: impl FnOnce(&Path) -> R) -> R {
    let containers = (name.uid >= FIRST_ACCOUNT).then(containers);
    let in_container = containers.as_ref().and_then(|containers| {
        let container = containers.get(&name.uid)?;
        let uid = *container.inner_uids.get(&name.id)?;
        Some(inside(&container.directory, &region.segment(SegmentName { uid, ..name }, "")))
    });
    work(&in_container.unwrap_or_else(|| region.segment(name, "")))
}
