//! The product as `make install` lays it out, and test programs built against that.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, Once};

use crate::process::run;

pub const WARNINGS: [&str; 7] =
    ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Wold-style-cast", "-Werror"];

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn target() -> PathBuf {
    repository().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// A command in the repository, without the variables by which cargo would take its build scripts for stale.
pub fn build_command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars().filter(|(name, _)| {
        ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR", "MAKE"].iter().any(|prefix| name.starts_with(prefix))
    }) {
        command.env_remove(name);
    }
    command.current_dir(repository());
    command
}

pub fn prefix() -> &'static Path {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
        let prefix = target().join("stage");
        run(build_command("make").arg("install").arg(format!("PREFIX={}", prefix.display()))).success();
        prefix
    });
    &PREFIX
}

pub fn source(name: &str) -> PathBuf {
    repository().join("tests/programs").join(name)
}

/// Builds `bin/NAME` from C++ once a run, with warnings as errors. `arguments` are relative to tests/programs.
pub fn compile(name: &str, arguments: &[&str]) {
    let mut command = compiler("g++");
    build(name, command.arg("-O2").args(arguments).args(["-lubdiag", "-pthread", "-ldl", "-Wl,-rpath,$ORIGIN/../lib"]));
}

/// Builds `bin/NAME` once a run, by a command that lacks only `-o`. Returns its path.
pub fn build(name: &str, command: &mut Command) -> String {
    static BUILDS: LazyLock<Mutex<HashMap<String, Arc<Once>>>> = LazyLock::new(Mutex::default);
    let build = BUILDS.lock().unwrap().entry(name.to_owned()).or_insert_with(|| Arc::new(Once::new())).clone();
    build.call_once(|| {
        let (output, unfinished) =
            (prefix().join("bin").join(name), prefix().join("bin").join(format!("{name}.{}", std::process::id())));
        run(command.arg("-o").arg(&unfinished)).success();
        std::fs::rename(unfinished, output).unwrap();
    });
    prefix().join("bin").join(name).to_str().unwrap().into()
}

/// The path of one of the programs that `make examples` builds.
pub fn example(name: &str) -> String {
    static BUILT: Once = Once::new();
    prefix();
    BUILT.call_once(|| drop(run(build_command("make").args(["-j2", "examples", "CXXFLAGS=-Werror"])).success()));
    repository().join("build/examples").join(name).to_str().unwrap().into()
}

pub fn compiler(name: &str) -> Command {
    let mut command = Command::new(name);
    command.current_dir(source("")).args(["-std=c++17", "-I."]).args(WARNINGS);
    command.arg("-I").arg(prefix().join("include")).env("LIBRARY_PATH", prefix().join("lib"));
    command
}
