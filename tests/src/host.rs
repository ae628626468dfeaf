//! A place to run programs that has its own region of shared memory.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::process::{Outcome, Process, run};
use crate::stage;

/// Where a test host sees the installed product. Every user can reach it, wherever the repository is.
const MOUNTED_PREFIX: &str = "/mnt";

pub struct Host {
    pub name: String,
    pub address: String,
    pub region: String,
    /// The first process of the host's namespaces. When it dies, so does all else on the host.
    init: Option<(Process, u32)>,
    directory: TempDir,
}

impl Host {
    /// This machine, with a region of its own. It needs no root.
    pub fn local(name: &str) -> Self {
        let directory = tempfile::Builder::new()
            .prefix("ubdiag-test-")
            .permissions(Permissions::from_mode(0o777))
            .tempdir()
            .unwrap();
        std::fs::set_permissions(directory.path(), Permissions::from_mode(0o1777)).unwrap();
        std::fs::write(directory.path().join("ubdiag.conf"), "data_dir = history\n").unwrap();
        let region = format!("ubdiag_test_{:016x}", fastrand::u64(..));
        Self { name: name.into(), address: "127.0.0.1".into(), region, init: None, directory }
    }

    /// A test host: its own network, mounts, pids, host name, `/dev/shm` and monotonic clock.
    pub fn isolated(name: &str, clock_offset_seconds: u32) -> Self {
        let offset = clock_offset_seconds.to_string();
        let script = format!(
            "mount -t tmpfs shm /dev/shm && mount --bind \"$1\" {MOUNTED_PREFIX} && echo \"$0\" >/proc/sys/kernel/hostname && \
             ip link set lo up && echo up && exec cat"
        );
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount", "--pid", "--uts", "--time", "--monotonic", &offset, "--boottime", &offset]);
        let init = Process::spawn(
            command.args(["--fork", "--kill-child", "--mount-proc", "sh", "-c", &script, name]).arg(stage::prefix()),
        );
        assert_eq!(init.line(), "up");
        let (mut host, pid) = (Self::local(name), init.pid());
        (host.region, host.init) = ("ubdiag_shm_default".into(), Some((init, pid)));
        host
    }

    pub fn init_pid(&self) -> u32 {
        self.init.as_ref().expect("a test host").1
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The path of something in the installed product's `bin`, as this host sees it.
    pub fn installed(&self, name: &str) -> String {
        let prefix = if self.init.is_some() { Path::new(MOUNTED_PREFIX) } else { stage::prefix() };
        prefix.join("bin").join(name).to_str().unwrap().into()
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(if self.init.is_some() { "nsenter" } else { program });
        match &self.init {
            Some((_, pid)) => command
                .args(["--all", "--target", &pid.to_string()])
                .arg(format!("--wdns={}", self.directory.path().display()))
                .arg(program)
                .env_remove("UBDIAG_SHM_PATH"),
            None => command.env("UBDIAG_SHM_PATH", &self.region),
        };
        command
            .current_dir(self.directory.path())
            .env("TZ", "UTC")
            .env_remove("UBDIAG_JOIN_TOKEN")
            .env_remove("UBDIAG_CLUSTER");
        command
    }

    pub fn command_as(&self, uid: u32, program: &str) -> Command {
        let mut command = self.command("setpriv");
        command.args([&format!("--reuid={uid}"), &format!("--regid={uid}"), "--clear-groups", program]);
        command
    }

    pub fn shell(&self, script: &str) -> Outcome {
        run(self.command("bash").args(["-o", "pipefail", "-ec", script]).env("UBDIAG", self.installed("ubdiag")))
    }

    /// `words` are split at spaces.
    pub fn ubdiag_command(&self, words: &str) -> Command {
        let mut command = self.command(&self.installed("ubdiag"));
        command.args(words.split_whitespace());
        command
    }

    #[track_caller]
    pub fn ubdiag(&self, words: &str) -> Outcome {
        run(&mut self.ubdiag_command(words))
    }

    /// Starts `ubdiag WORDS --json` on a process, and returns once it is measuring.
    #[track_caller]
    pub fn observe(&self, words: &str, target: &Process) -> Process {
        Process::attached(&mut self.ubdiag_command(&format!("{words} --pid {} --json --duration 1h", target.pid())))
    }

    /// This machine, with `ubdiag start` run.
    pub fn started() -> Self {
        let host = Self::local("here");
        host.ubdiag("start").success();
        host
    }

    #[track_caller]
    pub fn show(&self, words: &str) -> Value {
        self.ubdiag(&format!("show --json {words}")).json()
    }

    /// The path of tests/programs/driver.cpp, built.
    pub fn driver_path(&self) -> String {
        stage::compile("driver", &["driver.cpp"]);
        self.installed("driver")
    }

    /// An empty `name` leaves the program unnamed.
    pub fn driver(&self, name: &str) -> Process {
        Process::spawn(self.command(&self.driver_path()).env("DRIVER_NAME", name))
    }

    /// Runs a driver through `commands` to its exit, and returns its answers.
    #[track_caller]
    pub fn drive(&self, name: &str, commands: &[&str]) -> Vec<String> {
        let mut driver = self.driver(name);
        let answers = commands.iter().map(|command| driver.ask(command)).collect();
        let outcome = driver.finish();
        assert_eq!((outcome.code, &*outcome.stdout, &*outcome.stderr), (Some(0), "", ""), "the SDK is silent");
        answers
    }

    pub fn shm(&self) -> PathBuf {
        self.init.as_ref().map_or("/dev/shm".into(), |(_, pid)| format!("/proc/{pid}/root/dev/shm").into())
    }

    /// All files of the host's region.
    pub fn shm_files(&self) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.shm()).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(&self.region))
            .map(|entry| entry.path())
            .collect();
        paths.sort();
        paths
    }

    pub fn segments(&self) -> Vec<PathBuf> {
        let region = ubdiag::layout::region::Region::parse(&self.region).unwrap();
        let is_segment = |path: &PathBuf| {
            region
                .parse_segment(path.file_name().unwrap().to_str().unwrap())
                .is_some_and(|(_, suffix)| suffix.is_empty())
        };
        self.shm_files().into_iter().filter(is_segment).collect()
    }

    pub fn shm_bytes(&self) -> u64 {
        self.shm_files()
            .iter()
            .filter_map(|path| path.symlink_metadata().ok())
            .map(|metadata| metadata.blocks() * 512)
            .sum()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        for path in self.shm_files() {
            let _ = std::fs::remove_file(path);
        }
    }
}
