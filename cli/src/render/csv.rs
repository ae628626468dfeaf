//! A table's headers and cells as a CSV file.

use std::borrow::Cow;
use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Table, safe};

pub struct Writer {
    directory: PathBuf,
    file: Option<csv::Writer<File>>,
}

impl Writer {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, file: None }
    }

    pub fn append<'a>(&mut self, name: &str, tables: impl IntoIterator<Item = &'a Table>) -> Result<()> {
        let context = || format!("cannot write a CSV file in {}", self.directory.display());
        for table in tables {
            let file = match &mut self.file {
                Some(file) => file,
                None => self.file.insert(
                    csv::WriterBuilder::new()
                        .flexible(true)
                        .from_writer(create(&self.directory, name).with_context(context)?),
                ),
            };
            let mut write = || {
                file.write_record(table.columns.iter().map(|column| as_text(&column.header).into_owned()))?;
                for row in table.rows() {
                    for (cell, column) in row.iter().zip(&table.columns) {
                        file.write_field(if column.is_number { Cow::from(cell) } else { as_text(cell) }.as_bytes())?;
                    }
                    file.write_record(None::<&[u8]>)?;
                }
                anyhow::Ok(file.flush()?)
            };
            write().with_context(context)?;
        }
        Ok(())
    }
}

/// A second report within the same second gets a name of its own. No file is ever overwritten.
fn create(directory: &std::path::Path, name: &str) -> std::io::Result<File> {
    std::fs::create_dir_all(directory)?;
    let stem = format!("{name}_{}", jiff::ZonedDateTime::now().strftime("%Y%m%d_%H%M%S"));
    let names = std::iter::once(format!("{stem}.csv")).chain((2..1000).map(|number| format!("{stem}_{number}.csv")));
    let mut attempts = names.map(|name| File::create_new(directory.join(name)));
    attempts
        .find(|attempt| !attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists))
        .unwrap_or(Err(ErrorKind::AlreadyExists.into()))
}

/// A leading apostrophe keeps a spreadsheet from running a name as a formula.
fn as_text(cell: &str) -> Cow<'_, str> {
    let cell = safe(cell);
    if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}").into() } else { cell }
}
