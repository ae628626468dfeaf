//! Loading the kernel programs, and the maps that all their users need.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, Map, MapData, MapError, RingBuf};
use aya::programs::{ProgramError, RawTracePoint};
use aya::{Ebpf, EbpfLoader};
use ubdiag_ebpf::{Event, MOST_STACK_BYTES, STACK_PAGE_BITS, Settings, count};

use crate::stacks::Walk;

pub struct Programs(Ebpf);

pub struct Maps {
    counts: Array<MapData, u64>,
    stack_tops: HashMap<MapData, u64, u64>,
    /// What `stack_tops` has been told, by page.
    known_tops: foldhash::HashMap<u64, u64>,
}

/// Settings in which pids are those of the namespace that `link` names.
pub fn in_namespace(link: &Path) -> std::io::Result<Settings> {
    /// The first namespace has this number on every host.
    const FIRST: u64 = 0xEFFF_FFFC;
    let namespace = std::fs::metadata(link)?;
    Ok(Settings {
        // As the kernel numbers devices inside.
        namespace_device: u64::from(rustix::fs::major(namespace.dev()) << 20 | rustix::fs::minor(namespace.dev())),
        namespace_inode: if namespace.ino() == FIRST { 0 } else { namespace.ino() },
        ..bytemuck::Zeroable::zeroed()
    })
}

/// The event of a record in the ring, and its stack.
pub fn split(record: &[u8]) -> (Event, &[u8]) {
    let (event, stack) = record.split_at(size_of::<Event>());
    let event: Event = bytemuck::pod_read_unaligned(event);
    (event, &stack[..stack.len().min(event.stack_bytes as usize)])
}

impl Programs {
    /// Of the large maps, only those that `uses` names get their full size, since the kernel allocates them at once.
    pub fn load(settings: Settings, ring_bytes: u32, uses: &[&str]) -> Result<(Self, RingBuf<MapData>, Maps)> {
        // Before Linux 5.11, maps count as locked memory.
        let unlimited = rustix::process::Rlimit { current: None, maximum: None };
        let _ = rustix::process::setrlimit(rustix::process::Resource::Memlock, unlimited);
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .map_max_entries("EVENTS", ring_bytes);
        for unused in ["TASKS", "SYSCALLS", "STACK_TOPS"].into_iter().filter(|name| !uses.contains(name)) {
            loader.map_max_entries(unused, 1);
        }
        let mut programs = Self(loader.load(ubdiag_ebpf::object())?);
        let maps = Maps {
            counts: programs.map("COUNTS")?,
            stack_tops: programs.map("STACK_TOPS")?,
            known_tops: Default::default(),
        };
        let ring = programs.map("EVENTS")?;
        Ok((programs, ring, maps))
    }

    /// It must be kept until the programs that use it are loaded.
    pub fn map<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<M> {
        Ok(self.0.take_map(name).context("no such map")?.try_into()?)
    }

    pub fn program<P>(&mut self, name: &str) -> Result<&mut P>
    where
        for<'a> &'a mut P: TryFrom<&'a mut aya::programs::Program, Error = ProgramError>,
    {
        Ok(self.0.program_mut(name).context("no such program")?.try_into()?)
    }

    pub fn trace(&mut self, name: &str, tracepoint: &str) -> Result<()> {
        let program: &mut RawTracePoint = self.program(name)?;
        program.load()?;
        Ok(program.attach(tracepoint).map(drop)?)
    }
}

impl Maps {
    pub fn count(&self, place: u32) -> u64 {
        self.counts.get(&place, 0).unwrap_or(0)
    }

    pub(super) fn set_gate(&mut self, is_open: bool) -> Result<()> {
        Ok(self.counts.set(count::GATE, u64::from(is_open), 0)?)
    }

    /// Copying the stack is most of what an event costs, so later ones copy only as far as unwinding has ever read from
    /// that page. `walk` is `None` for a call inside another, whose stack is not unwound.
    pub fn learn_top(&mut self, event: &Event, walk: Option<Walk>) {
        /// As a top: copy all that can be read.
        const ALL: u64 = 0;
        if self.known_tops.len() >= 8192 {
            self.known_tops.clear();
        }
        let (sp, copied) = (event.registers.sp, u64::from(event.stack_bytes));
        let (page, is_all) = (sp >> STACK_PAGE_BITS, copied > MOST_STACK_BYTES - (1 << STACK_PAGE_BITS));
        let known = self.known_tops.get(&page).copied();
        let top = match walk {
            None => known.or_else(|| self.known_tops.get(&(page + 1)).copied()),
            Some(_) if copied == 0 => Some(ALL),
            Some(Walk { is_cut_short: true, .. }) if known == Some(sp + copied) && !is_all => Some(ALL),
            Some(Walk { is_whole: true, top, .. }) => Some(top).max(known),
            Some(Walk { is_cut_short: true, .. }) => Some(sp + copied).max(known),
            Some(Walk { top, .. }) => Some((top + 4096).min(sp + copied)).max(known),
        };
        if let Some(top) = top.filter(|&top| Some(top) != known) {
            self.known_tops.insert(page, top);
            let _ = self.stack_tops.insert(page, top, 0);
        }
    }
}
