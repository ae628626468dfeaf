//! Starting the program that is to be observed.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process};

/// A child that has stopped itself, and executes its program when it is released.
pub struct Launched(Child);

impl Launched {
    /// With `keeps_stdout`, what it prints goes to standard error.
    pub fn prepare(command: &[OsString], keeps_stdout: bool) -> Result<Self> {
        let (program, path) = (&command[0], std::env::var_os("PATH").unwrap_or_default());
        let has_directory = program.as_encoded_bytes().contains(&b'/');
        let mut candidates = std::env::split_paths(&path)
            .map(|directory| if has_directory { program.into() } else { directory.join(program) });
        let is_executable =
            |path: PathBuf| path.is_file() && rustix::fs::access(&path, rustix::fs::Access::EXEC_OK).is_ok();
        ensure!(
            candidates.any(is_executable),
            "cannot run {}: there is no such program, or it is not executable",
            program.display()
        );
        let stdout = if keeps_stdout { std::io::stderr().into() } else { Stdio::inherit() };
        let launched = Self(
            Command::new("/proc/self/exe").arg0(program).args(["launch", "--"]).args(command).stdout(stdout).spawn()?,
        );
        rustix::process::waitid(
            WaitId::Pid(Pid::from_child(&launched.0)),
            WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )?;
        Ok(launched)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn release(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), Signal::CONT)?)
    }

    /// Returns a note unless it has ended well by itself.
    pub fn end(mut self) -> Result<Option<String>> {
        Ok(match self.0.try_wait()? {
            Some(status) => (!status.success()).then(|| format!("the command ended with {status}")),
            None => Some("the command was still running, and has been sent SIGTERM".into()),
        })
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None)) {
            let _ = [Signal::TERM, Signal::CONT].map(|signal| kill_process(Pid::from_child(&self.0), signal));
        }
    }
}

/// The child's side of [`Launched`].
pub fn when_released(command: &[OsString]) -> Result<()> {
    kill_process(rustix::process::getpid(), Signal::STOP)?;
    execute(&mut Command::new(&command[0]), command)
}

pub fn execute(prepared: &mut Command, command: &[OsString]) -> Result<()> {
    Err(prepared.args(&command[1..]).exec()).with_context(|| format!("cannot run {}", command[0].display()))
}
