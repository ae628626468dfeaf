//! `ubdiag.conf`, and what the command line and the environment put ahead of it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use ubdiag_agent::perfpoint::{Recording, Region};

use crate::args::local::{RegionChoice, Settings};

const PLACES: [&str; 3] = ["./config/ubdiag.conf", "./ubdiag.conf", "/etc/ubdiag/ubdiag.conf"];
const KEYS: [&str; 7] = ["name", "shm_name", "data_dir", "history_size", "level_gate", "num_cores", "clock"];

#[derive(Clone, Debug)]
pub struct Config {
    pub region: Region,
    /// Whether the region was chosen by a flag or the environment. Such a region has a history of its own.
    pub is_region_private: bool,
    pub data_dir: PathBuf,
    pub history_size: u32,
    pub recording: Recording,
}

impl Config {
    pub fn for_command(settings: &Settings) -> Result<Self> {
        crate::render::set_quiet(settings.log_level == Some(tracing::Level::ERROR));
        let config = Self::for_region(&settings.region)?;
        let data_dir = settings.data_dir.clone().unwrap_or(config.data_dir);
        Ok(Self { data_dir, history_size: settings.history_size.unwrap_or(config.history_size), ..config })
    }

    pub fn for_region(choice: &RegionChoice) -> Result<Self> {
        let config = match PLACES.into_iter().map(Path::new).find(|path| path.exists()) {
            Some(path) => ubdiag_protocol::files::read_small(path)
                .map_err(Into::into)
                .and_then(|bytes| Self::parse(&bytes))
                .with_context(|| path.display().to_string())?,
            None => Self::default(),
        };
        let from_environment = || {
            let value = std::env::var_os("UBDIAG_SHM_PATH").filter(|value| !value.is_empty())?;
            let region = value.to_str().ok_or("it is not UTF-8").and_then(Region::parse);
            Some(region.map_err(|cause| anyhow!("Invalid value for UBDIAG_SHM_PATH: {} ({cause})", value.display())))
        };
        Ok(match choice.shm_path.or(choice.export).map(Ok).or_else(from_environment).transpose()? {
            Some(region) => Self { region, is_region_private: true, ..config },
            None => config,
        })
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let (mut config, mut section) = (Self::default(), String::new());
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        if text.contains('\0') {
            bail!("it is not text; save it as UTF-8");
        }
        for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
            let line = line.split(['#', ';']).next().unwrap_or_default().trim();
            let (key, rest) = line.split_at(
                line.find(|letter: char| !letter.is_ascii_alphanumeric() && !"_-.".contains(letter))
                    .unwrap_or(line.len()),
            );
            let key = key.to_ascii_lowercase();
            if let Some(name) = line.strip_prefix('[') {
                section = name.trim_end_matches(']').trim().to_ascii_lowercase();
            } else if KEYS.contains(&&*key) && (key != "name" || section == "shm") {
                let value = rest
                    .trim_start()
                    .strip_prefix('=')
                    .with_context(|| format!("line {number}: expected '{key} = VALUE'"))?
                    .trim();
                config
                    .set(&key, value.trim_matches(['"', '\'']))
                    .map_err(|cause| anyhow!("line {number}: invalid value for {key}: {value} ({cause})"))?;
            }
        }
        Ok(config)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), &'static str> {
        let number = || value.parse::<u32>().map_err(|_| "expected a whole number");
        match key {
            _ if value.is_empty() => {}
            "data_dir" => self.data_dir = value.into(),
            "history_size" => self.history_size = number()?,
            "num_cores" => self.recording.cores = Some(number()?).filter(|&cores| cores > 0),
            "level_gate" => self.recording.gate = *[4, 1, 2, 3, 4].get(number()? as usize).ok_or("expected 0 to 4")?,
            "clock" if value.eq_ignore_ascii_case("auto") => self.recording.allow_counter = true,
            "clock" if value.eq_ignore_ascii_case("monotonic") => self.recording.allow_counter = false,
            "clock" => return Err("expected auto or monotonic"),
            _ => self.region = Region::parse(value)?,
        }
        Ok(())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            region: Region::default(),
            is_region_private: false,
            data_dir: "/tmp/ubdiag_data".into(),
            history_size: 30,
            recording: Recording::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "[general]\nname = other\nLevel_Gate = 2 ; 注释\nmaxSlots=192\n\n[SHM]\nname = \"/bench\" # here\nhistory_size=7";

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [TEXT.as_bytes(), windows.as_bytes(), &utf16, &encoding_rs::GBK.encode(TEXT).0] {
            let config = Config::parse(bytes).unwrap();
            assert_eq!((config.region.name(), config.recording.gate, config.history_size), ("bench", 2, 7));
        }
    }

    #[test]
    fn a_known_key_is_never_misread_in_silence() {
        for (text, message) in [
            ("\nlevel_gate: 2", "line 2: expected"),
            ("level_gate = 9", "0 to 4"),
            ("history_size = 1,000", "whole number"),
        ] {
            assert!(Config::parse(text.as_bytes()).unwrap_err().to_string().contains(message), "{text}");
        }
    }
}
