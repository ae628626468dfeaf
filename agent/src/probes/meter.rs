//! The budget for what an observation may cost its target.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::process::Process;

const WINDOW: Duration = Duration::from_secs(1);

pub struct Meter {
    process: Arc<Process>,
    budget: Option<f64>,
    /// When the window began, and the probes' and the target's time by then.
    window: (Instant, u64, Option<Duration>),
}

impl Meter {
    pub fn new(process: Arc<Process>, budget: Option<f64>) -> Self {
        Self { window: (Instant::now(), 0, process.cpu_time()), process, budget }
    }

    /// The budget is a share of each second, or of the target's CPU time in it if that is more. Returns why to stop.
    pub fn check(&mut self, spent_ns: u64) -> Option<String> {
        let (budget, (began, spent_before_ns, cpu_before)) = (self.budget?, self.window);
        let (spent, elapsed) = (Duration::from_nanos(spent_ns - spent_before_ns), began.elapsed());
        let cpu = || self.process.cpu_time().zip(cpu_before).map_or(Duration::ZERO, |(now, before)| now - before);
        if spent.div_duration_f64(elapsed.max(WINDOW)) > budget && spent.div_duration_f64(cpu()) > budget {
            let share = spent.div_duration_f64(elapsed.max(cpu())).min(1.0);
            return Some(format!(
                "the observation stopped early: it was taking {:.0}% of the target's time, and the overhead budget is {}%; to go on, raise --max-overhead",
                share * 100.0,
                (budget * 1e6).round() / 1e4,
            ));
        }
        if elapsed >= WINDOW {
            self.window = (Instant::now(), spent_ns, self.process.cpu_time());
        }
        None
    }
}
