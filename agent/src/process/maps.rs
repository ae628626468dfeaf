//! The lines of `/proc/PID/maps`.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line<'a> {
    pub range: Range<u64>,
    /// Such as `r-xp`.
    pub access: &'a [u8],
    pub offset: u64,
    pub inode: u64,
    /// Without ` (deleted)`.
    pub path: &'a [u8],
}

impl<'a> Line<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), access, offset, _device) = (field()?.split_once('-')?, field()?, field()?, field()?);
        let inode = field()?.parse().ok()?;
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        Some(Self { range: hex(start)?..hex(end)?, access: access.as_bytes(), offset: hex(offset)?, inode, path })
    }

    pub fn all(maps: &'a [u8]) -> impl Iterator<Item = Self> {
        maps.split(|&byte| byte == b'\n').filter_map(Self::parse)
    }

    pub fn is_code(&self) -> bool {
        self.access.contains(&b'x')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_have_spaces_and_any_bytes() {
        let maps = b"1000-3000 r-xp 00002000 fe:00 77     /opt/my app/\xff.so (deleted)\n4000-5000 rw-p 00000000 00:00 0 \nRss: 4 kB\n";
        let lines = Vec::from_iter(Line::all(maps).map(|line| (line.range, line.offset, line.inode, line.path)));
        assert_eq!(lines, [(0x1000..0x3000, 0x2000, 77, &b"/opt/my app/\xff.so"[..]), (0x4000..0x5000, 0, 0, b"")]);
    }
}
