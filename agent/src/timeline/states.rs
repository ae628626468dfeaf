//! Each thread's state over time, and its waits.
//!
//! A thread runs until it stops. If it was not preempted it is then blocked, until it is woken; and from then it is
//! runnable until it runs. A wake-up may come just before the stop that it ends, on another CPU.

use foldhash::HashMap;
use ubdiag_protocol::report::{Demand, ThreadRow, ThreadState};

use crate::perf::recorder::Present;
use crate::perf::{Happening, StackId, Timed, Woke};

/// Of those that have exited, further ones are summed up as thread 0.
const MOST_THREADS: usize = 20_000;
const MOST_UNKNOWN_TASKS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Waited {
    pub tid: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub began_earlier: bool,
    pub is_over: bool,
    pub stack: Option<StackId>,
    pub woke: Option<Woke>,
}

pub trait Sink {
    fn wait(&mut self, wait: Waited);
    fn interval(&mut self, _tid: u32, _time_ns: std::ops::Range<u64>, _: ThreadState) {}
}

struct Thread {
    row: ThreadRow,
    state: ThreadState,
    since_ns: u64,
    /// No switch of it has been seen, so its state is as `/proc` had it.
    is_assumed: bool,
    stack: Option<StackId>,
    is_woken_already: bool,
    /// It ended before the thread's task was known, so its waker may yet be found.
    unexplained: Option<Waited>,
    is_known: bool,
}

#[derive(Default)]
pub struct States {
    threads: HashMap<u32, Thread>,
    exited: Vec<ThreadRow>,
    tasks: HashMap<u64, u32>,
    /// The first wake-up of each task that is not known yet.
    woken_tasks: HashMap<u64, (u64, Woke)>,
    demand: Demand,
    /// How many threads want a CPU, since when, and the integral of that number until then.
    wanting: (u32, u64, u128),
}

impl Thread {
    fn new(pid: u32, tid: u32, name: String, since_ns: u64) -> Self {
        let row = ThreadRow { pid, tid, name, ..ThreadRow::default() };
        Self {
            row,
            state: ThreadState::Blocked,
            since_ns,
            is_assumed: false,
            stack: None,
            is_woken_already: false,
            unexplained: None,
            is_known: false,
        }
    }

    fn wait(&self, end_ns: u64, is_over: bool, woke: Option<Woke>) -> Waited {
        Waited {
            tid: self.row.tid,
            start_ns: self.since_ns,
            end_ns,
            began_earlier: self.is_assumed,
            is_over,
            stack: self.stack,
            woke,
        }
    }
}

impl States {
    pub fn new(cores: u32) -> Self {
        Self { demand: Demand { cores, ..Demand::default() }, ..Self::default() }
    }

    pub fn name_of(&self, tid: u32) -> Option<&str> {
        let exited = || self.exited.iter().rfind(|row| row.tid == tid);
        self.threads.get(&tid).map(|thread| &thread.row).or_else(exited).map(|row| row.name.as_str())
    }

    pub fn meet(&mut self, Present { pid, tid, name, is_runnable, stack }: Present) {
        let state = if is_runnable { ThreadState::Running } else { ThreadState::Blocked };
        self.threads.insert(tid, Thread { state, is_assumed: true, stack, ..Thread::new(pid, tid, name, 0) });
        self.count_wanting(0, is_runnable.into());
    }

    pub fn take(&mut self, Timed { time_ns, pid, tid, what }: Timed<Happening>, sink: &mut impl Sink) {
        match (what, self.threads.get_mut(&tid)) {
            (Happening::Woken(task, woke), _) => self.wake(task, woke, time_ns, sink),
            (Happening::Born { parent_tid }, None) => {
                let name = self.name_of(parent_tid).unwrap_or_default().to_owned();
                self.threads.insert(tid, Thread::new(pid, tid, name, time_ns));
                self.enter(tid, ThreadState::Woken, time_ns, sink);
            }
            (Happening::Named(name), Some(thread)) => thread.row.name = name,
            (Happening::Blocks(stack), Some(thread)) => thread.stack = Some(stack),
            (Happening::Is(task), Some(thread)) => {
                thread.is_known = true;
                self.tasks.insert(task, tid);
                let found = self.woken_tasks.remove(&task);
                thread.unexplained.take().into_iter().for_each(|wait| {
                    let woke = found
                        .clone()
                        .filter(|(woken_ns, _)| (wait.start_ns..=wait.end_ns).contains(woken_ns))
                        .map(|(_, woke)| woke);
                    sink.wait(Waited { woke, ..wait });
                });
            }
            (Happening::Ran, Some(thread)) => {
                if thread.state == ThreadState::Blocked {
                    let wait = thread.wait(time_ns, true, None);
                    let ready = if thread.is_known { Some(wait) } else { thread.unexplained.replace(wait) };
                    ready.into_iter().for_each(|wait| sink.wait(wait));
                } else if thread.is_assumed && thread.state == ThreadState::Running {
                    thread.state = ThreadState::Preempted;
                }
                (thread.stack, thread.is_woken_already) = (None, false);
                self.enter(tid, ThreadState::Running, time_ns, sink);
            }
            (Happening::Stopped { is_preempted }, Some(thread)) => {
                *if is_preempted {
                    &mut thread.row.involuntary_switches
                } else {
                    &mut thread.row.voluntary_switches
                } += 1;
                let state = match std::mem::take(&mut thread.is_woken_already) {
                    _ if is_preempted => ThreadState::Preempted,
                    true => ThreadState::Woken,
                    false => ThreadState::Blocked,
                };
                self.enter(tid, state, time_ns, sink);
            }
            (Happening::Exited, Some(_)) => {
                self.enter(tid, ThreadState::Blocked, time_ns, sink);
                self.retire(tid, sink);
            }
            _ => {}
        }
    }

