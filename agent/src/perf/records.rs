//! The records in a perf ring, for the one layout that we ask for.

use perf_event::SampleFlag;
use ubdiag_ebpf::Registers;

pub const SAMPLE_FIELDS: SampleFlag = SampleFlag::TID
    .union(SampleFlag::TIME)
    .union(SampleFlag::PERIOD)
    .union(SampleFlag::CALLCHAIN)
    .union(SampleFlag::REGS_USER)
    .union(SampleFlag::STACK_USER);
/// The frame pointer, the stack pointer and the program counter; on aarch64 also the link register.
pub const REGISTERS: u64 = if cfg!(target_arch = "x86_64") { 0b111 << 6 } else { 0b1111 << 29 };
/// Entries of a call chain from here up say whose frames follow.
const CONTEXT_MARKS: u64 = -4095_i64 as u64;
const ABI_64: u64 = 2;

#[derive(Debug, PartialEq)]
pub enum Record {
    Sample {
        weight: u64,
        kernel: Vec<u64>,
        user: Option<(Registers, Vec<u8>)>,
    },
    Mapped {
        range: std::ops::Range<u64>,
        offset: u64,
        inode: u64,
        path: Vec<u8>,
    },
    Named {
        name: String,
        is_exec: bool,
    },
    Forked {
        parent_pid: u32,
        parent_tid: u32,
    },
    Exited,
    SwitchedIn,
    SwitchedOut {
        is_preempted: bool,
    },
    Lost(u64),
    /// The kernel has held back samples, as they took too much of its time.
    Throttled,
}

#[derive(Debug, PartialEq)]
pub struct Timed<T> {
    pub time_ns: u64,
    pub pid: u32,
    pub tid: u32,
    pub what: T,
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn word(&mut self) -> Option<u64> {
        Some(u64::from_ne_bytes(self.0.split_off(..8)?.try_into().ok()?))
    }

    fn halves(&mut self) -> Option<[u32; 2]> {
        self.word().map(bytemuck::cast)
    }

    fn text(&self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

/// `None` for a record that is of no use to us, or is damaged.
/// With a fixed `period`, samples lack that field.
pub fn parse(kind: u32, flags: u16, body: &[u8], period: Option<u64>) -> Option<Timed<Record>> {
    const SAMPLE: u32 = 9;
    // Other records end with the thread and the time.
    let (mut fields, mut ids) = match kind {
        SAMPLE => body.split_at_checked(16).map(|(ids, rest)| (Fields(rest), Fields(ids)))?,
        _ => body.split_at_checked(body.len().checked_sub(16)?).map(|(rest, ids)| (Fields(rest), Fields(ids)))?,
    };
    let ([mut pid, mut tid], time_ns, flag) = (ids.halves()?, ids.word()?, |bit: u32| flags >> bit & 1 == 1);
    let what = match kind {
        2 => Record::Lost(fields.word().and(fields.word())?),
        3 => {
            [pid, tid] = fields.halves()?;
            Record::Named { name: String::from_utf8_lossy(fields.text()).into_owned(), is_exec: flag(13) }
        }
        4 | 7 => {
            let ([own_pid, parent_pid], [own_tid, parent_tid]) = (fields.halves()?, fields.halves()?);
            (pid, tid) = (own_pid, own_tid);
            if kind == 4 { Record::Exited } else { Record::Forked { parent_pid, parent_tid } }
        }
        5 => Record::Throttled,
        SAMPLE => sample(fields, period)?,
        10 => {
            let [_ids, start, length, offset, _device, inode, _generation, _access] = [(); 8].map(|()| fields.word());
            Record::Mapped {
                range: start?..start?.checked_add(length?)?,
                offset: offset?,
                inode: inode?,
                path: fields.text().into(),
            }
        }
        13 => Record::Lost(fields.word()?),
        14 | 15 if flag(13) => Record::SwitchedOut { is_preempted: flag(14) },
        14 | 15 => Record::SwitchedIn,
        _ => return None,
    };
    Some(Timed { time_ns, pid, tid, what })
}

fn sample(mut fields: Fields, period: Option<u64>) -> Option<Record> {
    let (weight, frames) = (period.or_else(|| fields.word())?, fields.word()?);
    let mut kernel = (0..frames).map(|_| fields.word()).collect::<Option<Vec<_>>>()?;
    kernel.retain(|&address| address < CONTEXT_MARKS);
    // A kernel thread has no registers, and we cannot unwind a 32-bit program.
    let user = (fields.word()? == ABI_64).then(|| {
        let (fp, lr) = (fields.word()?, if cfg!(target_arch = "aarch64") { fields.word()? } else { 0 });
        let (registers, room) = (Registers { fp, lr, sp: fields.word()?, ip: fields.word()? }, fields.word()?);
        let (stack, filled) = (fields.0.split_off(..room as usize)?, fields.word().unwrap_or(0));
        Some((registers, stack.get(..filled as usize)?.to_vec()))
    });
    Some(Record::Sample { weight, kernel, user: user.flatten() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ubdiag_protocol::fuzzing::config())]

        #[test]
        fn no_record_panics_or_yields_more_than_it_holds(kind in 0..16_u32, flags: u16, words in prop::collection::vec(prop_oneof![0..4_u64, any::<u64>()], 0..24)) {
            if let Some(super::Timed { what: super::Record::Sample { kernel, user, .. }, .. }) = super::parse(kind, flags, bytemuck::cast_slice(&words), None) {
                prop_assert!(kernel.len() * 8 + user.map_or(0, |(_, stack)| stack.len()) <= words.len() * 8);
            }
        }
    }
}
