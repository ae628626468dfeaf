//! Running commands, and owning the ones that keep running.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};

use rustix::process::{Pid, Signal, kill_process};

use crate::{PATIENCE, wait_until};

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.success()).unwrap()
    }

    #[track_caller]
    pub fn fails_with(self, cause: &str) {
        assert!(self.code == Some(1) && self.stderr.contains(cause), "expected a failure with {cause:?}, got {self:?}");
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Outcome { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// Killed when dropped. If the test is failing by then, its standard error is printed.
pub struct Process {
    child: Child,
    /// Whether `child` only forks the real process into a pid namespace.
    is_wrapped: bool,
    lines: mpsc::Receiver<String>,
    log: Arc<Mutex<Vec<u8>>>,
    logger: Option<std::thread::JoinHandle<()>>,
    name: String,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let name = format!("{:?}", Vec::from_iter(command.get_args()));
        let is_wrapped = ["nsenter", "unshare"].map(std::ffi::OsStr::new).contains(&command.get_program());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stdout, mut stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let ((sender, lines), log) = (mpsc::channel(), Arc::new(Mutex::new(Vec::new())));
        std::thread::spawn(move || {
            BufReader::new(stdout).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let (shared, mut bytes) = (log.clone(), [0; 4096]);
        let logger = std::thread::spawn(move || {
            while let Ok(length @ 1..) = stderr.read(&mut bytes) {
                shared.lock().unwrap().extend(&bytes[..length]);
            }
        });
        Self { child, is_wrapped, lines, log, logger: Some(logger), name }
    }

    /// An observer, once it is measuring.
    #[track_caller]
    pub fn attached(command: &mut Command) -> Self {
        let mut observer = Self::spawn(command);
        wait_until(|| observer.log().contains("attached") || !observer.is_running());
        crate::sleep_ms(if observer.is_running() { 0 } else { 100 });
        assert!(observer.log().contains("attached"), "{}", observer.log());
        observer
    }

    /// As the tests see it, from outside any pid namespace.
    pub fn pid(&self) -> u32 {
        wait_until(|| self.try_pid().is_some());
        self.try_pid().unwrap()
    }

    fn try_pid(&self) -> Option<u32> {
        let id = self.child.id();
        let only_child = || std::fs::read_to_string(format!("/proc/{id}/task/{id}/children")).ok()?.trim().parse().ok();
        if self.is_wrapped { only_child() } else { Some(id) }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub fn send(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn line(&self) -> String {
        self.lines.recv_timeout(3 * PATIENCE).unwrap_or_else(|error| panic!("{} printed no line: {error}", self.name))
    }

    /// Gives a driver one command, and returns its answer.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.send(command);
        self.line()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.log.lock().unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(|| self.log().contains(text));
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Closes its input, and waits for it to exit.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        wait_until(|| !self.is_running());
        self.logger.take().unwrap().join().unwrap();
        Outcome {
            code: self.child.wait().unwrap().code(),
            stdout: self.lines.iter().map(|line| line + "\n").collect(),
            stderr: self.log(),
        }
    }

    #[track_caller]
    pub fn terminate(self) -> Outcome {
        self.signal(Signal::TERM);
        self.finish()
    }

    /// A line of `/proc/PID/status`, in bytes.
    pub fn memory(&self, key: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(key)?.trim_matches([':', ' ', '\t', 'k', 'B']).parse::<u64>().ok())
            .unwrap()
            << 10
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            // A wrapper exits only after the real process has, so waiting for it waits for both. It stops itself
            // when that process is stopped.
            let inner = self.try_pid().and_then(|pid| Pid::from_raw(pid as i32));
            let _ = kill_process(inner.unwrap_or(Pid::from_child(&self.child)), Signal::KILL);
            let _ = kill_process(Pid::from_child(&self.child), Signal::CONT);
            let _ = self.child.wait();
        }
        if std::thread::panicking() && !self.log().is_empty() {
            eprintln!("--- {}\n{}", self.name, self.log());
        }
    }
}
