//! Which slot each of the process's points has in its segment. An adopted segment keeps its earlier writers' slots.

use super::attachment::Attachment;
use super::fold::LaneWriter;
use super::registry::{IDS, Registry};
use crate::layout::segment::{Label, Loss, MAX_SLOTS, PointName};
use crate::layout::text::Name;
use crate::sys::memory::MappedBox;

pub struct Slots {
    /// By point id, its slot plus 1.
    by_id: MappedBox<[u16; IDS]>,
    count: u16,
}

impl Slots {
    pub fn inherit(attachment: &Attachment, registry: &mut Registry) -> Option<Self> {
        let mut slots = Self { by_id: MappedBox::zeroed().ok()?, count: 0 };
        let mut unit = attachment.segment.header().last_name.get();
        for _ in 0..MAX_SLOTS {
            let Some(name) = attachment.segment.records().get::<PointName>(unit) else { break };
            let slot = (name.slot.get() % MAX_SLOTS as u32) as u16;
            slots.count = slots.count.max(slot + 1);
            let point = registry.register(Name::load(&name.module), Name::load(&name.point));
            let peer = registry.register_peer(Name::load(&name.peer));
            let id = registry.register_pair(point, peer);
            // A pair that no longer fits has been given the id of another, whose calls must not go under its name.
            let is_its_own = registry.describe(id).is_some_and(|(_, [.., peer])| peer == Name::load(&name.peer));
            if let Some(known) = slots.by_id.get_mut(usize::from(id)).filter(|_| is_its_own) {
                *known = slot + 1;
            }
            attachment.reveal_name(slot, unit);
            unit = name.previous_name.get();
        }
        Some(slots)
    }

    pub fn find_or_publish(&mut self, id: u16, writer: &LaneWriter, registry: &Registry) -> Result<u16, Loss> {
        let ((defined_as, [module, point, peer]), known) =
            registry.describe(id).zip(self.by_id.get_mut(usize::from(id))).ok_or(Loss::TooManyPoints)?;
        if let Some(slot) = known.checked_sub(1) {
            return Ok(slot);
        }
        let (segment, slot) = (&writer.attachment.segment, self.count);
        if usize::from(slot) == MAX_SLOTS {
            return Err(Loss::TooManyPoints);
        }
        let (unit, name) = segment.allocate::<PointName>(writer.lane, Label::Private).ok_or(Loss::NoSpace)?;
        let header = segment.header();
        module.store(&name.module);
        point.store(&name.point);
        peer.store(&name.peer);
        name.slot.set(slot.into());
        name.defined_as.set(defined_as.into());
        name.previous_name.set(header.last_name.get());
        // Linked before it is revealed: if the process dies between the two, the slot is not given out again.
        header.last_name.publish(unit);
        writer.attachment.reveal_name(slot, unit);
        if usize::from(slot) >= MAX_SLOTS / 4 && header.predecessors.get() > 0 {
            // Names of earlier builds must not use up the room of later ones.
            header.full.set(1);
        }
        self.count += 1;
        *known = self.count;
        Ok(slot)
    }
}
