//! Columns of integers, each as wide in bytes as its largest value needs. Reading a value is a load and a mask.

use ubdiag_protocol::files::FormatError;

/// Lets the last value be read with a full-width load.
const PADDING: usize = 8;

pub fn encode<const N: usize>(rows: &[[u64; N]], out: &mut Vec<u8>) {
    out.extend((rows.len() as u32).to_le_bytes());
    for column in 0..N {
        let all_bits = rows.iter().fold(0, |bits, row| bits | row[column]);
        let width = (u64::BITS - all_bits.leading_zeros()).div_ceil(8) as usize;
        out.push(width as u8);
        for row in rows.iter().filter(|_| width > 0) {
            out.extend_from_slice(&row[column].to_le_bytes());
            out.truncate(out.len() - (8 - width));
        }
    }
    out.extend([0; PADDING]);
}

pub struct Columns<'a, const N: usize> {
    pub rows: usize,
    pub columns: [Column<'a>; N],
}

#[derive(Clone, Copy, Default)]
pub struct Column<'a> {
    bytes: &'a [u8],
    width: usize,
    mask: u64,
}

impl Column<'_> {
    #[inline(always)]
    pub fn get(&self, row: usize) -> u64 {
        let word = self.bytes.get(row * self.width..).and_then(<[u8]>::first_chunk);
        word.map_or(0, |&word| u64::from_le_bytes(word) & self.mask)
    }
}

impl<'a, const N: usize> Columns<'a, N> {
    /// Also returns what follows the columns.
    pub fn decode(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), FormatError> {
        let (&rows, mut rest) = bytes.split_first_chunk().ok_or(FormatError::Damaged)?;
        let (rows, mut columns) = (u32::from_le_bytes(rows) as usize, [Column::default(); N]);
        for column in &mut columns {
            let (&width, bytes) = rest.split_first().filter(|(width, _)| **width <= 8).ok_or(FormatError::Damaged)?;
            let mask = u64::MAX.checked_shr(64 - 8 * u32::from(width)).unwrap_or(0);
            *column = Column { bytes, width: width.into(), mask };
            rest = bytes.get(rows * column.width..).ok_or(FormatError::Damaged)?;
        }
        Ok((Self { rows, columns }, rest.get(PADDING..).ok_or(FormatError::Damaged)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_every_width_come_back() {
        let rows = [[0, 255, 256, u64::MAX], [0, 1, 1 << 40, 3]];
        let mut bytes = Vec::new();
        encode(&rows, &mut bytes);
        assert_eq!(bytes.len(), 4 + 4 + 2 * (1 + 6 + 8) + PADDING);
        let (decoded, rest) = Columns::<4>::decode(&bytes).unwrap();
        assert_eq!(([0, 1].map(|row| decoded.columns.map(|column| column.get(row))), rest), (rows, &[][..]));
    }

    proptest::proptest! {
        #![proptest_config(ubdiag_protocol::fuzzing::config())]

        #[test]
        fn damaged_columns_are_refused_or_lie_within_their_bytes(damage in ubdiag_protocol::fuzzing::damage()) {
            let mut bytes = Vec::new();
            encode(&[[0, 255, 256], [0, 1, 1 << 40]], &mut bytes);
            let damaged = damage.apply(&bytes);
            if let Ok((columns, _)) = Columns::<3>::decode(&damaged) {
                assert!(columns.columns.iter().map(|column| column.width * columns.rows).sum::<usize>() < damaged.len());
            }
        }
    }
}
