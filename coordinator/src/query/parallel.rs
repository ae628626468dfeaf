//! Shares a query's series among a few threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::QueryError;

const MOST_THREADS: usize = 8;
/// Less work than this, in rows read, is not worth a thread.
const WORK_PER_THREAD: usize = 50_000;

/// The results of all items, in no order. Each thread has a state of its own.
pub fn flat_map<'a, Item: Sync, State, Out: Send>(
    items: &'a [Item],
    work: usize,
    new_state: impl Fn() -> State + Sync,
    map: impl Fn(&mut State, &'a Item) -> Result<Vec<Out>, QueryError> + Sync,
) -> Result<Vec<Out>, QueryError> {
    let next = AtomicUsize::new(0);
    let take_some = || {
        let (mut state, mut results) = (new_state(), Vec::new());
        while let Some(item) = items.get(next.fetch_add(1, Relaxed)) {
            results.extend(map(&mut state, item)?);
        }
        Ok::<_, QueryError>(results)
    };
    let wanted = (1 + work / WORK_PER_THREAD).min(items.len()).min(MOST_THREADS);
    // Asking for the core count reads several files.
    let threads = if wanted > 1 { wanted.min(std::thread::available_parallelism().map_or(1, usize::from)) } else { 1 };
    std::thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(take_some)).collect();
        let mut results = take_some()?;
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(results)
    })
}
