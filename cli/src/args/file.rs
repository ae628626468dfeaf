//! A daemon's `--config` file. Its keys are the long options, so each is defined and checked in one place.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use toml::{Table, Value};

/// These do something once, and would do it at every start.
const NOT_SETTINGS: [&str; 5] = ["config", "recover", "new-admin", "duration", "help"];

const LABELS: &str = "several labels go under a line [label], each as key = \"value\"";

/// `typed_labels` are the keys that the command line gives.
pub fn options(path: &Path, command: &clap::Command, typed_labels: &[&str]) -> Result<Vec<OsString>> {
    let read = || {
        let bytes = ubdiag_protocol::files::read_small(path)?;
        let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!has_errors, "it is not UTF-8; save it as that");
        parse(&text, command, typed_labels)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

fn parse(text: &str, command: &clap::Command, typed_labels: &[&str]) -> Result<Vec<OsString>> {
    // The error's own text would quote the line, which may hold a token.
    let line_of = |error: &toml::de::Error| error.span().map_or(1, |span| text[..span.start].split('\n').count());
    let table: Table = text.parse().map_err(|error| {
        anyhow::anyhow!("line {}: {} (text goes in quotes)", line_of(&error), toml::de::Error::message(&error))
    })?;
    let known = Vec::from_iter(
        command.get_arguments().filter_map(clap::Arg::get_long).filter(|long| !NOT_SETTINGS.contains(long)),
    );
    let mut words = Vec::new();
    for (key, value) in table {
        let option = key.replace('_', "-");
        ensure!(known.contains(&&*option), "unknown key {key}; the keys are {}", known.join(", "));
        let misplaced = value
            .as_table()
            .and_then(|pairs| pairs.keys().find(|name| *name != "name" && known.contains(&&*name.replace('_', "-"))));
        ensure!(
            misplaced.is_none(),
            "{} stands under [{key}]; move it above that line",
            misplaced.map_or("", String::as_str)
        );
        let is_flag = command
            .get_arguments()
            .any(|known| known.get_long() == Some(&option) && !known.get_action().takes_values());
        if is_flag {
            let is_set = value.as_bool().with_context(|| format!("the value of {key} must be true or false"))?;
            words.extend(is_set.then(|| format!("--{option}").into()));
            continue;
        }
        let values = match value {
            Value::Table(pairs) if option == "label" => pairs
                .iter()
                .filter(|(name, _)| !typed_labels.contains(&name.as_str()))
                .map(|(name, value)| Ok(format!("{name}={}", plain(name, value)?)))
                .collect::<Result<_>>()?,
            Value::Array(_) if option == "label" => bail!("{LABELS}"),
            Value::String(text) if option == "label" && text.contains(',') && text.matches('=').count() > 1 => {
                bail!("{LABELS}")
            }
            value => vec![plain(&key, &value)?],
        };
        words.extend(values.into_iter().map(|value| format!("--{option}={value}").into()));
    }
    Ok(words)
}

fn plain(key: &str, value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        _ => bail!("the value of {key} must be text in quotes, or a whole number"),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn of_agent(text: &str) -> Result<Vec<OsString>, String> {
        parse(text, crate::args::Command::command().find_subcommand("agent").unwrap(), &["typed"])
            .map_err(|error| error.to_string())
    }

    #[test]
    fn keys_become_options() {
        let words = of_agent("data_dir = '/d'\r\nspool-bytes = 4096\n[label]\nrack = 7\nzone = '--a b'").unwrap();
        assert_eq!(words, ["--data-dir=/d", "--label=rack=7", "--label=zone=--a b", "--spool-bytes=4096"]);
    }

    #[test]
    fn a_flag_is_true_or_false_and_a_typed_label_goes_ahead() {
        assert_eq!(of_agent("measure-self = true\n[label]\ntyped = 'a'").unwrap(), ["--measure-self"]);
        assert!(of_agent("measure-self = false").unwrap().is_empty());
    }

    #[test]
    fn mistakes_are_named_and_a_token_is_not_repeated() {
        assert!(of_agent("nmae = 'a'").unwrap_err().starts_with("unknown key nmae; the keys are data-dir, name"));
        assert!(of_agent("[label]\nversion = 1.10").unwrap_err().contains("version must be text"));
        assert!(of_agent("[label]\njoin = 'secret'").unwrap_err().starts_with("join stands under [label]"));
        for text in ["label = ['a=1', 'b=2']", "label = 'a=1,b=2'"] {
            assert_eq!(of_agent(text).unwrap_err(), LABELS);
        }
        let error = of_agent("\njoin = ubd1_secret").unwrap_err();
        assert!(error.starts_with("line 2: ") && !error.contains("secret"), "{error}");
    }
}
