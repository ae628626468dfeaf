//! UbDiag's grammar on top of clap: the command may stand anywhere or be left out, help goes to standard error, and
//! mistakes have the wording that scripts know.

use std::error::Error;
use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, CommandFactory, FromArgMatches};

use super::Command;
use crate::render;

pub enum Parsed {
    Run(Box<Command>),
    Help(String),
    Version(String),
    Misuse(String),
}

pub fn parse(mut words: Vec<OsString>) -> Parsed {
    let mut grammar = Command::command();
    // What follows `--` is another program's, and so is all that follows that program's name after `run`.
    let is_run = words.first().is_some_and(|word| word == "run");
    let program = is_run.then(|| first_operand(&grammar, &words[1..]).map(|place| place + 1)).flatten();
    let own =
        words.iter().take(program.unwrap_or(usize::MAX)).take_while(|word| *word != "--").cloned().collect::<Vec<_>>();
    if own.iter().any(|word| word == "--version") {
        let (commit, time) = (env!("UBDIAG_COMMIT"), env!("UBDIAG_COMMIT_TIME"));
        return Parsed::Version(format!(
            "ubdiag version {}\nbuild: {commit} ({time}, {})\n",
            ubdiag_protocol::RELEASE,
            std::env::consts::ARCH
        ));
    }
    let asks_for_help = words.is_empty() || own.iter().any(|word| word == "-h" || word == "--help");
    let place = first_operand(&grammar, &words).filter(|&place| grammar.find_subcommand(&words[place]).is_some());
    let is_implied = place.is_none();
    match place {
        // Options before a command that has commands of its own belong to the last of them.
        Some(place) if grammar.find_subcommand(&words[place]).is_some_and(|command| command.has_subcommands()) => {
            words.rotate_left(place)
        }
        Some(place) => words[..=place].rotate_right(1),
        None if asks_for_help => return Parsed::Help(grammar.render_help().to_string()),
        None => words.insert(0, "show".into()),
    }
    if let Err(error) = insert_config(&grammar, &mut words) {
        return Parsed::Misuse(format!("Error: {}\n", render::safe(&format!("{error:#}"))));
    }
    let matches = grammar.try_get_matches_from_mut([OsString::from("ubdiag")].iter().chain(&words));
    match matches.and_then(|matches| Command::from_arg_matches(&matches)) {
        Ok(command) => {
            if is_implied {
                render::warn("no command given; running 'show'");
            }
            Parsed::Run(Box::new(command))
        }
        Err(error) if error.kind() == ErrorKind::DisplayHelp => Parsed::Help(error.to_string()),
        Err(error) if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            Parsed::Misuse(error.to_string())
        }
        Err(error) => misuse(&describe(&error, &grammar, &words), &mut grammar, if is_implied { &[] } else { &words }),
    }
}

/// Puts the options of a daemon's `--config` file before those that were typed, which then override them.
fn insert_config(grammar: &clap::Command, words: &mut Vec<OsString>) -> anyhow::Result<()> {
    let has_option = |command: &&clap::Command| command.get_arguments().any(|option| option.get_id() == "config");
    let Some(command) = grammar.find_subcommand(&words[0]).filter(has_option) else { return Ok(()) };
    let typed =
        command.clone().args_override_self(true).ignore_errors(true).try_get_matches_from(&*words).unwrap_or_default();
    if let Ok(Some(path)) = typed.try_get_one::<std::path::PathBuf>("config") {
        let labels = typed.try_get_many::<(String, String)>("label").into_iter().flatten().flatten();
        words.splice(1..1, super::file::options(path, command, &Vec::from_iter(labels.map(|(key, _)| &**key)))?);
    }
    Ok(())
}

fn find_option<'a>(grammar: &'a clap::Command, word: &str) -> Option<&'a Arg> {
    let is_it = |option: &&Arg| match word.strip_prefix("--") {
        Some(long) => option.get_long_and_visible_aliases().is_some_and(|names| names.contains(&long)),
        None => option.get_short().is_some_and(|short| word == format!("-{short}")),
    };
    let in_commands = || {
        grammar
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
            .find_map(|command| find_option(command, word))
    };
    grammar.get_arguments().find(is_it).or_else(in_commands)
}

