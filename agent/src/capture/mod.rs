//! Keeps the last seconds of calls with request ids, and says which requests are worth fetching.
//!
//! Rings wrap in a fraction of a second under load, so while ids appear they are drained 25 times a second. While none
//! do, the thread sleeps until something in `/dev/shm` grows, as a segment does for its first ring.

mod buffer;
mod nominator;

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::inotify;
use tokio::sync::watch;
use ubdiag::layout::region::{DIRECTORY, Region};
use ubdiag_protocol::capture::{BUDGET, Fetch, Fetched, Nominations};
use ubdiag_protocol::clock::{ClusterClock, monotonic_ns};

use self::buffer::Buffer;
use self::nominator::Nominator;
use crate::perfpoint::containers;
use crate::perfpoint::rings::Rings;

const BUSY_ROUND: Duration = Duration::from_millis(40);
const QUIET_ROUND: Duration = Duration::from_millis(100);
/// After this long without an id, the node stops saying that it has some.
const QUIET_AFTER: Duration = Duration::from_secs(10);
/// Other programs may write in `/dev/shm` all the time.
const DISCOVER_AT_MOST_EVERY: Duration = Duration::from_millis(80);
/// A program that may not grow its segment cannot announce its ring.
const DISCOVER_AT_LEAST_EVERY: Duration = Duration::from_secs(5);

pub struct Capture {
    clock: Arc<ClusterClock>,
    buffer: Mutex<Buffer>,
    pub nominations: watch::Sender<Arc<Nominations>>,
    /// How many requests may be nominated each second, as the coordinators last said.
    pub share: AtomicU32,
}

impl Capture {
    /// Its thread ends soon after it is dropped.
    pub fn start(region: Region, clock: Arc<ClusterClock>) -> std::io::Result<Arc<Self>> {
        // The watch comes first, so that no ring is made unnoticed.
        let changes = watch_directory()
            .inspect_err(|error| {
                tracing::warn!("cannot watch {DIRECTORY}, so a program's first requests may be missed: {error}")
            })
            .ok();
        let (rings, buffer) = (Rings::new(region), Mutex::new(Buffer::new(monotonic_ns())));
        let capture = Arc::new(Self {
            clock,
            buffer,
            nominations: watch::Sender::default(),
            share: AtomicU32::new(BUDGET as u32),
        });
        let weak = Arc::downgrade(&capture);
        std::thread::Builder::new().name("capture".into()).spawn(move || run(&weak, rings, changes)).map(|_| capture)
    }

    pub fn fetch(&self, Fetch { ids, since_ns }: &Fetch) -> Fetched {
        let offset_ns = self.offset_ns();
        let mut fetched = self.buffer.lock().fetch(ids, since_ns.saturating_sub_signed(offset_ns));
        let starts = fetched.stages.iter_mut().map(|stage| &mut stage.start_ns);
        starts
            .chain(fetched.blind_ns.iter_mut().flat_map(|(from, to)| [from, to]))
            .for_each(|ns| *ns = ns.saturating_add_signed(offset_ns));
        Fetched { clock_bound_ns: self.clock.read().bound_ns, ..fetched }
    }

    /// From the node's monotonic clock to cluster time.
    fn offset_ns(&self) -> i64 {
        let now_ns = monotonic_ns();
        self.clock.estimate().read(now_ns).cluster_ns.wrapping_sub(now_ns) as i64
    }

    pub fn has_ids(&self) -> bool {
        !self.buffer.lock().is_empty()
    }
}

fn run(capture: &Weak<Capture>, mut rings: Rings, changes: Option<OwnedFd>) {
    let mut nominator = Nominator::default();
    let (mut discovered, mut last_id, mut nominated_in) = (None::<Instant>, None::<Instant>, 0);
    while let Some(capture) = capture.upgrade() {
        // Containers' directories are not watched.
        let has_changes = || changes.as_ref().is_none_or(take_changes) || containers::any();
        let is_due = |age| age >= DISCOVER_AT_MOST_EVERY && (has_changes() || age >= DISCOVER_AT_LEAST_EVERY);
        if discovered.is_none_or(|at| is_due(at.elapsed())) {
            rings.discover();
            discovered = Some(Instant::now());
        }
        let drained = rings.drain();
        let was_quiet = last_id.is_none_or(|at| at.elapsed() > QUIET_AFTER);
        last_id = if drained.is_empty() { last_id } else { Some(Instant::now()) };
        let is_quiet = was_quiet && drained.is_empty();
        drained.iter().for_each(|drained| nominator.observe(drained));
        capture.buffer.lock().extend(drained, monotonic_ns());
        let second = capture.clock.second();
        if std::mem::replace(&mut nominated_in, second) != second && !was_quiet {
            let (mut nominations, offset_ns) =
                (nominator.nominate(capture.share.load(Relaxed) as usize, second), capture.offset_ns());
            for nominee in &mut nominations.nominees {
                (nominee.from_ns, nominee.to_ns) =
                    (nominee.from_ns.saturating_add_signed(offset_ns), nominee.to_ns.saturating_add_signed(offset_ns));
            }
            capture.nominations.send_replace(Arc::new(nominations));
        } else if was_quiet && !is_quiet {
            // So that coordinators know to ask this node too.
            capture.nominations.send_replace(Arc::default());
        }
        drop(capture);
        std::thread::sleep(if is_quiet { QUIET_ROUND } else { BUSY_ROUND });
        if is_quiet && !rings.has_any() && !containers::any() {
            match &changes {
                Some(changes) => drop(rustix::event::poll(
                    &mut [PollFd::new(changes, PollFlags::IN)],
                    Some(&Timespec { tv_sec: 5, tv_nsec: 0 }),
                )),
                None => std::thread::sleep(Duration::from_secs(1)),
            }
        }
    }
}

fn watch_directory() -> std::io::Result<OwnedFd> {
    let changes = inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC)?;
    inotify::add_watch(
        &changes,
        DIRECTORY,
        inotify::WatchFlags::MODIFY | inotify::WatchFlags::MOVED_TO | inotify::WatchFlags::DELETE,
    )?;
    Ok(changes)
}

fn take_changes(changes: &OwnedFd) -> bool {
    (0..64).map_while(|_| rustix::io::read(changes, &mut [0; 4096]).ok()).count() > 0
}
