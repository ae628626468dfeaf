//! What a process's counters say about it, in words.

use ubdiag_protocol::report::{Counters, Level, Tally};

/// Fewer say nothing.
const LEAST_INSTRUCTIONS: u64 = 100_000;
const STALLED_IPC: f64 = 0.7;

/// What the numbers say, in one line. `last` is of the last interval.
pub fn reading(whole: &Counters, last: &Counters) -> Option<String> {
    let telling = |level| {
        whole.level(level).ok().filter(|tally| tally.instructions.is_none_or(|count| count >= LEAST_INSTRUCTIONS))
    };
    let judge = |level: Level| {
        let (tally, name) = (telling(level)?, level.name());
        let rate = tally.miss_rate().map(|rate| {
            let (rank, word) = [(0.10, (3, "bad")), (0.05, (2, "worth a look")), (0.02, (1, "fair"))]
                .into_iter()
                .find(|&(least, _)| rate > least)
                .map_or((0, "good"), |(_, verdict)| verdict);
            (rank, format!("miss rate {:.1}% ({word})", 100.0 * rate))
        });
        let mpki = tally.mpki().map(|mpki| {
            let (rank, word) = [(30.0, (3, "very high")), (15.0, (2, "high")), (5.0, (1, "moderate"))]
                .into_iter()
                .find(|&(least, _)| mpki >= least)
                .map_or((0, "good"), |(_, verdict)| verdict);
            (rank, format!("MPKI {mpki:.1} ({word})"))
        });
        let (ranks, texts): (Vec<u8>, Vec<String>) = rate.into_iter().chain(mpki).unzip();
        Some((ranks.into_iter().max()?, format!("{name} {}", texts.join(", "))))
    };
    let judged = Vec::from_iter(Level::CACHES.into_iter().filter_map(judge));
    let mut parts = Vec::from_iter(judged.iter().filter(|(rank, _)| *rank > 0).map(|(_, text)| text.clone()));
    if parts.is_empty() && !judged.is_empty() {
        parts.push("miss rates and MPKI are good".into());
    }
    let own_ipc = telling(Level::Cpu).and_then(Tally::ipc);
    let is_stalled = own_ipc.is_some_and(|ipc| ipc < STALLED_IPC) && last.ipc().is_none_or(|ipc| ipc < STALLED_IPC);
    parts.extend(own_ipc.map(|ipc| format!("IPC {ipc:.2}{}", if is_stalled { " suggests stalls" } else { "" })));
    // Several cores stall on lines that miss the first cache, and yet do not come from memory: they come from each other.
    let mpki = |level| telling(level).and_then(Tally::mpki);
    let stays_on_chip = |first: f64| {
        first >= 5.0
            && mpki(Level::LastLevel).is_some_and(|last| last < first / 5.0)
            && mpki(Level::DataTlb).is_none_or(|tlb| tlb < first / 5.0)
    };
    if is_stalled
        && whole.busy_cores().is_some_and(|cores| cores > 1.3)
        && mpki(Level::L1Data).is_some_and(stays_on_chip)
    {
        parts.push("false sharing is a suspect".into());
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

#[cfg(test)]
mod tests {
    use ubdiag_protocol::report::Software;

    use super::*;

    /// Each level has its references and misses for 1,000 million instructions.
    fn read(cores: u64, cycles: u64, levels: &[(Level, u64, u64)]) -> Option<String> {
        let tally = |references: u64, misses: Option<u64>| {
            Ok(Tally {
                references: Some(references * 1_000_000),
                misses: misses.map(|misses| misses * 1_000_000),
                instructions: Some(1_000_000_000),
                enabled_ns: 9,
                running_ns: 9,
            })
        };
        let levels = levels
            .iter()
            .map(|&(level, references, misses)| (level, tally(references, Some(misses))))
            .chain([(Level::Cpu, tally(cycles, None))]);
        let counters = Counters {
            elapsed_ns: 100,
            software: Software { task_clock_ns: Some(cores * 100), ..Software::default() },
            levels: levels.collect(),
        };
        reading(&counters, &counters)
    }

    #[test]
    fn the_reading_follows_the_thresholds() {
        assert_eq!(read(1, 400, &[(Level::L1Data, 300, 3)]).unwrap(), "miss rates and MPKI are good; IPC 2.50");
        assert_eq!(
            read(1, 1000, &[(Level::L1Data, 300, 18)]).unwrap(),
            "L1-dcache miss rate 6.0% (worth a look), MPKI 18.0 (high); IPC 1.00"
        );
        assert_eq!(
            read(1, 2000, &[(Level::LastLevel, 100, 40)]).unwrap(),
            "LLC miss rate 40.0% (bad), MPKI 40.0 (very high); IPC 0.50 suggests stalls"
        );
        assert_eq!(reading(&Counters::default(), &Counters::default()), None);
    }

    #[test]
    fn false_sharing_is_suspected_only_of_several_stalled_cores_whose_misses_stay_on_the_chip() {
        let suspects = |cores, cycles, far| {
            read(cores, cycles, &[(Level::L1Data, 300, 40), (Level::LastLevel, 40, far)])
                .unwrap()
                .contains("false sharing")
        };
        assert_eq!(
            [suspects(2, 5000, 0), suspects(1, 5000, 0), suspects(2, 500, 0), suspects(2, 5000, 35)],
            [true, false, false, false]
        );
    }
}
