//! What processes have to say besides their figures.

use ubdiag_protocol::report::ProcessName;

pub fn first_failure(failures: &[(ProcessName, String)]) -> Option<anyhow::Error> {
    condense(failures.to_vec()).into_iter().next().map(anyhow::Error::msg)
}

/// A thousand nodes with the same trouble take one line.
pub fn condense(mut notes: Vec<(ProcessName, String)>) -> Vec<String> {
    const MOST: usize = 20;
    notes.sort();
    let mut counted = Vec::from_iter(notes.into_iter().map(|(process, note)| (process, note, 0)));
    let without_figures = |(_, note, _): &(_, String, _)| note.replace(|letter: char| letter.is_ascii_digit(), "");
    ubdiag_protocol::report::merge_by_key(&mut counted, without_figures, |first, _| first.2 += 1);
    let more =
        counted.len().checked_sub(MOST).filter(|&more| more > 0).map(|more| format!("{more} more notes are left out"));
    let line = |(process, note, others)| match others {
        0 => format!("{process}: {note}"),
        others => format!("{process} and {others} more: {note}"),
    };
    counted.into_iter().take(MOST).map(line).chain(more).collect()
}
