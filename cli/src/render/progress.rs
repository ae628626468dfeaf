//! One line on a terminal's standard error, while something takes long. It is gone afterwards.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::terminal::can_redraw;

const DELAY: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);
const BAR: usize = 20;

/// Only the outermost of nested waits has the line.
static IS_TAKEN: AtomicBool = AtomicBool::new(false);
static IS_DRAWN: AtomicBool = AtomicBool::new(false);

struct Turn;

impl Drop for Turn {
    fn drop(&mut self) {
        erase();
        IS_TAKEN.store(false, Relaxed);
    }
}

pub(super) fn erase() {
    if IS_DRAWN.swap(false, Relaxed) {
        let _ = std::io::stderr().write_all(b"\r\x1b[K");
    }
}

/// `describe` is given the time that has passed.
pub async fn during<T>(describe: impl Fn(Duration) -> String, work: impl Future<Output = T>) -> T {
    let stderr = std::io::stderr();
    if super::is_captured() || super::IS_QUIET.load(Relaxed) || !can_redraw(&stderr) || IS_TAKEN.swap(true, Relaxed) {
        return work.await;
    }
    let (_turn, began) = (Turn, Instant::now());
    let drawing = async {
        tokio::time::sleep(DELAY).await;
        loop {
            // A job in the background would write over the prompt.
            if rustix::termios::tcgetpgrp(&stderr) == Ok(rustix::process::getpgrp()) {
                IS_DRAWN.store(true, Relaxed);
                let _ = (&stderr).write_all(format!("\r{}\x1b[K", describe(began.elapsed())).as_bytes());
            }
            tokio::time::sleep(TICK).await;
        }
    };
    tokio::select! {
        done = work => done,
        never = drawing => never,
    }
}

pub fn bar(label: &str, done: u64, total: u64, unit: &str) -> String {
    let (done, filled) = (done.min(total), (done.min(total) * BAR as u64 / total.max(1)) as usize);
    format!("{label} [{:<BAR$}] {done} of {total} {unit}", "#".repeat(filled))
}

pub fn timed(label: &str, length: Option<Duration>) -> impl Fn(Duration) -> String {
    move |elapsed| match length {
        Some(length) => bar(label, elapsed.as_secs(), length.as_secs_f64().ceil() as u64, "s"),
        None => format!("{label}: {} s", elapsed.as_secs()),
    }
}

pub async fn wait(label: &str, length: Duration) {
    during(timed(label, Some(length)), tokio::time::sleep(length)).await;
}
