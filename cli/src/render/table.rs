//! Tables in UbDiag's layout: one space first, two between columns, and dashes under a left-aligned header.

use std::borrow::Cow;

use anstyle::Style;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::safe;
use super::terminal::{FAINT, HEADING, Terminal};

/// No name is cut to less than this.
const NARROWEST: usize = 7;

#[derive(Clone, Debug)]
pub struct Column {
    pub header: Cow<'static, str>,
    width: usize,
    pub is_number: bool,
    aligns_right: bool,
    may_be_cut: bool,
    /// In a terminal that is too narrow, the columns with the highest rank go first. Rank 0 always stays.
    rank: u8,
}

impl Column {
    pub fn text(header: impl Into<Cow<'static, str>>, width: usize) -> Self {
        Self { header: header.into(), width, is_number: false, aligns_right: false, may_be_cut: true, rank: 0 }
    }

    pub fn number(header: impl Into<Cow<'static, str>>, width: usize) -> Self {
        Self { is_number: true, aligns_right: true, may_be_cut: false, ..Self::text(header, width) }
    }

    pub fn align_left(&mut self) {
        self.aligns_right = false;
    }

    pub fn uncut(self) -> Self {
        Self { may_be_cut: false, ..self }
    }

    /// For tables that need not look like UbDiag's: no wider than its contents, and dispensable by `rank`.
    pub fn flexible(self, rank: u8) -> Self {
        Self { rank, width: 0, ..self }
    }
}

pub struct Table {
    pub columns: Vec<Column>,
    /// Row by row.
    pub cells: Vec<String>,
    /// Keeps the columns' widths whatever is in them.
    is_fixed: bool,
    ends_with_blank_line: bool,
}

impl Table {
    pub fn new(columns: impl IntoIterator<Item = Column>) -> Self {
        Self { columns: columns.into_iter().collect(), cells: Vec::new(), is_fixed: false, ends_with_blank_line: true }
    }

    /// With `#` as its first column, which [`push_numbered`](Self::push_numbered) fills.
    pub fn numbered(columns: impl IntoIterator<Item = Column>) -> Self {
        Self::new([Column::number("#", 4)].into_iter().chain(columns))
    }

    pub fn fixed(self) -> Self {
        Self { is_fixed: true, ends_with_blank_line: false, ..self }
    }

    /// Lets a fixed table's columns grow after all.
    pub fn widening(self) -> Self {
        Self { is_fixed: false, ..self }
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = String>) {
        self.cells.extend(cells);
        debug_assert!(self.cells.len().is_multiple_of(self.columns.len()));
    }

    pub fn push_numbered(&mut self, cells: impl IntoIterator<Item = String>) {
        self.push([(self.rows().len() + 1).to_string()].into_iter().chain(cells));
    }

    pub fn rows(&self) -> std::slice::Chunks<'_, String> {
        self.cells.chunks(self.columns.len())
    }

    pub fn write<'a>(&'a self, out: &mut String, terminal: Terminal) {
        let terminal_width = terminal.width;
        let mut widths: Vec<_> = self.columns.iter().map(|column| column.width.max(width_of(&column.header))).collect();
        for row in self.rows().filter(|_| !self.is_fixed) {
            widths.iter_mut().zip(row).for_each(|(width, cell)| *width = width_of(cell).max(*width));
        }
        let mut shown: Vec<_> = (0..widths.len()).collect();
        while terminal_width.is_some_and(|room| shown.iter().map(|&at| widths[at] + 2).sum::<usize>() > room)
            && let Some(place) = (0..shown.len())
                .filter(|&place| self.columns[shown[place]].rank > 0)
                .max_by_key(|&place| self.columns[shown[place]].rank)
        {
            shown.remove(place);
        }
        // Then the longest names give way, except in UbDiag's own tables.
        let is_flexible = self.columns.iter().any(|column| column.rank > 0);
        while terminal_width
            .is_some_and(|room| is_flexible && shown.iter().map(|&at| widths[at] + 2).sum::<usize>() > room)
            && let Some(&at) = shown
                .iter()
                .filter(|&&at| self.columns[at].may_be_cut && widths[at] > NARROWEST)
                .max_by_key(|&&at| widths[at])
        {
            widths[at] -= 1;
        }
        let mut write_line = |style, cell: &dyn Fn(usize) -> (Cow<'a, str>, bool)| {
            let [begin, end] = terminal.codes(style);
            out.push_str(&begin);
            for (place, &at) in shown.iter().enumerate() {
                let (mut text, aligns_right) = cell(at);
                if is_flexible && width_of(&text) > widths[at] {
                    text = shorten(&safe(&text), widths[at]).into();
                }
                let padding = std::iter::repeat_n(' ', widths[at].saturating_sub(width_of(&text)));
                out.push_str(if place == 0 { " " } else { "  " });
                out.extend(padding.clone().filter(|_| aligns_right));
                out.push_str(&safe(&text));
                out.extend(padding.filter(|_| !aligns_right && place + 1 < shown.len()));
            }
            out.extend([&end, "\n"]);
        };
        write_line(HEADING, &|at| (Cow::Borrowed(&self.columns[at].header), false));
        write_line(FAINT, &|at| ("-".repeat(widths[at]).into(), false));
        self.rows()
            .for_each(|row| write_line(Style::new(), &|at| (Cow::Borrowed(&row[at]), self.columns[at].aligns_right)));
        if shown.len() < widths.len() {
            out.push_str(&format!(" ({} of {} columns; a pipe or --csv has all)\n", shown.len(), widths.len()));
        }
        out.extend(self.ends_with_blank_line.then_some('\n'));
    }
}

fn fitting(letters: impl Iterator<Item = char>, mut room: usize) -> Vec<char> {
    letters
        .take_while(|letter| room.checked_sub(letter.width().unwrap_or(0)).map(|left| room = left).is_some())
        .collect()
}

/// As UbDiag cuts a name that is too long.
pub fn cut(text: &str, width: usize) -> String {
    if width_of(text) <= width {
        text.into()
    } else {
        fitting(safe(text).chars(), width - 1).into_iter().chain(['…']).collect()
    }
}

/// Keeps both ends, since names that differ often do so at their end.
fn shorten(text: &str, width: usize) -> String {
    let (start, end) = (fitting(text.chars(), width.saturating_sub(1) / 2), fitting(text.chars().rev(), width / 2));
    start.into_iter().chain(['…']).chain(end.into_iter().rev()).collect()
}

fn width_of(text: &str) -> usize {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) { text.len() } else { safe(text).width() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_letters_line_up_and_a_narrow_terminal_loses_the_highest_rank_first() {
        let mut table = Table::new([
            Column::text("Name", 0),
            Column::number("A", 3).flexible(1),
            Column::number("B", 0).flexible(2),
        ]);
        table.push(["存储层", "1", "22"].map(String::from));
        table.push(["\x1b", "333", "4"].map(String::from));
        let text = |width| {
            let mut text = String::new();
            table.write(&mut text, Terminal { width, ..Terminal::default() });
            text
        };
        assert_eq!(text(None), " Name    A    B\n ------  ---  --\n 存储层    1  22\n \\u{1b}  333   4\n\n");
        assert_eq!(shorten("load-5b19-0007", 8), "loa…0007");
        assert!(text(Some(14)).starts_with(" Name    A\n ------  ---\n"));
    }
}
