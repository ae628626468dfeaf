//! Memstat from the board of the heap sampler: from the start of the process, and at no cost to it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::process::maps::Line;
use foldhash::HashMap;
use ubdiag::layout::Word;
use ubdiag::layout::board::{self, COUNT_SCALE, Change, Frame, Image, Kind, MOST_FRAMES, Sampler, VARIANCE_SCALE};
use ubdiag_protocol::report::{HeapSource, Usage};

use super::{Look, Site};
use crate::process::Process;
use crate::process::board::Board;
use crate::stacks::{Binaries, Binary, Place, hex};

pub struct Sampled {
    pub board: Board,
    binaries: Binaries,
    /// By unit.
    images: HashMap<u32, u32>,
    stacks: Vec<Arc<[Place]>>,
    changes_read: u64,
}

impl Sampled {
    pub fn new(board: Board) -> Self {
        Self { board, binaries: Binaries::default(), images: HashMap::default(), stacks: Vec::new(), changes_read: 0 }
    }

    pub fn look(&mut self, process: &Process) -> io::Result<(Look, Vec<Arc<Binary>>, HeapSource)> {
        let (words, dropped) = self.board.read()?;
        let sampler: &Sampler = board::records(words)
            .next()
            .and_then(|(_, _, record)| Word::view(record))
            .ok_or(io::ErrorKind::InvalidData)?;
        let (mut look, mut places_by_unit, mut maps) = (Look { dropped, ..Look::default() }, HashMap::default(), None);
        for (unit, head, record) in board::records(words) {
            if let Some(image) = Word::view(record).filter(|_| head.is(Kind::Image) && !self.images.contains_key(&unit))
            {
                let maps = maps.get_or_insert_with(|| process.read("maps").unwrap_or_default());
                self.images.insert(unit, open(image, process, maps, &mut self.binaries));
            } else if let Some(site) = Word::view::<board::Site>(record).filter(|_| head.is(Kind::Site)) {
                if self.stacks.len() == look.sites.len() {
                    let frames =
                        record[size_of::<board::Site>() / 8..].iter().take(MOST_FRAMES.min(site.frames.get() as usize));
                    let binary = |frame: Frame| self.images.get(&frame.image()).copied().unwrap_or(Binaries::UNKNOWN);
                    let place = |frame: Frame| Place { binary: binary(frame), address: frame.address() };
                    self.stacks.push(frames.map(|word| place(Frame(word.get()))).collect());
                }
                places_by_unit.insert(unit, look.sites.len() as u32);
                look.sites.push(read_site(site, self.stacks[look.sites.len()].clone()));
            }
        }
        let (written, ring) = (sampler.changes_written.get(), sampler.changes.len() as u64);
        let first = written.saturating_sub(ring).max(self.changes_read.min(written));
        look.has_gap = first != std::mem::replace(&mut self.changes_read, written);
        let changes = (first..written).map(|number| Change(sampler.changes[(number % ring) as usize].get()));
        look.changes =
            changes.filter_map(|change| Some((*places_by_unit.get(&change.site())?, change.live_bytes()))).collect();
        look.places = sampler.places.iter().map(Word::get).filter(|&address| address != 0).collect();
        let sample_bytes = sampler.sample_bytes.get();
        look.sample_bytes = (sample_bytes > 1).then_some(sample_bytes);
        Ok((look, self.binaries.list.clone(), HeapSource::Sampler { sample_bytes }))
    }
}

fn read_site(site: &board::Site, stack: Arc<[Place]>) -> Site {
    let (counts, blocks) = (&site.counts, |word: &Word| word.get().saturating_add(COUNT_SCALE / 2) / COUNT_SCALE);
    let usage = Usage {
        current: counts.live_bytes.get().min(counts.total_bytes.get()),
        total: counts.total_bytes.get(),
        allocs: blocks(&counts.allocs),
        frees: blocks(&counts.frees).min(blocks(&counts.allocs)),
        peak: counts.peak.get(),
        sizes: Some((!counts.not_min_size.get(), counts.max_size.get())).filter(|(least, most)| least <= most),
        first_seen_ns: Some(site.first_seen_ns.get()),
    };
    Site { tid: site.tid.get() as u32, stack, usage, variance: counts.live_variance.get() as f64 * VARIANCE_SCALE }
}

/// The image may have been unloaded, and its file replaced. Then only its build id can vouch for a file.
fn open(image: &Image, process: &Process, maps: &[u8], binaries: &mut Binaries) -> u32 {
    let bytes = |words: &[Word]| Vec::from_iter(words.iter().flat_map(|word| word.get().to_ne_bytes()));
    let (mut build_id, mut path) = (bytes(&image.build_id), bytes(&image.path));
    build_id.truncate(image.build_id_length.get() as usize);
    path.truncate(path.iter().position(|&byte| byte == 0).unwrap_or(usize::MAX));
    let is_it = |file: &File| {
        let mut start = [0; board::FINGERPRINTED as usize];
        file.read_exact_at(&mut start, 0).is_ok() && board::fingerprint(&start) == image.fingerprint.get()
    };
    let line = Line::all(maps).find(|line| line.range.start == image.header.get());
    let mapped = line.and_then(|line| Some((process.open_mapped(&line).filter(is_it)?, line.path)));
    let by_path = || {
        let whole = std::fs::read_link(process.path("cwd")).unwrap_or_default().join(OsStr::from_bytes(&path));
        process.open_in_root(&whole).filter(|_| !build_id.is_empty())
    };
    let (file, path) = mapped.map_or_else(|| (by_path(), &path[..]), |(file, path)| (Some(file), path));
    binaries.of_file(process, &String::from_utf8_lossy(path), file, &hex(&build_id))
}
