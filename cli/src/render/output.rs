//! Where one command's reports go.

use anyhow::Result;

use super::terminal::{ALARM, Screen, Terminal, can_redraw};
use super::{Report, csv, print, safe, warn};
use crate::args::Format;

/// A command that repeats keeps one CSV file, and on a terminal draws each report over the last.
pub struct Output {
    is_json: bool,
    csv: Option<csv::Writer>,
    is_repeating: bool,
    /// With the report that is on it.
    screen: Option<(Screen, String)>,
}

impl Output {
    pub fn new(format: &Format) -> Self {
        Self { is_json: format.json, csv: format.csv.clone().map(csv::Writer::new), is_repeating: false, screen: None }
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

    /// So that the last report is printed whole, and stays.
    pub fn stop_repeating(&mut self) {
        (self.is_repeating, self.screen) = (false, None);
    }

    /// On a screen it goes above the last report, which is then out of date.
    pub fn report_outage(&self, cause: &str) -> Result<()> {
        let Some((screen, last)) = &self.screen else {
            warn(cause);
            return Ok(());
        };
        let (terminal, mut text) = (Terminal::of_stdout(), String::new());
        terminal.write_line(&mut text, &format!("Not current: {}", safe(cause)), ALARM);
        screen.draw(&(text + last), terminal)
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
                // Without the screen, so that the warning is not drawn over.
                (self.csv, self.screen) = (None, None);
                warn(&format!("warning: {error:#}"));
            }
        }
        let Some(page) = page.filter(|_| !self.is_json) else { return print(&(report.json() + "\n")) };
        let terminal = Terminal::of_stdout();
        let text = page.text(terminal);
        if !self.is_repeating || !can_redraw(&std::io::stdout()) {
            return print(&text);
        }
        let screen = self.screen.take().map_or_else(Screen::new, |(screen, _)| Ok(screen))?;
        let (screen, text) = self.screen.insert((screen, text));
        screen.draw(text, terminal)
    }
}
