//! Events by name, and the PMUs that count them.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use perf_event::Builder;
use ubdiag_protocol::report::{Level, ListedEvent, Unavailable};

const DEVICES: &str = "/sys/bus/event_source/devices";
const HARDWARE: u32 = 0;
const SOFTWARE: u32 = 1;
const CACHE: u32 = 3;
const RAW: u32 = 4;
/// A raw event that names no PMU. The kernel gives `RAW` to one of a hybrid processor's.
const RAW_OF_ANY: u32 = u32::MAX;

/// In the order of their numbers.
const HARDWARE_NAMES: [&str; 10] = [
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];
const SOFTWARE_NAMES: [&str; 9] = [
    "cpu-clock",
    "task-clock",
    "page-faults",
    "context-switches",
    "cpu-migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
];
const ALIASES: [(&str, &str); 5] = [
    ("cpu-cycles", "cycles"),
    ("branch-instructions", "branches"),
    ("faults", "page-faults"),
    ("cs", "context-switches"),
    ("migrations", "cpu-migrations"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    kind: u32,
    config: [u64; 3],
}

impl Event {
    pub const CYCLES: Self = Self::new(HARDWARE, 0);
    pub const INSTRUCTIONS: Self = Self::new(HARDWARE, 1);
    const BRANCH_MISSES: Self = Self::new(HARDWARE, 5);
    pub const CPU_CLOCK: Self = Self::new(SOFTWARE, 0);
    pub const TASK_CLOCK: Self = Self::new(SOFTWARE, 1);
    pub const PAGE_FAULTS: Self = Self::new(SOFTWARE, 2);
    pub const CONTEXT_SWITCHES: Self = Self::new(SOFTWARE, 3);
    pub const MIGRATIONS: Self = Self::new(SOFTWARE, 4);
    const MINOR_FAULTS: Self = Self::new(SOFTWARE, 5);
    pub const DUMMY: Self = Self::new(SOFTWARE, 9);

    const fn new(kind: u32, config: u64) -> Self {
        Self { kind, config: [config, 0, 0] }
    }

    /// `operation` is 0 for reads and 1 for writes.
    fn of_cache(cache: u64, operation: u64, is_miss: bool) -> Self {
        Self::new(CACHE, cache | operation << 8 | u64::from(is_miss) << 16)
    }

    /// Its references and its misses.
    pub fn of_level(level: Level) -> [Option<Self>; 2] {
        match level {
            Level::Cpu => [Some(Self::CYCLES), None],
            Level::Generic => [2, 3].map(|config| Some(Self::new(HARDWARE, config))),
            // The kernel numbers the caches in the same order.
            cache => [false, true].map(|is_miss| Some(Self::of_cache(cache as u64, 0, is_miss))),
        }
    }

    pub fn is_clock(self) -> bool {
        self == Self::CPU_CLOCK || self == Self::TASK_CLOCK
    }

    /// For the kernel's own counts. They come in bursts, which a period that chases a frequency weighs wrongly.
    pub fn fixed_period(self, frequency: u32) -> Option<u64> {
        let is_frequent = [Self::PAGE_FAULTS, Self::MINOR_FAULTS, Self::CONTEXT_SWITCHES].contains(&self);
        // Odd, and by default the prime 61, so as not to fall in step with a loop.
        (self.kind == SOFTWARE && !self.is_clock())
            .then(|| if is_frequent { (6000 / u64::from(frequency)) | 1 } else { 1 })
    }

    /// It happens in the kernel, so without leave to see there it would read 0.
    pub fn needs_kernel(self) -> bool {
        self == Self::CONTEXT_SWITCHES || self == Self::MIGRATIONS
    }

    /// For the cores of one kind, on a processor that has several.
    pub fn on(self, pmu: &Pmu) -> Self {
        match (self.kind, pmu.kind) {
            (HARDWARE | CACHE, Some(kind)) => Self::new(self.kind, self.config[0] | u64::from(kind) << 32),
            (RAW_OF_ANY, kind) => Self { kind: kind.unwrap_or(RAW), ..self },
            _ => self,
        }
    }

    /// It is disabled, and counts in the kernel too if `with_kernel`.
    pub fn builder(self, with_kernel: bool) -> Builder<'static> {
        let mut builder = Builder::new(perf_event::events::Software::DUMMY);
        let attributes = builder.exclude_kernel(!with_kernel).exclude_hv(!with_kernel).attrs_mut();
        (attributes.type_, attributes.config) = (self.kind, self.config[0]);
        (attributes.config1, attributes.config2) = (self.config[1], self.config[2]);
        builder
    }

    /// Takes a name, `rHEX`, or `pmu/name/` or `pmu/field=value,.../`.
    pub fn parse(text: &str) -> Result<Self> {
        let name = ALIASES.iter().find(|(alias, _)| *alias == text).map_or(text, |(_, name)| name);
        if let Some((_, _, event)) = named().find(|(known, ..)| known.eq_ignore_ascii_case(name)) {
            Ok(event)
        } else if let Some(config) =
            text.strip_prefix('r').and_then(|hex| u64::from_str_radix(hex.trim_start_matches("0x"), 16).ok())
        {
            Ok(Self::new(RAW_OF_ANY, config))
        } else if let Some((pmu, terms)) = text.split_once('/') {
            Self::of_pmu(Path::new(DEVICES), pmu, terms.trim_end_matches('/'))
                .with_context(|| format!("cannot use the event {text}"))
        } else {
            bail!("there is no event named {text}; 'ubdiag profile --list-events' lists them")
        }
    }

    fn of_pmu(devices: &Path, pmu: &str, terms: &str) -> Result<Self> {
        let is_name = |name: &str| name.starts_with(char::is_alphanumeric) && !name.contains('/');
        let read = |folder: &str, name: &str| {
            is_name(pmu).then(|| {
                std::fs::read_to_string(devices.join(pmu).join(folder).join(name)).ok().filter(|_| is_name(name))
            })?
        };
        let kind = read("", "type")
            .and_then(|kind| kind.trim().parse().ok())
            .with_context(|| format!("this host has no PMU named {pmu}"))?;
        ensure!(
            !matches!(pmu, "kprobe" | "uprobe" | "breakpoint"),
            "{pmu} takes addresses, and counts no event of a processor"
        );
        let expanded =
            Vec::from_iter(terms.split(',').map(|term| read("events", term.trim()).unwrap_or(term.into()))).join(",");
        let mut event = Self::new(kind, 0);
        for term in expanded.split(',').map(str::trim) {
            let (name, value) = term.split_once('=').unwrap_or((term, "1"));
            let value = value.strip_prefix("0x").map_or_else(|| value.parse(), |hex| u64::from_str_radix(hex, 16));
            let mut value = value.ok().with_context(|| format!("{term} has no number"))?;
            let format = read("format", name).with_context(|| format!("{pmu} has no event or field named {name}"))?;
            let (word, bits) = format.trim().split_once(':').context("its format is not understood")?;
            let word = ["config", "config1", "config2"]
                .iter()
                .position(|&known| known == word)
                .context("its format is not understood")?;
            for bit in numbers(bits).into_iter().filter(|&bit| bit < 64) {
                (event.config[word], value) = (event.config[word] & !(1 << bit) | (value & 1) << bit, value >> 1);
            }
            ensure!(value == 0, "the value of {name} is too large");
        }
        Ok(event)
    }
}

