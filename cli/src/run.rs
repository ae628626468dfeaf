//! `ubdiag run`: becomes a program, with the heap sampler preloaded.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::args::observe::Run;
use crate::observe::launch::execute;

const LIBRARY: &str = "libubdiag_heap.so";

pub fn with_heap_sampler(options: &Run) -> Result<()> {
    let directory = library_directory().with_context(|| {
        format!("{LIBRARY} is not installed beside this ubdiag; get it with 'make install' in ubdiag's source, or from the ubdiag package")
    })?;
    let mut command = Command::new(&options.command[0]);
    let mut prepend = |name: &str, first: &OsStr| {
        let rest = std::env::var_os(name).filter(|rest| !rest.is_empty());
        command.env(name, Vec::from_iter([OsString::from(first)].into_iter().chain(rest)).join(OsStr::new(":")));
    };
    // The dynamic linker splits LD_PRELOAD at spaces.
    if directory.as_os_str().as_encoded_bytes().contains(&b' ') {
        prepend("LD_LIBRARY_PATH", directory.as_os_str());
        prepend("LD_PRELOAD", LIBRARY.as_ref());
    } else {
        prepend("LD_PRELOAD", directory.join(LIBRARY).as_os_str());
    }
    command.envs(options.sample_bytes.map(|bytes| ("UBDIAG_HEAP_SAMPLE_BYTES", bytes.to_string())));
    execute(&mut command, &options.command)
}

fn library_directory() -> Option<PathBuf> {
    let executable = std::env::current_exe().ok()?;
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let prefixes = [executable.parent()?.parent()?, "/usr/local".as_ref(), "/usr".as_ref()];
    // The last is where cargo puts it.
    let mut directories =
        prefixes.into_iter().flat_map(|prefix| ["lib", "lib64", &multiarch, "preload"].map(|name| prefix.join(name)));
    directories.find(|directory| directory.join(LIBRARY).is_file())
}
