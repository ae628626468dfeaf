//! What the fields of one object take.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use bytemuck::Zeroable;

use crate::layout::board::{FieldSnapshot, Snapshot};
use crate::layout::text::Text;
use crate::sys::usdt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum FieldKind {
    Plain,
    Container,
    String,
}

#[derive(Clone, Copy, Debug)]
pub struct Field {
    name: Text<16>,
    static_size: u64,
    heap_size: u64,
    kind: FieldKind,
}

impl Field {
    /// The name is cut at 15 bytes.
    pub fn new(name: impl AsRef<[u8]>, static_size: u64, heap_size: u64, kind: FieldKind) -> Self {
        Self { name: Text::new(name.as_ref()), static_size, heap_size, kind }
    }

    pub fn plain<T>(name: &str, _: &T) -> Self {
        Self::new(name, size_of::<T>() as u64, 0, FieldKind::Plain)
    }

    pub fn vec<T>(name: &str, vec: &Vec<T>) -> Self {
        Self::new(name, size_of_val(vec) as u64, (vec.capacity() * size_of::<T>()) as u64, FieldKind::Container)
    }

    pub fn string(name: &str, string: &String) -> Self {
        Self::new(name, size_of_val(string) as u64, string.capacity() as u64, FieldKind::Container)
    }
}

pub fn publish(key: u32, type_name: &[u8], size: u64, fields: impl Iterator<Item = Field>) {
    let narrow = |bytes: u64| u32::try_from(bytes).unwrap_or(u32::MAX);
    let mut snapshot = Snapshot { type_name: Text::new(type_name).padded(), ..Snapshot::zeroed() };
    for (place, field) in snapshot.fields.iter_mut().zip(fields) {
        let (static_size, heap_size) = (narrow(field.static_size), narrow(field.heap_size));
        *place =
            FieldSnapshot { name: field.name.padded(), static_size, heap_size, kind: field.kind as u8, spare: [0; 3] };
        snapshot.field_count += 1;
        snapshot.static_total = snapshot.static_total.saturating_add(static_size);
        snapshot.heap_total = snapshot.heap_total.saturating_add(heap_size);
    }
    snapshot.padding = narrow(size).saturating_sub(snapshot.static_total);
    usdt::struct_snapshot(key, bytemuck::bytes_of(&snapshot));
    super::lanes::with_fields(key, |record| {
        record.version.add(1);
        fence(Release);
        let words: [u64; size_of::<Snapshot>() / 8] = bytemuck::cast(snapshot);
        record.snapshot.iter().zip(words).for_each(|(word, value)| word.set(value));
        record.version.publish(record.version.get() + 1);
    });
}