/// The first word that is neither an option nor an option's value.
fn first_operand(grammar: &clap::Command, words: &[OsString]) -> Option<usize> {
    let mut is_value = false;
    words.iter().position(|word| {
        let is_option = word.as_encoded_bytes().starts_with(b"-");
        let takes_value = is_option
            && word
                .to_str()
                .and_then(|word| find_option(grammar, word))
                .is_some_and(|option| option.get_action().takes_values());
        !std::mem::replace(&mut is_value, takes_value) && !is_option
    })
}

/// The commands that `words` begin with, such as `cluster show`.
fn command_path<'a>(grammar: &'a clap::Command, words: &[OsString]) -> Vec<&'a str> {
    let descend = |command: &mut &'a clap::Command, word| {
        command.find_subcommand(word).inspect(|inner| *command = inner).map(clap::Command::get_name)
    };
    words.iter().scan(grammar, descend).collect()
}

fn describe(error: &clap::Error, grammar: &clap::Command, words: &[OsString]) -> String {
    let context = |kind| error.get(kind).map(ToString::to_string);
    let word = context(ContextKind::InvalidArg).or_else(|| context(ContextKind::InvalidSubcommand)).unwrap_or_default();
    let (option, command) = (word.split([' ', '=']).next().unwrap_or_default(), command_path(grammar, words).join(" "));
    let is_unknown = matches!(error.kind(), ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand);
    match error.kind() {
        _ if is_unknown && option == "--config" => "--config is not supported; settings are read from ./config/ubdiag.conf, ./ubdiag.conf or /etc/ubdiag/ubdiag.conf".into(),
        _ if is_unknown && option == "--shm" => "--shm is not supported; use --shm-path, UBDIAG_SHM_PATH, or name in ubdiag.conf".into(),
        ErrorKind::UnknownArgument if grammar.find_subcommand(&word).is_some() => "Multiple commands specified".into(),
        _ if is_unknown && find_option(grammar, option).is_some() => format!("Option not applicable to '{command}' command: {option}"),
        _ if is_unknown && word.starts_with("ubd1_") => "Unknown argument: a token, which goes after --join".into(),
        _ if is_unknown => format!("Unknown argument: {word}"),
        ErrorKind::ValueValidation | ErrorKind::InvalidValue => {
            let value = context(ContextKind::InvalidValue).filter(|value| !value.is_empty());
            let choices = || context(ContextKind::ValidValue).filter(|choices| !choices.is_empty()).map(|choices| format!("choose from {choices}"));
            let cause = error.source().map(ToString::to_string).or_else(choices).unwrap_or("a value is needed".into());
            format!("Invalid value for {option}: {} ({cause})", value.as_deref().unwrap_or("nothing"))
        }
        _ => {
            let text = error.to_string();
            text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
        }
    }
}

fn misuse(message: &str, grammar: &mut clap::Command, words: &[OsString]) -> Parsed {
    grammar.build();
    let command = command_path(grammar, words)
        .into_iter()
        .fold(&*grammar, |command, name| command.find_subcommand(name).unwrap_or(command));
    let name = command.get_bin_name().unwrap_or("ubdiag");
    Parsed::Misuse(format!(
        "Error: {}\n\n{}\n\n'{name} --help' says more.\n",
        render::safe(message),
        command.clone().render_usage()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grammar_is_consistent_and_every_command_has_an_example() {
        fn check(command: &clap::Command) {
            assert!(
                command.get_after_help().is_some_and(|text| text.to_string().contains("Example: ")),
                "{}",
                command.get_name()
            );
            command.get_subcommands().filter(|command| !command.is_hide_set()).for_each(check);
        }
        Command::command().debug_assert();
        check(&Command::command());
    }
}
