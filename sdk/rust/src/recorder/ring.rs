//! Moving on to the next page of a lane's [`Recorder`].

use super::attachment::Attachment;
use crate::layout::segment::{EVENTS_PER_PAGE, RING_PAGES, Recorder, UNITS_PER_PAGE};

/// Leaves the recorder as it is if it has no ring, and there is no room for one.
pub fn turn_page(attachment: &Attachment, recorder: &Recorder, now: u64) {
    let (count, rings) = (recorder.count.get(), recorder.rings.iter().take_while(|ring| ring.get() != 0).count());
    // Worked out from the count, which is right even if an earlier writer was killed in the middle of a call.
    let locate = |ring: usize| {
        let in_ring = count.wrapping_sub(recorder.ring_starts[ring].get());
        let page = in_ring / EVENTS_PER_PAGE as u64 % u64::from(RING_PAGES[ring]);
        (
            recorder.rings[ring].get().wrapping_add(page * UNITS_PER_PAGE as u64) as u32,
            (in_ring % EVENTS_PER_PAGE as u64) as u32,
        )
    };
    let mut position = rings.checked_sub(1).map(locate);
    if position.is_none_or(|(unit, place)| u64::from(unit) == recorder.rings[rings - 1].get() && place == 0) {
        let wants_more = rings == 0 || attachment.is_brief(now.wrapping_sub(recorder.lap_began.get()));
        if wants_more && let Some(unit) = attachment.segment.allocate_ring(rings) {
            recorder.ring_starts[rings].set(count);
            recorder.rings[rings].publish(unit.into());
            attachment.segment.announce_ring();
            position = Some((unit, 0));
        }
        recorder.lap_began.set(now);
    }
    if let Some((unit, place)) = position {
        recorder.page.set(unit);
        recorder.place.set(place);
    }
}
