//! Tells `--version` which commit it was built from.

use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

fn main() {
    for (name, format) in [("UBDIAG_COMMIT", "--format=%h"), ("UBDIAG_COMMIT_TIME", "--format=%cI")] {
        println!("cargo::rustc-env={name}={}", git(&["log", "-1", format]).as_deref().unwrap_or("unknown"));
    }
    let history = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|path| std::fs::exists(path).unwrap_or(false));
    println!("cargo::rerun-if-changed={}", history.as_deref().unwrap_or("build.rs"));
}
