//! What the control pages ask of this process, taken together.

use rustix::io::Result;

use crate::Level;
use crate::layout::control::ControlPage;
use crate::layout::region::Region;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub gate: u8,
    pub perflog: bool,
    pub cores: u32,
    pub epoch: u16,
    pub counter_scale: u64,
}

impl Settings {
    /// `None` if nobody is collecting. Each collector gets at least what it asked for.
    pub fn read(region: &Region, uid: u32) -> Result<Option<Self>> {
        let mut settings = None;
        for path in region.local_pages(uid).chain([region.agent_page()]) {
            let Some(page) = ControlPage::read(&path)?.governing(uid) else { continue };
            let (epoch, counter_scale, cores) = (page.epoch(), page.counter_scale, page.cores);
            let merged = settings.get_or_insert(Self { gate: 0, perflog: false, cores, epoch, counter_scale });
            merged.gate = merged.gate.max(page.gate.clamp(1, Level::Debug as u16) as u8);
            merged.perflog |= page.perflog != 0;
        }
        Ok(settings)
    }
}
