//! Short strings that need no heap.

use std::ffi::CStr;
use std::fmt;

use super::Word;

/// Up to `N - 1` bytes, followed by NULs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Text<const N: usize>([u8; N]);

/// The name of a program, module or point.
pub type Name = Text<64>;
/// A [`Name`] in a segment.
pub type SharedName = [Word; 8];

impl<const N: usize> Text<N> {
    pub const EMPTY: Self = Self([0; N]);

    /// Cuts `bytes` to fit, never inside a UTF-8 sequence.
    pub fn new(bytes: &[u8]) -> Self {
        let mut length = bytes.len().min(N - 1);
        while length > N.saturating_sub(4) && bytes.get(length).is_some_and(|byte| byte & 0xc0 == 0x80) {
            length -= 1;
        }
        let mut text = Self::EMPTY;
        text.0[..length].copy_from_slice(&bytes[..length]);
        text
    }

    /// Formats without allocating. What does not fit is left out.
    pub fn format(arguments: fmt::Arguments) -> Self {
        let mut text = Self::EMPTY;
        let _ = std::io::Write::write_fmt(&mut &mut text.0[..N - 1], arguments);
        text
    }

    pub fn padded(self) -> [u8; N] {
        self.0
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.as_c_str().to_bytes()
    }

    /// Empty unless the text is UTF-8.
    pub fn as_str(&self) -> &str {
        self.as_c_str().to_str().unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0[0] == 0
    }
}

impl Name {
    pub fn load(shared: &SharedName) -> Self {
        let mut bytes: [u8; 64] = bytemuck::cast(shared.each_ref().map(Word::get));
        bytes[63] = 0;
        Self(bytes)
    }

    pub fn store(&self, shared: &SharedName) {
        let words: [u64; 8] = bytemuck::cast(self.0);
        shared.iter().zip(words).for_each(|(word, value)| word.set(value));
    }
}

/// FNV-1a over both names. It is part of segments' file names, so it must not change with the compiler.
pub fn hash_pair(first: &Name, second: &Name) -> u32 {
    let bytes = first.as_bytes().iter().chain(&[0]).chain(second.as_bytes());
    bytes.fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_are_cut_between_characters() {
        assert_eq!(Name::new("x".repeat(100).as_bytes()).as_str(), "x".repeat(63));
        assert_eq!(Name::new("é".repeat(40).as_bytes()).as_str(), "é".repeat(31));
        assert_eq!(Name::new("🦀".repeat(40).as_bytes()).as_str(), "🦀".repeat(15));
    }
}
