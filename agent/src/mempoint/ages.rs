//! The ages of the objects that have entered since the attach, by MemPoint's USDT probes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashMap;
use object::read::elf::SectionHeader;
use object::{Object, ObjectSection};
use ubdiag_ebpf::{Event, Site, site};
use ubdiag_protocol::report::Aged;

use crate::probes::{Consumer, Maps, Options, Probe, Probes};
use crate::process::Process;
use crate::stacks::{AddressSpace, Binaries, Binary};

const NT_STAPSDT: u32 = 3;
const MOST_OBJECTS: usize = 1_800_000;
/// A `nop` on x86-64 and on aarch64.
const NOPS: [&[u8]; 2] = [&[0x90], &[0x1f, 0x20, 0x03, 0xd5]];

pub struct Ages(Probes<Objects>);

#[derive(Default)]
struct Objects {
    /// By key, address and order of entry. Of several at one address the oldest is taken to leave, so none seems too old.
    live: BTreeMap<(u64, u64, u64), Instant>,
    entered: u64,
    dropped: u64,
}

impl Ages {
    /// `None` if the process has no MemPoint in it.
    pub fn attach(process: &Arc<Process>, max_overhead: f64) -> Result<Option<Self>> {
        let (mut binaries, mut space, mut probes) = (Binaries::default(), AddressSpace::default(), Vec::new());
        space.update(process, &mut binaries, &process.maps()?, true);
        for mapping in &space.mappings {
            let binary = &binaries.list[mapping.binary as usize];
            let is_here = |(address, _): &(u64, u8)| mapping.range.contains(&address.wrapping_add(mapping.bias));
            probes.extend(points(binary).unwrap_or_default().into_iter().filter(is_here).map(|(address, kind)| {
                Probe {
                    binary: binary.clone(),
                    address,
                    bias: mapping.bias,
                    site: Site { kind, is_stepped: 0 },
                    has_return_probe: false,
                }
            }));
        }
        let options =
            Options { ring_bytes: 4 << 20, sample_bytes: 1, always_samples: false, max_overhead: Some(max_overhead) };
        (!probes.is_empty())
            .then(|| Probes::attach(process, &probes, options, Objects::default()).map(Self))
            .transpose()
    }

    pub fn detach(&mut self) {
        self.0.detach();
    }

    /// An object whose leaving was missed would pass for a leak, so after any loss no age is given.
    pub fn problem(&self) -> Option<String> {
        let state = self.0.state();
        let dropped = state.dropped + state.consumer.dropped;
        state.end.clone().or_else(|| (dropped > 0).then(|| format!("{dropped} events were dropped")))
    }

    /// By key.
    pub fn older_than(&self, age: Duration) -> Option<HashMap<u64, Aged>> {
        self.problem().is_none().then(|| {
            let (mut aged, now) = (HashMap::<u64, Aged>::default(), Instant::now());
            for (&(key, ..), &entered) in
                self.0.state().consumer.live.iter().filter(|&(_, &entered)| now - entered > age)
            {
                let aged = aged.entry(key).or_default();
                *aged = Aged {
                    objects: aged.objects + 1,
                    max_age_ns: aged.max_age_ns.max((now - entered).as_nanos() as u64),
                };
            }
            aged
        })
    }
}

impl Consumer for Objects {
    fn take(&mut self, event: &Event, _: &[u8], _: &mut Maps) {
        let (key, address) = (u64::from(event.size as u32), event.address);
        match event.site.kind {
            site::OBJECT_ENTER if self.live.len() >= MOST_OBJECTS => self.dropped += 1,
            site::OBJECT_ENTER => {
                self.entered += 1;
                self.live.insert((key, address, self.entered), Instant::now());
            }
            site::OBJECT_LEAVE => {
                let oldest =
                    self.live.range((key, address, 0)..=(key, address, u64::MAX)).next().map(|(&object, _)| object);
                oldest.and_then(|oldest| self.live.remove(&oldest));
            }
            _ => {}
        }
    }
}

/// The addresses of `enter` and `leave`.
fn points(binary: &Binary) -> Option<Vec<(u64, u8)>> {
    let elf = binary.elf()?;
    let base = elf.section_by_name(".stapsdt.base").map(|section| section.address());
    let notes = elf.section_by_name(".note.stapsdt")?.elf_section_header().notes(elf.endian(), elf.data()).ok()??;
    let probes = notes.map_while(Result::ok).filter(|note| note.n_type(elf.endian()) == NT_STAPSDT);
    // The linker leaves the notes of code that it has dropped.
    let is_there = |address| binary.code_from(address).is_some_and(|code| NOPS.iter().any(|nop| code.starts_with(nop)));
    Some(probes.filter_map(|note| parse_note(note.desc(), base)).filter(|(address, _)| is_there(*address)).collect())
}

/// A note holds three addresses, and then its provider, name and arguments. `base` is where `.stapsdt.base` now lies.
fn parse_note(note: &[u8], base: Option<u64>) -> Option<(u64, u8)> {
    let (addresses, strings) = note.split_at_checked(24)?;
    let [address, noted_base, _semaphore]: [u64; 3] = bytemuck::pod_read_unaligned(addresses);
    let kind = match Vec::from_iter(strings.split(|&byte| byte == 0))[..] {
        [b"ob_mempoint", b"enter", ..] => site::OBJECT_ENTER,
        [b"ob_mempoint", b"leave", ..] => site::OBJECT_LEAVE,
        _ => return None,
    };
    Some((address.wrapping_add(base.unwrap_or(noted_base)).wrapping_sub(noted_base), kind))
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(ubdiag_protocol::fuzzing::config())]

    #[test]
    fn a_damaged_note_is_skipped_unless_its_names_are_whole(damage in ubdiag_protocol::fuzzing::damage(), base: Option<u64>) {
        let note = [bytemuck::bytes_of(&[0x1100_u64, 0x2000, 0]), b"ob_mempoint\0leave\08@%rdi\0"].concat();
        assert_eq!(parse_note(&note, Some(0x3000)), Some((0x2100, site::OBJECT_LEAVE)));
        let damaged = damage.apply(&note);
        let is_ours = damaged.get(24..).is_some_and(|names| names.starts_with(b"ob_mempoint\0leave"));
        assert!(is_ours || parse_note(&damaged, base).is_none());
    }
}
