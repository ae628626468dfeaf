//! Turning reports into tables, CSV and JSON. A report looks the same wherever it was made.

pub mod cluster;
pub mod counters;
mod csv;
pub mod diff;
pub mod doctor;
mod frame;
pub mod heat_map;
pub mod history;
pub mod memory;
mod observed;
mod outliers;
mod output;
pub mod points;
pub mod profile;
pub mod progress;
mod reading;
pub mod requests;
mod rules;
mod table;
mod terminal;
pub mod timeline;
pub mod units;
mod why;

use std::borrow::Cow;
use std::cell::RefCell;
use std::io::{ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anstyle::Style;
use anyhow::{Context, Result};
pub use output::Output;
pub use table::{Column, Table, cut};
use terminal::Terminal;
use ubdiag_protocol::report::Coverage;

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

tokio::task_local! {
    static CAPTURED: RefCell<String>;
}

/// Runs `command`, and returns what it would have printed.
pub async fn capture(command: impl Future<Output = Result<()>>) -> Result<String> {
    CAPTURED.scope(RefCell::default(), async { command.await.map(|()| CAPTURED.with(RefCell::take)) }).await
}

pub fn is_captured() -> bool {
    CAPTURED.try_with(|_| ()).is_ok()
}

pub fn print(text: &str) -> Result<()> {
    if CAPTURED.try_with(|captured| captured.borrow_mut().push_str(text)).is_ok() {
        return Ok(());
    }
    progress::erase();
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
    if !is_captured() {
        progress::erase();
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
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
    Line(String, Style),
    Table(Table),
    /// What the page says in a line, for the CSV file, which has no lines.
    ForCsv(Table),
}

impl Page {
    pub fn new(name: &'static str) -> Self {
        Self { name, parts: Vec::new() }
    }

    pub fn line(self, line: impl Into<String>) -> Self {
        self.styled(Style::new(), [line.into()])
    }

    pub fn styled(mut self, style: Style, lines: impl IntoIterator<Item = String>) -> Self {
        self.parts.extend(lines.into_iter().map(|line| Part::Line(line, style)));
        self
    }

    /// The lines that say which nodes a report covers. All but the first are reasons for doubt.
    pub fn coverage(self, coverage: &Coverage) -> Self {
        let mut lines = frame::coverage_lines(coverage).into_iter();
        self.lines(lines.next()).styled(terminal::WARNING, lines)
    }

    pub fn lines(self, lines: impl IntoIterator<Item = String>) -> Self {
        self.styled(Style::new(), lines)
    }

    pub fn table(mut self, table: Table) -> Self {
        self.parts.push(Part::Table(table));
        self
    }

    pub fn for_csv(mut self, table: Option<Table>) -> Self {
        self.parts.extend(table.map(Part::ForCsv));
        self
    }

    fn tables(&self) -> impl Iterator<Item = &Table> {
        self.parts
            .iter()
            .filter_map(|part| if let Part::Table(table) | Part::ForCsv(table) = part { Some(table) } else { None })
    }

    fn text(&self, terminal: Terminal) -> String {
        let mut text = String::new();
        for part in &self.parts {
            match part {
                Part::Line(line, style) => terminal.write_line(&mut text, &safe(line), *style),
                Part::Table(table) => table.write(&mut text, terminal),
                Part::ForCsv(_) => {}
            }
        }
        text
    }
}