fn named() -> impl Iterator<Item = (String, &'static str, Event)> {
    let numbered = |names: &'static [&str], kind, title| {
        (0..).zip(names).map(move |(config, name)| (name.to_string(), title, Event::new(kind, config)))
    };
    let forms = [("loads", 0, false), ("load-misses", 0, true), ("stores", 1, false), ("store-misses", 1, true)];
    let caches = Level::CACHES[..6].iter().flat_map(move |&level| {
        forms.map(|(form, operation, is_miss)| {
            (format!("{}-{form}", level.name()), "cache", Event::of_cache(level as u64, operation, is_miss))
        })
    });
    numbered(&SOFTWARE_NAMES, SOFTWARE, "software").chain(numbered(&HARDWARE_NAMES, HARDWARE, "hardware")).chain(caches)
}

/// Takes a list such as `0-3,8`.
pub fn numbers(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<u16>().ok()?.into())
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// The cores of one kind.
#[derive(Clone, Debug, PartialEq)]
pub struct Pmu {
    /// `None` if all are of one kind.
    kind: Option<u32>,
    pub cpus: Vec<usize>,
}

/// Never empty.
pub fn pmus() -> Vec<Pmu> {
    pmus_in(
        Path::new(DEVICES),
        numbers(&std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or("0".into())),
    )
}

/// Only a PMU of cores has a file `cpus`.
fn pmus_in(devices: &Path, online: Vec<usize>) -> Vec<Pmu> {
    let describe = |device: &Path| {
        let read = |name| std::fs::read_to_string(device.join(name)).ok();
        let cpus = Vec::from_iter(numbers(&read("cpus")?).into_iter().filter(|cpu| online.contains(cpu)));
        Some(Pmu { kind: Some(read("type")?.trim().parse().ok()?), cpus }).filter(|pmu| !pmu.cpus.is_empty())
    };
    let mut found = Vec::from_iter(
        std::fs::read_dir(devices).into_iter().flatten().flatten().filter_map(|device| describe(&device.path())),
    );
    found.sort_by_key(|pmu| pmu.cpus[0]);
    if found.len() > 1 { found } else { vec![Pmu { kind: None, cpus: online }] }
}

