//! From a board's records to a row for each key.

use std::collections::BTreeMap;

use ubdiag::FieldKind;
use ubdiag::layout::Word;
use ubdiag::layout::board::{self, Cell, EXACT_OBJECTS, Fields, Key, Kind, MOST_KEYS, SLACK_BYTES, Snapshot};
use ubdiag::layout::text::{Name, SharedName};
use ubdiag_protocol::report::{Breakdown, FieldRow, KeyRow, Origin, Usage};

#[derive(Default)]
struct Records<'a> {
    cells: Vec<&'a Cell>,
    fields: Option<&'a Fields>,
}

/// Each with its key's id. Keys that nothing has happened to are left out.
pub fn rows(words: &[Word]) -> Vec<(u64, KeyRow)> {
    let mut keys = BTreeMap::<u32, (&Key, Records)>::new();
    for (unit, head, record) in board::records(words) {
        let has_room = keys.len() < MOST_KEYS;
        match keys.get_mut(&head.owner()) {
            Some((_, records)) if head.is(Kind::Cell) => records.cells.extend(Word::view::<Cell>(record)),
            Some((_, records)) if head.is(Kind::Fields) => records.fields = Word::view(record),
            _ if head.is(Kind::Key) && has_room => {
                keys.extend(Word::view(record).map(|key| (unit, (key, Records::default()))))
            }
            _ => {}
        }
    }
    let used = keys.into_values().filter(|(_, records)| !records.cells.is_empty() || records.fields.is_some());
    used.map(|(key, records)| (key.id.get(), row(key, &records))).collect()
}

fn row(key: &Key, Records { cells, fields }: &Records) -> KeyRow {
    let of_cell = |cell: &&Cell| Usage {
        total: cell.total.get(),
        allocs: cell.allocs.get(),
        frees: cell.frees.get(),
        peak: cell.peak.get(),
        sizes: Some((!cell.not_min_size.get(), cell.max_size.get())).filter(|(least, most)| least <= most),
        ..Usage::default()
    };
    let mut usage = Usage::sum(&Vec::from_iter(cells.iter().map(of_cell)));
    let live = cells.iter().fold(key.settled.get(), |live, cell| live.wrapping_add(cell.unsettled.get()));
    usage.current = (live as i64).max(0) as u64;
    usage.peak = usage.peak.max(usage.current);
    usage.first_seen_ns = Some(key.first_seen_ns.get()).filter(|&ns| ns != 0);
    // Each busy thread may have held this much back from the others.
    let busy =
        cells.iter().filter(|cell| cells.len() > 1 && cell.allocs.get() | cell.frees.get() >= EXACT_OBJECTS).count();
    let peak_bound = SLACK_BYTES.saturating_add(usage.sizes.map_or(0, |(_, most)| most)).saturating_mul(busy as u64);
    let text = |name: &SharedName| text(Name::load(name).as_bytes());
    let breakdown = fields.filter(|fields| fields.version.get().is_multiple_of(2)).map(breakdown);
    KeyRow {
        origin: Origin::default(),
        category: text(&key.category),
        key: text(&key.name),
        usage,
        peak_bound,
        aged: None,
        breakdown,
    }
}

fn text(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

fn breakdown(fields: &Fields) -> Breakdown {
    let snapshot: Snapshot = bytemuck::cast(fields.snapshot.each_ref().map(Word::get));
    let fields = snapshot.fields.iter().take(snapshot.field_count.into()).map(|field| FieldRow {
        name: text(&field.name),
        static_size: field.static_size,
        heap_size: field.heap_size,
        is_string: field.kind == FieldKind::String as u8,
    });
    Breakdown { type_name: text(&snapshot.type_name), fields: fields.collect(), padding: snapshot.padding }
}
