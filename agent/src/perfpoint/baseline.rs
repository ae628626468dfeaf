//! What a segment held when a local view began. Counters only grow, so `start` and `clear` store this and change
//! nothing that the agent reads.
//!
//! Each segment has its own file, which belongs to the segment's owner: it is as private as the counters themselves.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};
use ubdiag::layout::control::ControlPage;
use ubdiag::layout::region::{Path, Region, SegmentName};
use ubdiag_protocol::codec;
use ubdiag_protocol::files::Format;
use ubdiag_protocol::summary::{Counts, Stats};

use super::files;
use super::snapshot::Snapshot;

const FORMAT: Format = Format { magic: *b"ubdiagBL", version: 1 };
const MAX_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct Baseline {
    wall_ns: u64,
    lost: [u64; 2],
    /// For each slot a length and its bytes, so that no more are unpacked than the segment has.
    #[serde(with = "serde_bytes")]
    points: Vec<u8>,
}

type PointBaseline = (Stats, BTreeMap<u16, Counts>);

pub fn path(region: &Region, name: SegmentName, page: &ControlPage) -> Path {
    region.segment(name, format_args!(".{:016x}", page.view))
}

impl Baseline {
    pub fn save(region: &Region, name: SegmentName, page: &ControlPage, snapshot: &Snapshot) -> io::Result<()> {
        let mut points = Vec::new();
        for point in &snapshot.points {
            let cores: BTreeMap<_, _> = point.cores.iter().map(|(&cpu, core)| (cpu, core.counts)).collect();
            let encoded = codec::encode(&(&point.stats, cores));
            points.extend((encoded.len() as u32).to_le_bytes().into_iter().chain(encoded));
        }
        let baseline = Self { wall_ns: ubdiag_protocol::clock::wall_ns(), lost: snapshot.lost, points };
        files::publish(region, &path(region, name, page), &FORMAT.encode(&baseline), name.uid, 0o600, true)
    }

    /// `None` for a segment that is younger than the view.
    pub fn load(region: &Region, name: SegmentName, page: &ControlPage) -> io::Result<Option<Self>> {
        let path = path(region, name, page);
        // Anyone can make a file of this name, but only one of the owner's counts.
        if !std::fs::symlink_metadata(path.as_str()).is_ok_and(|metadata| metadata.uid() == name.uid) {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        files::open_regular(&path, rustix::fs::OFlags::RDONLY)?.0.take(MAX_BYTES).read_to_end(&mut bytes)?;
        FORMAT.decode(&bytes).map(Some).map_err(|_| damaged())
    }

    /// Leaves in `snapshot` what has happened in the view of `page`.
    pub fn subtract_from(&self, snapshot: &mut Snapshot, page: &ControlPage) -> io::Result<()> {
        snapshot.lost = std::array::from_fn(|cause| snapshot.lost[cause].saturating_sub(self.lost[cause]));
        let mut rest = &self.points[..];
        for point in &mut snapshot.points {
            let Some((&header, after_header)) = rest.split_first_chunk() else { break };
            let length = u32::from_le_bytes(header) as usize;
            let (encoded, after) = after_header.split_at_checked(length).ok_or_else(damaged)?;
            rest = after;
            let (stats, cores): PointBaseline = codec::decode(encoded).map_err(|_| damaged())?;
            point.stats.subtract(&stats);
            for (cpu, counts) in cores {
                point.cores.entry(cpu).and_modify(|core| core.counts.subtract(&counts));
            }
            point.log.retain(|call| call.tag.epoch() == page.epoch() || call.wall_ns > self.wall_ns);
        }
        Ok(())
    }
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "its baseline is damaged; 'ubdiag clear' takes a new one")
}