pub fn may_see_kernel() -> bool {
    Event::DUMMY.builder(true).build().is_ok()
}

pub fn explain(error: &io::Error) -> Unavailable {
    let has_pmu = || pmus().iter().any(|pmu| Event::CYCLES.on(pmu).builder(false).build().is_ok());
    match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => Unavailable::Denied,
        Some(libc::ENOENT | libc::EINVAL | libc::EOPNOTSUPP | libc::ENODEV) if has_pmu() => Unavailable::NoSuchEvent,
        Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV) => Unavailable::NoPmu,
        code => Unavailable::Refused(code.unwrap_or(libc::EINVAL)),
    }
}

/// The kernel refuses a group that could never be counted at once.
pub fn pmu_counters() -> Option<u32> {
    let builder = Event::BRANCH_MISSES.on(pmus().first()?).builder(false);
    let (mut leader, mut member) = (builder.build().ok()?, builder.clone());
    let members = Vec::from_iter((1..64).map_while(|_| member.enabled(true).build_with_group(&mut leader).ok()));
    Some(1 + members.len() as u32).filter(|&count| count < 64)
}

/// Each is tried.
pub fn list() -> Vec<ListedEvent> {
    let names_in = |folder: &Path| {
        Vec::from_iter(
            std::fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(|entry| entry.file_name().into_string().ok()),
        )
    };
    let mut of_pmus = Vec::new();
    // One with a `cpumask` counts for a whole socket, and cannot sample a thread.
    for pmu in
        names_in(Path::new(DEVICES)).into_iter().filter(|pmu| !Path::new(DEVICES).join(pmu).join("cpumask").exists())
    {
        let names =
            names_in(&Path::new(DEVICES).join(&pmu).join("events")).into_iter().map(|name| format!("{pmu}/{name}/"));
        of_pmus.extend(names.filter_map(|name| Event::parse(&name).ok().map(|event| (name, "pmu", event))));
    }
    of_pmus.sort_by(|a, b| a.0.cmp(&b.0));
    let (with_kernel, first) = (may_see_kernel(), pmus().swap_remove(0));
    let try_it = |(name, kind, event): (String, &str, Event)| {
        let opened = event.on(&first).builder(with_kernel || event.needs_kernel()).sample_period(1_000_000).build();
        let unavailable = opened.err().map(|error| explain(&error));
        (kind != "pmu" || unavailable.is_none()).then(|| ListedEvent { name, kind: kind.into(), unavailable })
    };
    named().chain(of_pmus).filter_map(try_it).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn devices(files: &[(&str, &str)]) -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::create_dir_all(directory.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(directory.path().join(name), format!("{text}\n")).unwrap();
        }
        directory
    }

    #[test]
    fn a_raw_event_is_laid_out_as_its_pmu_says() {
        let amd = devices(&[
            ("cpu/type", "4"),
            ("cpu/format/event", "config:0-7,32-35"),
            ("cpu/format/umask", "config:8-15"),
            ("cpu/format/edge", "config:18"),
            ("cpu/events/cache-misses", "event=0x64,umask=0x09"),
        ]);
        let config = |terms| {
            Event::of_pmu(amd.path(), "cpu", terms).map(|event| event.config[0]).map_err(|error| error.to_string())
        };
        assert_eq!([config("event=0x28f,umask=3"), config("cache-misses,edge")], [Ok(0x2_0000_038f), Ok(0x4_0964)]);
        assert!(
            config("umask=256").unwrap_err().contains("too large")
                && config("../type").unwrap_err().contains("no event or field")
        );
        assert_eq!(Event::parse("llc-load-misses").unwrap(), Event::new(CACHE, 0x1_0002));
    }

    #[test]
    fn hybrid_cores_get_an_event_for_each_kind() {
        let hybrid = devices(&[
            ("cpu_core/type", "4"),
            ("cpu_core/cpus", "0-3"),
            ("cpu_atom/type", "10"),
            ("cpu_atom/cpus", "4-7"),
            ("software/type", "1"),
        ]);
        let found = pmus_in(hybrid.path(), vec![0, 1, 2, 3, 5]);
        let events = Vec::from_iter(found.iter().map(|pmu| (Event::INSTRUCTIONS.on(pmu).config[0], &pmu.cpus[..])));
        assert_eq!(events, [(4 << 32 | 1, &[0, 1, 2, 3][..]), (10 << 32 | 1, &[5])]);
        assert_eq!(Event::PAGE_FAULTS.on(&found[1]), Event::PAGE_FAULTS);
    }
}
