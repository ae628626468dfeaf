//! The `ubdiag` command.

mod args;
mod cluster;
mod config;
mod daemons;
mod demo;
mod export;
mod local;
mod manual;
mod observe;
mod render;
mod run;
mod stop;
mod web;

use std::process::ExitCode;

use anyhow::Result;
use args::{Command, Parsed};
use observe::cachestat::Cachestat;
use observe::memory::{MemPoint, Memstat};
use observe::profile::{EventList, Profile, Timeline};

fn main() -> ExitCode {
    let outcome = match args::parse(std::env::args_os().skip(1).collect()) {
        Parsed::Run(command) => run(*command),
        Parsed::Version(text) => render::print(&text),
        Parsed::Help(text) => {
            render::print_to_stderr(&text);
            Ok(())
        }
        Parsed::Misuse(text) => {
            render::print_to_stderr(&text);
            return ExitCode::FAILURE;
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<render::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) if error.is::<render::AlreadySaid>() => ExitCode::FAILURE,
        Err(error) => {
            render::print_to_stderr(&format!("{}\n", render::safe(&format!("{error:#}"))));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Start(options) => local::start(&options),
        Command::Restart(options) => local::restart(&options),
        Command::Stop(options) => local::stop(&options),
        Command::Status(options) => local::status(&options),
        Command::Clear(options) => local::clear(&options),
        Command::Show(options) => local::show(&options),
        Command::Watch(options) => local::watch(&options),
        Command::History(options) => local::history(&options),
        Command::Memstat(options) => {
            observe::on_one_host(&options.common, &options.host, &[], &mut Memstat::new(&options.memory))
        }
        Command::Mempoint(options) => {
            options.memory.refuse_output()?;
            observe::on_one_host(&options.common, &options.host, &[], &mut MemPoint::new(&options.memory))
        }
        Command::Cachestat(options) => {
            options.memory.refuse_output()?;
            observe::on_one_host(&options.common, &options.host, &[], &mut Cachestat::new(&options.caches))
        }
        Command::Profile(options) if options.list_events => {
            observe::on_one_host(&options.common, &options.host, &[], &mut EventList)
        }
        Command::Profile(options) => observe::on_one_host(
            &options.common,
            &options.host,
            &options.launch.command,
            &mut Profile::new(&options.sampling),
        ),
        Command::Timeline(options) => {
            observe::on_one_host(&options.common, &options.host, &options.launch.command, &mut Timeline(&options.waits))
        }
        Command::Launch { command } => observe::launch::when_released(&command),
        Command::Run(options) => run::with_heap_sampler(&options),
        Command::Doctor(options) => local::doctor(&options),
        Command::Manual { directory } => manual::write(&directory),
        Command::Cluster(options) => cluster::run(options),
        Command::Agent(options) => daemons::agent(options),
        Command::Coordinator(options) => daemons::coordinator(options),
        Command::Loadgen(options) => daemons::loadgen(options),
        Command::Demo(options) => demo::run(&options),
        Command::Kvstore { role } => role.run(),
    }
}
