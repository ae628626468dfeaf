//! Sending an event to the loader, with as little of the stack as unwinding needs.

use core::ptr::from_ref;

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::{bpf_ktime_get_ns, bpf_probe_read_user, bpf_ringbuf_reserve, bpf_ringbuf_submit};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap, RingBuf};

use crate::shared::{Event, MOST_STACK_BYTES, STACK_PAGE_BITS, count};

/// The loader sets the size.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
static COUNTS: Array<u64> = Array::with_max_entries(4, 0);
#[map]
static STACK_TOPS: LruHashMap<u64, u64> = LruHashMap::with_max_entries(16384, 0);

const PAGE: u64 = 1 << STACK_PAGE_BITS;

#[inline(always)]
pub fn is_open() -> bool {
    COUNTS.get(count::GATE).is_some_and(|&gate| gate != 0)
}

#[inline(always)]
pub fn backlog() -> u64 {
    EVENTS.query(BPF_RB_AVAIL_DATA.into())
}

#[inline(always)]
pub fn count(place: u32) {
    if let Some(counter) = COUNTS.get_ptr_mut(place) {
        // SAFETY: a map's value is aligned, and lives as long as the program.
        unsafe { core::intrinsics::atomic_xadd::<u64, u64, { core::intrinsics::AtomicOrdering::Relaxed }>(counter, 1) };
    }
}

/// The loader polls, since a wake-up would cost the target more than the event does.
#[inline(always)]
pub fn send(event: &Event, began_ns: u64, is_urgent: bool) {
    if !send_within::<0>(event, 0, began_ns, is_urgent) {
        count(count::DROPPED);
    }
}

#[inline(always)]
pub fn send_with_stack(event: &Event, began_ns: u64) {
    let sp = event.registers.sp;
    // SAFETY: the value is copied at once.
    let known = unsafe { STACK_TOPS.get(sp >> STACK_PAGE_BITS) }.map(|top| top.wrapping_sub(sp));
    // Until the loader has seen this stack, all that can be read is sent. It is woken to end that soon.
    let (bytes, is_urgent) = match known {
        Some(bytes @ 1..=MOST_STACK_BYTES) => (bytes, false),
        _ => (readable_bytes(sp), known.is_none()),
    };
    // A reservation's size must be a constant.
    let is_sent = match bytes {
        0..=512 => send_within::<512>(event, bytes, began_ns, is_urgent),
        513..=1024 => send_within::<1024>(event, bytes, began_ns, is_urgent),
        1025..=2048 => send_within::<2048>(event, bytes, began_ns, is_urgent),
        2049..=4096 => send_within::<4096>(event, bytes, began_ns, is_urgent),
        4097..=8192 => send_within::<8192>(event, bytes, began_ns, is_urgent),
        8193..=16384 => send_within::<16384>(event, bytes, began_ns, is_urgent),
        16385..=32768 => send_within::<32768>(event, bytes, began_ns, is_urgent),
        _ => send_within::<MOST_STACK_BYTES>(event, bytes, began_ns, is_urgent),
    };
    if !is_sent {
        count(count::DROPPED);
    }
}

/// A read that reaches past the stack's mapping fails as a whole.
#[inline(always)]
fn readable_bytes(sp: u64) -> u64 {
    let (mut end, mut byte) = ((sp | (PAGE - 1)) + 1, 0_u8);
    for _ in 1..MOST_STACK_BYTES / PAGE {
        // SAFETY: the helper checks the address, and writes one byte.
        if unsafe { bpf_probe_read_user((&raw mut byte).cast(), 1, end as *const _) } != 0 {
            break;
        }
        end += PAGE;
    }
    end - sp
}

#[inline(always)]
fn send_within<const ROOM: u64>(event: &Event, stack_bytes: u64, began_ns: u64, is_urgent: bool) -> bool {
    // SAFETY: the reservation holds an event and `ROOM` bytes, and the verifier checks each access to it.
    unsafe {
        let ring = from_ref(&EVENTS).cast_mut().cast();
        let record = bpf_ringbuf_reserve(ring, size_of::<Event>() as u64 + ROOM, 0).cast::<Event>();
        if record.is_null() {
            return false;
        }
        record.write(Event { dropped: COUNTS.get(count::DROPPED).map_or(0, |&dropped| dropped as u16), ..*event });
        // Read back, so that the compiler keeps the bound that the verifier wants to see.
        let bytes = (&raw const stack_bytes).read_volatile().min(ROOM) as u32;
        if ROOM > 0 && bpf_probe_read_user(record.add(1).cast(), bytes, event.registers.sp as *const _) == 0 {
            (*record).stack_bytes = bytes;
        }
        (*record).spent_ns = (bpf_ktime_get_ns() - began_ns) as u32;
        bpf_ringbuf_submit(record.cast(), if is_urgent { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into());
    }
    true
}
