//! Turning reports into tables, CSV and JSON. A report looks the same wherever it was made.

pub mod cluster;
pub mod counters;
mod csv;
pub mod diff;
pub mod doctor;
pub mod history;
pub mod memory;
mod observed;
mod outliers;
pub mod points;
pub mod profile;
pub mod requests;
mod table;
pub mod timeline;
pub mod units;
mod why;

use std::borrow::Cow;
use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
pub use table::{Column, Table, cut};

use crate::args::Format;

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Standard output was closed, as by `head`. That is no failure.
#[derive(Debug)]
pub struct ReaderLeft;

/// A failure whose message has been printed where scripts expect it.
#[derive(Debug)]
pub struct AlreadySaid;

macro_rules! silent_error {
    ($($name:ident),+) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, _: &mut std::fmt::Formatter) -> std::fmt::Result {
                Ok(())
            }
        }

        impl std::error::Error for $name {}
    )+};
}
silent_error!(ReaderLeft, AlreadySaid);

pub fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn say(line: &str) -> Result<()> {
    print(&format!("{}\n", safe(line)))
}

pub fn print_to_stderr(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

pub fn warn(message: &str) {
    if !IS_QUIET.load(Relaxed) {
        print_to_stderr(&format!("ubdiag: {}\n", safe(message)));
    }
}

pub fn set_quiet(is_quiet: bool) {
    IS_QUIET.store(is_quiet, Relaxed);
}

/// Control characters, line separators and the marks that reorder a line: a terminal would act on them.
fn is_unsafe(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with what a terminal would act on spelled out.
pub fn safe(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars()
        .map(|letter| if is_unsafe(letter) { letter.escape_default().to_string() } else { letter.into() })
        .collect()
}

/// A report in both of its forms. Only the one that is wanted is made.
pub trait Report {
    fn page(&self) -> Page;
    fn json(&self) -> String;
    /// What the CSV file holds, if that is not the page's tables.
    fn csv_table(&self) -> Option<Table> {
        None
    }
}

/// JSON on one line. serde escapes only what JSON demands, which leaves some of what a terminal would act on.
pub fn to_json(value: &impl serde::Serialize) -> String {
    let text = serde_json::to_string(value).expect("reports have string keys and no floats that JSON lacks");
    if !text.contains(is_unsafe) {
        return text;
    }
    text.chars()
        .map(|letter| if is_unsafe(letter) { format!("\\u{:04x}", letter as u32) } else { letter.into() })
        .collect()
}

/// The members of a `json!({...})`.
fn object(json: serde_json::Value) -> serde_json::Map<String, serde_json::Value> {
    if let serde_json::Value::Object(members) = json { members } else { Default::default() }
}

pub struct Page {
    /// Begins the name of the CSV file.
    pub name: &'static str,
    pub parts: Vec<Part>,
}

pub enum Part {
    Line(String),
    Table(Table),
}

impl Page {
    pub fn new(name: &'static str) -> Self {
        Self { name, parts: Vec::new() }
    }

    pub fn line(mut self, line: impl Into<String>) -> Self {
        self.parts.push(Part::Line(line.into()));
        self
    }

    pub fn lines(self, lines: impl IntoIterator<Item = String>) -> Self {
        lines.into_iter().fold(self, Self::line)
    }

    pub fn table(mut self, table: Table) -> Self {
        self.parts.push(Part::Table(table));
        self
    }

    fn tables(&self) -> impl Iterator<Item = &Table> {
        self.parts.iter().filter_map(|part| if let Part::Table(table) = part { Some(table) } else { None })
    }

    fn text(&self) -> String {
        let width = rustix::termios::tcgetwinsize(std::io::stdout())
            .ok()
            .map(|size| usize::from(size.ws_col))
            .filter(|&width| width > 0);
        let mut text = String::new();
        for part in &self.parts {
            match part {
                Part::Line(line) => text.extend([&*safe(line), "\n"]),
                Part::Table(table) => table.write(&mut text, width),
            }
        }
        text
    }
}

/// Where one command's reports go. A command that repeats keeps one CSV file.
pub struct Output {
    is_json: bool,
    csv: Option<csv::Writer>,
    is_repeating: bool,
}

impl Output {
    pub fn new(format: &Format) -> Self {
        Self { is_json: format.json, csv: format.csv.clone().map(csv::Writer::new), is_repeating: false }
    }

    pub fn repeating(format: &Format) -> Self {
        Self { is_repeating: true, ..Self::new(format) }
    }

    pub fn is_json(&self) -> bool {
        self.is_json
    }

    pub fn repeat(&mut self) {
        self.is_repeating = true;
    }

    /// The last report is printed whole, in place of the screen that was drawn over.
    pub fn stop_repeating(&mut self) -> Result<()> {
        let has_drawn = std::mem::take(&mut self.is_repeating) && !self.is_json && std::io::stdout().is_terminal();
        if has_drawn { print("\x1b[H\x1b[J") } else { Ok(()) }
    }

    /// The file is written first, so that it is whole even if the reader of the table has left.
    pub fn emit(&mut self, report: &impl Report) -> Result<()> {
        let page = (self.csv.is_some() || !self.is_json).then(|| report.page());
        if let Some((csv, page)) = self.csv.as_mut().zip(page.as_ref()) {
            let written = match report.csv_table() {
                Some(table) => csv.append(page.name, [&table]),
                None => csv.append(page.name, page.tables()),
            };
            if let Err(error) = written {
                warn(&format!("warning: {error:#}"));
                self.csv = None;
            }
        }
        match page.filter(|_| !self.is_json) {
            None => print(&(report.json() + "\n")),
            // Drawing over the last screen, and not clearing it first, is what avoids flicker.
            Some(page) if self.is_repeating && std::io::stdout().is_terminal() => {
                print(&format!("\x1b[H{}\x1b[J", fit_height(&page.text()).replace('\n', "\x1b[K\n")))
            }
            Some(page) => print(&page.text()),
        }
    }
}

/// What scrolled off the top could not be drawn over.
fn fit_height(text: &str) -> Cow<'_, str> {
    let Ok(size) = rustix::termios::tcgetwinsize(std::io::stdout()) else { return text.into() };
    let (room, mut used) = (usize::from(size.ws_row).saturating_sub(2), 0);
    let fits = |line: &&str| {
        used += unicode_width::UnicodeWidthStr::width(*line).div_ceil(usize::from(size.ws_col).max(1)).max(1);
        used <= room
    };
    let shown: Vec<_> = text.lines().take_while(fits).collect();
    match text.lines().count() - shown.len() {
        hidden if hidden > 0 && room > 0 => {
            format!("{}\n({hidden} more lines; narrow with --filter or --sort)\n", shown.join("\n")).into()
        }
        _ => text.into(),
    }
}
