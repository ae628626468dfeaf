//! Turns blocks, each with its series, into series, each with its part of every block.

use std::collections::BTreeMap;

use ubdiag_protocol::report::Series;

use crate::history::{Block, ReadError, Sections};

pub type Parts<'a, T> = Vec<(&'a T, Sections)>;

/// `merge_under` gives the series that a stored one goes into, if any. It is asked once, however many blocks have that one.
pub fn by_series<T>(
    items: &[T],
    block_of: impl Fn(&T) -> &Block,
    merge_under: impl Fn(Series) -> Option<Series>,
) -> Result<BTreeMap<Series, Parts<'_, T>>, ReadError> {
    let (mut places, mut parts) = (BTreeMap::<Series, usize>::new(), Vec::<Vec<_>>::new());
    let (mut known, mut key, mut buffer) =
        (foldhash::HashMap::<Box<[u8]>, Option<usize>>::default(), Vec::new(), Vec::new());
    for item in items {
        for (names, sections) in block_of(item).directory(&mut buffer)? {
            key.clear();
            // No name has this byte, since it is not UTF-8.
            names.iter().for_each(|name| key.extend([name.as_bytes(), &[0xff]].into_iter().flatten()));
            let place = known.get(&key[..]).copied().unwrap_or_else(|| {
                let place = merge_under(names.into()).map(|series| {
                    *places.entry(series).or_insert_with(|| super::push(&mut parts, Vec::new()) as usize)
                });
                *known.entry(key[..].into()).or_insert(place)
            });
            place.into_iter().for_each(|place| parts[place].push((item, sections)));
        }
    }
    Ok(places.into_iter().map(|(series, place)| (series, std::mem::take(&mut parts[place]))).collect())
}
