//! Shares a query's work among a few threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::QueryError;

const MOST_THREADS: usize = 8;
/// Less work than this, in rows read, is not worth a thread.
const WORK_PER_THREAD: usize = 25_000;

/// Sums up the parts of one point after another.
pub trait Summing<'a>: Send {
    type Point: Sync + 'a;
    type Part: Sync + 'a;
    type Out: Send;

    fn add(&mut self, point: &'a Self::Point, part: &'a Self::Part) -> Result<(), QueryError>;
    /// Takes over another thread's parts of the same point.
    fn absorb(&mut self, other: Self);
    /// Leaves it ready for the next point.
    fn finish(&mut self, point: &'a Self::Point) -> Result<Vec<Self::Out>, QueryError>;
}

/// The results of all points, in no order. A point is one thread's, unless it is so much of the work that the others
/// would wait for it, as one with a million links is.
pub fn sum_up<'a, S: Summing<'a>>(
    points: &'a [(S::Point, Vec<S::Part>)],
    work_of: impl Fn(&S::Part) -> usize,
    new: impl Fn() -> S + Sync,
) -> Result<Vec<S::Out>, QueryError> {
    let mut points =
        Vec::from_iter(points.iter().map(|(point, parts)| (point, parts, parts.iter().map(&work_of).sum())));
    let total = |points: &[(_, _, usize)]| points.iter().map(|(.., work)| work).sum::<usize>();
    let least_shared = (total(&points) / MOST_THREADS).max(WORK_PER_THREAD);
    let shared = Vec::from_iter(points.extract_if(.., |(.., work)| *work >= least_shared));
    let mut results = flat_map(&points, total(&points), &new, |sum, &(point, parts, _)| {
        parts.iter().try_for_each(|part| sum.add(point, part))?;
        sum.finish(point)
    })?;
    for (point, parts, work) in shared {
        let (mut sum, others) = fold(parts, work, &new, |sum, part| sum.add(point, part))?;
        others.into_iter().for_each(|other| sum.absorb(other));
        results.extend(sum.finish(point)?);
    }
    Ok(results)
}

/// The results of all items, in no order. Each thread has a state of its own.
pub fn flat_map<'a, Item: Sync, State: Send, Out: Send>(
    items: &'a [Item],
    work: usize,
    new_state: impl Fn() -> State + Sync,
    map: impl Fn(&mut State, &'a Item) -> Result<Vec<Out>, QueryError> + Sync,
) -> Result<Vec<Out>, QueryError> {
    let take = |(state, results): &mut (State, Vec<Out>), item| map(state, item).map(|more| results.extend(more));
    let ((_, mut results), others) = fold(items, work, || (new_state(), Vec::new()), take)?;
    results.extend(others.into_iter().flat_map(|(_, more)| more));
    Ok(results)
}

/// Each item is taken once. Returns this thread's state, and those of its helpers.
fn fold<'a, Item: Sync, State: Send>(
    items: &'a [Item],
    work: usize,
    new_state: impl Fn() -> State + Sync,
    take: impl Fn(&mut State, &'a Item) -> Result<(), QueryError> + Sync,
) -> Result<(State, Vec<State>), QueryError> {
    let next = AtomicUsize::new(0);
    let take_some = || {
        let mut state = new_state();
        std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed))).try_for_each(|item| take(&mut state, item))?;
        Ok::<_, QueryError>(state)
    };
    let wanted = (1 + work / WORK_PER_THREAD).min(items.len()).min(MOST_THREADS);
    // Asking for the core count reads several files.
    let threads = if wanted > 1 { wanted.min(std::thread::available_parallelism().map_or(1, usize::from)) } else { 1 };
    std::thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(take_some)).collect();
        let own = take_some()?;
        let others =
            helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        Ok((own, others.collect::<Result<_, _>>()?))
    })
}
