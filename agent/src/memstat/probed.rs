//! Memstat by uprobes: any process, from the attach on.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use ubdiag_ebpf::{Event, count, site, stack};
use ubdiag_protocol::clock::wall_ns;
use ubdiag_protocol::report::HeapSource;

use super::ledger::{Booking, Entry, Ledger};
use super::{Look, allocator};
use crate::probes::{Consumer, Maps, Options, Probes};
use crate::process::Process;
use crate::stacks::{AddressSpace, Binaries, Binary, Cache, Place};

const SAMPLE_BYTES: u32 = 16 << 10;
/// Between two searches for code that was mapped without the dynamic linker.
const SEARCH_PAUSE: Duration = Duration::from_millis(200);

pub struct Probed {
    pub probes: Probes<Tracker>,
    pub is_go: bool,
}

pub struct Tracker {
    process: Arc<Process>,
    ledger: Ledger,
    binaries: Binaries,
    space: AddressSpace,
    cache: Cache,
    places: Vec<Place>,
    /// Those that have been seen, or that may have been lost in a gap.
    unloads: u64,
    has_gap: bool,
    searched_at: Instant,
}

impl Probed {
    /// An observation with a small budget, or one of many, takes less of the node's memory too.
    pub fn attach(process: &Arc<Process>, sample_bytes: Option<u32>, max_overhead: Option<f64>) -> Result<Self> {
        let (mut binaries, mut space) = (Binaries::default(), AddressSpace::default());
        space.update(process, &mut binaries, &process.maps()?, true);
        let mut mapped = Vec::from_iter(
            space.mappings.iter().map(|mapping| (binaries.list[mapping.binary as usize].clone(), mapping.bias)),
        );
        mapped.dedup_by_key(|(binary, bias)| (Arc::as_ptr(binary), *bias));
        let inode = std::fs::metadata(process.path("exe")).ok().map(|metadata| metadata.ino());
        let is_executable = |binary: &&Binary| {
            binary
                .contents
                .as_ref()
                .and_then(|contents| contents.file.metadata().ok())
                .is_some_and(|metadata| Some(metadata.ino()) == inode)
        };
        let executable = mapped.iter().map(|(binary, _)| &**binary).find(is_executable);
        let probes = allocator::probes(&mapped, executable)?;
        let is_frugal = max_overhead.is_some_and(|share| share < 0.25) || crate::probes::attached() >= 2;
        let options = Options {
            ring_bytes: if is_frugal { 16 << 20 } else { 128 << 20 },
            sample_bytes: sample_bytes.unwrap_or(SAMPLE_BYTES),
            always_samples: sample_bytes.is_some(),
            max_overhead,
        };
        let tracker = Tracker {
            process: process.clone(),
            ledger: Ledger::new(if is_frugal { 1_800_000 } else { 14_000_000 }, options.sample_bytes),
            binaries,
            space,
            cache: Cache::default(),
            places: Vec::new(),
            unloads: 0,
            has_gap: false,
            searched_at: Instant::now() - SEARCH_PAUSE,
        };
        Ok(Self {
            is_go: executable.is_some_and(allocator::is_go),
            probes: Probes::attach(process, &probes, options, tracker)?,
        })
    }

    pub fn look(&self) -> (Look, Vec<Arc<Binary>>, HeapSource) {
        let mut state = self.probes.state();
        let (mut look, ledger) = (state.consumer.ledger.look(), &state.consumer.ledger);
        look.dropped += state.dropped;
        let source = HeapSource::Probes {
            spent_ns: state.spent_ns,
            elapsed_ns: state.elapsed.as_nanos() as u64,
            calls: ledger.calls,
            unknown_frees: ledger.unknown_frees,
        };
        (look, state.consumer.binaries.list.clone(), source)
    }
}

impl Consumer for Tracker {
    fn take(&mut self, event: &Event, stack: &[u8], maps: &mut Maps) {
        let (&Event { tid, address, size, .. }, kind, ip, sp) =
            (event, event.site.kind, event.registers.ip, event.registers.sp);
        if std::mem::take(&mut self.has_gap) {
            self.unloads = maps.count(count::CHANGES);
        }
        match kind {
            site::RETURN | site::NEW_RETURN => self.ledger.leave(tid, sp, kind == site::NEW_RETURN, address, size),
            site::LIBRARIES => self.search(maps),
            site::UNLOAD => self.unloads = maps.count(count::CHANGES).min(self.unloads + 1),
            site::EXEC => {}
            _ if self.ledger.is_inner(tid, ip, sp) && event.stack_bytes > 0 => maps.learn_top(event, None),
            _ if self.ledger.is_inner(tid, ip, sp) => {}
            site::FREE => self.ledger.free(tid, address),
            _ => {
                let booking = self.book(event, stack, maps);
                self.ledger.enter(tid, Entry { kind, ip, sp, old_address: address, size }, booking);
            }
        }
    }

    fn note_gap(&mut self) {
        self.ledger.forget_calls();
        self.has_gap = true;
    }
}

impl Tracker {
    fn book(&mut self, event: &Event, stack: &[u8], maps: &mut Maps) -> Booking {
        self.places.clear();
        if event.stack == stack::PASSED_OVER {
            return Booking::PassedOver;
        } else if event.stack != stack::NONE {
            let mut walk = self.space.unwind(&mut self.cache, event.registers, stack, &mut self.places);
            if walk.is_lost && self.searched_at.elapsed() > SEARCH_PAUSE {
                self.search(maps);
                self.places.clear();
                walk = self.space.unwind(&mut self.cache, event.registers, stack, &mut self.places);
            }
            maps.learn_top(event, Some(walk));
            // The allocator's own frame.
            self.places.drain(..self.places.len().min(1));
        }
        let site = self.ledger.site(event.tid, &mut self.places, wall_ns);
        if event.stack == stack::SAMPLED { Booking::Sampled(site) } else { Booking::Exact(site) }
    }

    /// The mappings are read later than the event was made. If a library has been unloaded since, a new one may lie in
    /// its place, and must not name its code.
    fn search(&mut self, maps: &Maps) {
        self.searched_at = Instant::now();
        if let Some(listed) = self.process.read("maps").ok().filter(|listed| !listed.is_empty()) {
            self.space.update(&self.process, &mut self.binaries, &listed, maps.count(count::CHANGES) == self.unloads);
        }
    }
}