    fn wake(&mut self, task: u64, woke: Woke, time_ns: u64, sink: &mut impl Sink) {
        match self.tasks.get(&task).and_then(|tid| self.threads.get_mut(tid)) {
            Some(thread) if thread.state == ThreadState::Blocked => {
                sink.wait(thread.wait(time_ns, true, Some(woke)));
                let tid = thread.row.tid;
                self.enter(tid, ThreadState::Woken, time_ns, sink);
            }
            // Only if it is on its way out. Otherwise it simply does not block.
            Some(thread) => thread.is_woken_already = thread.state == ThreadState::Running && thread.stack.is_some(),
            None => {
                if self.woken_tasks.len() >= MOST_UNKNOWN_TASKS {
                    self.woken_tasks.clear();
                }
                self.woken_tasks.insert(task, (time_ns, woke));
            }
        }
    }

    fn enter(&mut self, tid: u32, state: ThreadState, time_ns: u64, sink: &mut impl Sink) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let (left, time_ns) = (std::mem::replace(&mut thread.state, state), time_ns.max(thread.since_ns));
        let time = std::mem::replace(&mut thread.since_ns, time_ns)..time_ns;
        thread.row.ns[left as usize] += time.end - time.start;
        thread.is_assumed = false;
        if !time.is_empty() {
            sink.interval(tid, time, left);
        }
        self.count_wanting(time_ns, i32::from(left == ThreadState::Blocked) - i32::from(state == ThreadState::Blocked));
    }

    fn count_wanting(&mut self, time_ns: u64, change: i32) {
        let (count, since_ns, integral) = self.wanting;
        let passed_ns = time_ns.saturating_sub(since_ns);
        self.demand.beyond_cores_ns += if count > self.demand.cores { passed_ns } else { 0 };
        self.wanting = (
            count.saturating_add_signed(change),
            since_ns + passed_ns,
            integral + u128::from(count) * u128::from(passed_ns),
        );
        self.demand.most = self.demand.most.max(self.wanting.0);
    }

    fn retire(&mut self, tid: u32, sink: &mut impl Sink) {
        let Some(Thread { row, unexplained, .. }) = self.threads.remove(&tid) else { return };
        unexplained.into_iter().for_each(|wait| sink.wait(wait));
        if self.tasks.len() > 2 * self.threads.len() + 1024 {
            self.tasks.retain(|_, tid| self.threads.contains_key(tid));
        }
        match self.exited.get_mut(MOST_THREADS) {
            Some(rest) => {
                rest.ns.iter_mut().zip(row.ns).for_each(|(sum, ns)| *sum += ns);
                (rest.tid, rest.name) = (0, "(other)".into());
                rest.voluntary_switches += row.voluntary_switches;
                rest.involuntary_switches += row.involuntary_switches;
            }
            None => self.exited.push(row),
        }
    }

    /// Ends all states and waits.
    pub fn finish(&mut self, end_ns: u64, sink: &mut impl Sink) {
        for tid in Vec::from_iter(self.threads.keys().copied()) {
            let thread = &self.threads[&tid];
            if thread.state == ThreadState::Blocked && thread.since_ns < end_ns {
                sink.wait(thread.wait(end_ns, false, None));
            }
            self.enter(tid, ThreadState::Blocked, end_ns, sink);
            self.retire(tid, sink);
        }
        self.demand.mean = self.wanting.2 as f64 / end_ns.max(1) as f64;
    }

    /// Once it is finished.
    pub fn summary(&self) -> (&[ThreadRow], Demand) {
        (&self.exited, self.demand)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Sink for Vec<Waited> {
        fn wait(&mut self, wait: Waited) {
            self.push(wait);
        }
    }

    type Waits = Vec<(u64, u64, Option<Woke>)>;

    fn play(is_runnable: bool, happenings: Vec<(u64, Happening)>) -> ([u64; 4], Waits) {
        let (mut states, mut waits) = (States::new(1), Vec::new());
        states.meet(Present { pid: 1, tid: 1, name: String::new(), is_runnable, stack: None });
        happenings
            .into_iter()
            .for_each(|(time_ns, what)| states.take(Timed { time_ns, pid: 1, tid: 1, what }, &mut waits));
        states.finish(100, &mut waits);
        (states.summary().0[0].ns, waits.into_iter().map(|wait| (wait.start_ns, wait.end_ns, wait.woke)).collect())
    }

    const BLOCKS: Happening = Happening::Stopped { is_preempted: false };

    #[test]
    fn a_wait_ends_at_its_wake_up_and_the_rest_is_runnable() {
        let preempted = Happening::Stopped { is_preempted: true };
        let happenings = vec![
            (1, Happening::Is(7)),
            (10, BLOCKS),
            (40, Happening::Woken(7, Woke::Timer)),
            (45, Happening::Ran),
            (60, preempted),
            (80, Happening::Ran),
        ];
        assert_eq!(play(true, happenings), ([45, 20, 5, 30], vec![(10, 40, Some(Woke::Timer))]));
    }

    #[test]
    fn a_wake_up_may_come_before_the_stop_or_before_the_task_is_known() {
        let overtaking = vec![
            (1, Happening::Is(7)),
            (9, Happening::Blocks(0)),
            (9, Happening::Woken(7, Woke::Timer)),
            (10, BLOCKS),
            (30, Happening::Ran),
        ];
        assert_eq!(play(true, overtaking), ([80, 0, 20, 0], vec![]));
        let unknown = vec![(50, Happening::Woken(7, Woke::Interrupt)), (52, Happening::Ran), (53, Happening::Is(7))];
        assert_eq!(play(false, unknown), ([48, 0, 0, 52], vec![(0, 52, Some(Woke::Interrupt))]));
    }
}
