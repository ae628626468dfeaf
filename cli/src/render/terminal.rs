//! What standard output can show, and the screen that repeated reports are drawn on.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use anyhow::Result;
use rustix::process::{Signal, getpid, kill_process};
use tokio::signal::unix::{SignalKind, signal};
use unicode_width::UnicodeWidthStr;

pub const HEADING: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const ALARM: Style = AnsiColor::Red.on_default().bold();

static IS_ON_OWN_SCREEN: AtomicBool = AtomicBool::new(false);

/// The default is a pipe.
#[derive(Clone, Copy, Default)]
pub struct Terminal {
    pub width: Option<usize>,
    pub height: Option<usize>,
    pub has_colour: bool,
}

impl Terminal {
    pub fn of_stdout() -> Self {
        let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok();
        let known = |length: Option<u16>| length.map(usize::from).filter(|&length| length > 0);
        Self {
            width: known(size.map(|size| size.ws_col)),
            height: known(size.map(|size| size.ws_row)),
            has_colour: AutoStream::choice(&std::io::stdout()) != ColorChoice::Never,
        }
    }

    /// What begins and ends `style`.
    pub fn codes(self, style: Style) -> [String; 2] {
        if self.has_colour && !style.is_plain() {
            [format!("{style}"), format!("{style:#}")]
        } else {
            Default::default()
        }
    }

    /// A line that is too long is broken between words, and goes on under its last column. A command is left whole,
    /// since it is there to be copied.
    pub fn write_line(self, out: &mut String, line: &str, style: Style) {
        let [begin, end] = self.codes(style);
        let Some(width) = self.width.filter(|&width| line.width() >= width && !line.contains("  ubdiag ")) else {
            return out.extend([&begin, line, &end, "\n"]);
        };
        let column = line.rfind("  ").map(|gap| line[..gap].width() + 2).filter(|column| 2 * column < width);
        let indent = " ".repeat(column.unwrap_or(3));
        let options = textwrap::Options::new(width - 1)
            .subsequent_indent(&indent)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::wrap(line, options).iter().for_each(|part| out.extend([&begin, &**part, &end, "\n"]));
    }

    /// What scrolled off the top could not be drawn over.
    fn fit_height(self, text: &str) -> String {
        let (Some(width), Some(height)) = (self.width, self.height) else { return text.into() };
        let (room, mut used) = (height.saturating_sub(2), 0);
        let fits = |line: &&str| {
            used += textwrap::core::display_width(line).div_ceil(width).max(1);
            used <= room
        };
        let shown: Vec<_> = text.lines().take_while(fits).collect();
        match text.trim_end().lines().count().saturating_sub(shown.len()) {
            hidden if hidden > 0 && room > 0 => {
                format!("{}\n({hidden} more lines; narrow the report, or pipe it)\n", shown.join("\n"))
            }
            _ => text.into(),
        }
    }
}

pub fn can_redraw(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// The terminal's alternate screen. What was on the terminal comes back when this is dropped, and during Ctrl-Z.
pub struct Screen(());

impl Screen {
    pub fn new() -> Result<Self> {
        static HEARS_SUSPENSIONS: AtomicBool = AtomicBool::new(false);
        if HEARS_SUSPENSIONS.swap(true, Relaxed) {
            return Ok(Self(()));
        }
        let mut suspensions = signal(SignalKind::from_raw(Signal::TSTP.as_raw()))?;
        // It outlives the screen, since a signal that has once been caught stays so.
        tokio::spawn(async move {
            while suspensions.recv().await.is_some() {
                leave_screen();
                let _ = kill_process(getpid(), Signal::STOP);
            }
        });
        Ok(Self(()))
    }

    /// Drawing over the last screen, and not clearing it first, is what avoids flicker.
    pub fn draw(&self, text: &str, terminal: Terminal) -> Result<()> {
        let enter = if IS_ON_OWN_SCREEN.swap(true, Relaxed) { "" } else { "\x1b[?1049h" };
        super::print(&format!("{enter}\x1b[H{}\x1b[J", terminal.fit_height(text).replace('\n', "\x1b[K\n")))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        leave_screen();
    }
}

fn leave_screen() {
    if IS_ON_OWN_SCREEN.swap(false, Relaxed) {
        let _ = super::print("\x1b[?1049l");
    }
}

#[test]
fn a_long_line_goes_on_under_its_last_column() {
    let (terminal, mut text) = (Terminal { width: Some(30), ..Terminal::default() }, String::new());
    terminal.write_line(&mut text, "  When    since node-7 was first seen", Style::new());
    assert_eq!(text, "  When    since node-7 was\n          first seen\n");
}
