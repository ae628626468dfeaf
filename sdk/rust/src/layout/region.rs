//! The names of a region's files. All of them begin with the region's name.

use std::fmt;

use super::text::Text;

pub const DIRECTORY: &str = "/dev/shm";
pub const DEFAULT_NAME: &str = "ubdiag_shm_default";
/// Ends the name of a file that is still being made.
pub const UNFINISHED: &str = ".new";
const LONGEST_NAME: usize = 160;

/// The full path of one of a region's files.
pub type Path = Text<256>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region(Text<{ LONGEST_NAME + 1 }>);

/// What a segment's file name says: `<region>.seg.<uid>.<program>.<id>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SegmentName {
    pub uid: u32,
    /// A hash of the executable's and the program's names, by which a process finds segments to adopt.
    pub program: u32,
    pub id: u64,
}

impl Region {
    /// Takes `NAME`, `/NAME` or `/dev/shm/NAME`.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let name = text.strip_prefix("/dev/shm/").or(text.strip_prefix('/')).unwrap_or(text);
        if matches!(name, "" | "." | "..") || name.contains(['/', '\0']) {
            Err("expected NAME, /NAME or /dev/shm/NAME")
        } else if name.len() > LONGEST_NAME {
            Err("the name is longer than 160 bytes")
        } else {
            Ok(Self(Text::new(name.as_bytes())))
        }
    }

    pub fn name(&self) -> &str {
        self.0.as_str()
    }

    /// The control page that `ubdiag start` makes.
    pub fn page(&self) -> Path {
        self.path(format_args!(""))
    }

    /// The control page of a user who found [`page`](Self::page) taken by another.
    pub fn user_page(&self, uid: u32) -> Path {
        self.path(format_args!(".{uid}"))
    }

    /// The pages that `ubdiag start` may have made for `uid`, or root for everyone.
    pub fn local_pages(&self, uid: u32) -> impl Iterator<Item = Path> {
        [self.user_page(uid), self.page()].into_iter().chain((uid != 0).then(|| self.user_page(0)))
    }

    pub fn agent_page(&self) -> Path {
        self.path(format_args!(".agent"))
    }

    /// The file that a running agent holds locked.
    pub fn agent_lock(&self) -> Path {
        self.path(format_args!(".agent.lock"))
    }

    /// The path of a segment, or with a `suffix`, of a file that belongs to it.
    pub fn segment(&self, name: SegmentName, suffix: impl fmt::Display) -> Path {
        self.path(format_args!(".seg.{}.{:08x}.{:016x}{suffix}", name.uid, name.program, name.id))
    }

    /// The inverse of [`segment`](Self::segment), for an entry of [`DIRECTORY`].
    pub fn parse_segment<'a>(&self, file_name: &'a str) -> Option<(SegmentName, &'a str)> {
        let (uid, rest) = file_name.strip_prefix(self.name())?.strip_prefix(".seg.")?.split_once('.')?;
        let (program, rest) = rest.split_once('.')?;
        let (id, suffix) = rest.split_at_checked(16)?;
        let name = SegmentName {
            uid: uid.parse().ok()?,
            program: u32::from_str_radix(program, 16).ok()?,
            id: u64::from_str_radix(id, 16).ok()?,
        };
        // Numbers have other spellings, such as "+0". One segment must have one name.
        (self.segment(name, suffix).as_str().get(DIRECTORY.len() + 1..) == Some(file_name)).then_some((name, suffix))
    }

    fn path(&self, suffix: fmt::Arguments) -> Path {
        Path::format(format_args!("{DIRECTORY}/{}{suffix}", self.name()))
    }
}

impl Default for Region {
    fn default() -> Self {
        Self(Text::new(DEFAULT_NAME.as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_spellings_name_one_region() {
        for text in ["bench", "/bench", "/dev/shm/bench"] {
            assert_eq!(Region::parse(text).unwrap().page().as_str(), "/dev/shm/bench");
        }
        for text in ["", "/", "..", "/tmp/bench", "/dev/shm/../etc", &"x".repeat(161)] {
            assert!(Region::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_segment_has_exactly_one_name() {
        let region = Region::parse("r").unwrap();
        let name = SegmentName { uid: 7, program: 0xab, id: 0xcd };
        assert_eq!(region.parse_segment("r.seg.7.000000ab.00000000000000cd.new"), Some((name, ".new")));
        assert_eq!(region.parse_segment("r.seg.+7.000000ab.00000000000000cd"), None);
        assert_eq!(region.parse_segment("r2.seg.7.000000ab.00000000000000cd"), None);
    }
}
