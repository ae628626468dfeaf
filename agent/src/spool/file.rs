//! The bytes of one spool file: a header, then records. Each record is its length, that length's checksum, the body's
//! checksum and the body. It brings along the names that the file has not had yet.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ubdiag_protocol::batch::{Batch, NameSet, NamesId};
use ubdiag_protocol::codec;
use ubdiag_protocol::files::{Format, FormatError};

use super::Sealed;
use crate::perfpoint::ledger::Origins;

const FORMAT: Format = Format { magic: *b"ubdiagSP", version: 2 };

pub fn encode(sealed: &Sealed, known_names: &mut HashSet<NamesId>, is_first: bool) -> Vec<u8> {
    let used_names = sealed.batch.parts.iter().map(|part| part.names).zip(&sealed.names);
    let new_names: Vec<_> = used_names.filter(|(id, _)| known_names.insert(*id)).collect();
    let body = codec::encode(&(new_names, &sealed.batch, &sealed.origins));
    let length = (body.len() as u32).to_le_bytes();
    let header = if is_first { FORMAT.header() } else { Vec::new() };
    [&header[..], &length, &crc32fast::hash(&length).to_le_bytes(), &crc32fast::hash(&body).to_le_bytes(), &body]
        .concat()
}

/// The batches up to the first damage. A record that merely stops short is none: its writer was killed before it
/// could be sent.
pub fn read(bytes: &[u8]) -> (Vec<Sealed>, Result<(), FormatError>) {
    let mut batches = Vec::new();
    let outcome = if FORMAT.header().starts_with(bytes) { Ok(()) } else { read_into(bytes, &mut batches) };
    (batches, outcome)
}

fn read_into(bytes: &[u8], batches: &mut Vec<Sealed>) -> Result<(), FormatError> {
    let (mut rest, mut names) = (FORMAT.check(bytes)?, HashMap::new());
    while let Some((prefix, after_prefix)) = rest.split_first_chunk::<12>() {
        let [length, length_sum, body_sum] = bytemuck::cast::<_, [[u8; 4]; 3]>(*prefix);
        if crc32fast::hash(&length).to_le_bytes() != length_sum {
            return Err(FormatError::Damaged);
        }
        let Some((body, after_body)) = after_prefix.split_at_checked(u32::from_le_bytes(length) as usize) else {
            break;
        };
        let record = (crc32fast::hash(body).to_le_bytes() == body_sum).then(|| codec::decode(body).ok()).flatten();
        let (new_names, batch, origins): (Vec<(NamesId, Arc<NameSet>)>, Batch, Origins) =
            record.ok_or(FormatError::Damaged)?;
        names.extend(new_names);
        let names = batch.parts.iter().map(|part| names.get(&part.names).cloned()).collect::<Option<_>>();
        batches.push(Sealed { batch, names: names.ok_or(FormatError::Damaged)?, origins });
        rest = after_body;
    }
    Ok(())
}
