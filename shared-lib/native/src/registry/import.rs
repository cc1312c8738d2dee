//! Reads devices from a CSV file, as a spreadsheet or a person would save it.

use std::{borrow::Cow, cmp::Reverse, collections::HashMap, fmt};

use csv::{Position, ReaderBuilder, StringRecord, Trim};

use super::{
    Change,
    footer::{self, Doubt, Footers},
    header::{Column, Headings},
};
use crate::{Error, Result, spreadsheet};

const SEPARATORS: [u8; 4] = *b",;\t|";
const MAX_TITLE_LINES: usize = 20;

/// Why none of a file is imported.
#[derive(Debug, PartialEq)]
pub struct BadFile {
    message: String,
    /// Whether renaming or skipping a column may mend it.
    pub is_about_column: bool,
}

struct Row {
    line: u64,
    change: Change,
    doubt: Doubt,
}

/// A file whose every row is sound.
pub struct DeviceFile<'f> {
    text: &'f str,
    headings: &'f Headings,
    separator: u8,
    header: Position,
    columns: Vec<Column>,
    /// How many changes it has.
    pub rows: usize,
}

/// The header row needs a `device` column. `client` binds a client id, and each other column is a
/// tag group. An empty cell changes nothing.
pub fn read_csv<'f>(text: &'f str, headings: &'f Headings) -> Result<DeviceFile<'f>, BadFile> {
    let mut file = DeviceFile::at_header(text, headings)?;
    let (mut count, mut bound) = (0, HashMap::<Box<str>, (Box<str>, u64)>::new());
    let mut footers = Footers::default();
    for row in file.read() {
        let Row { line, change, doubt } = row?;
        if doubt == Doubt::Certain {
            return Err(BadFile::footer(line, change.device()));
        }
        footers.note(line, change.device(), doubt);
        if let Some(client) = change.bound() {
            let (first, first_line) =
                bound.entry(client.into()).or_insert_with(|| (change.device().into(), line));
            if **first != *change.device() {
                let device = change.device();
                let cause = format!(
                    "the client {client:?} is given to {device:?}, and on line {first_line} to {first:?}"
                );
                return Err(BadFile::at(line, cause, false));
            }
        }
        count += 1;
    }
    file.rows = count;
    footers.first().map_or(Ok(file), |(line, id)| Err(BadFile::footer(line, id)))
}

impl<'f> DeviceFile<'f> {
    /// One for each row, with its line.
    pub fn changes(&self) -> impl Iterator<Item = (u64, Change)> {
        self.read().flatten().map(|row| (row.line, row.change))
    }

    /// What each column is read as.
    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().filter_map(|column| match column {
            Column::Device => Some("device"),
            Column::Client => Some("client"),
            Column::Group(group) => Some(&**group),
            Column::Skipped | Column::Unnamed => None,
        })
    }

    fn at_header(text: &'f str, headings: &'f Headings) -> Result<Self, BadFile> {
        let candidates = SEPARATORS.into_iter().rev().flat_map(|separator| {
            let first = records(text, separator).take(MAX_TITLE_LINES);
            first.filter(|row| headings.has_device(row)).map(move |row| (separator, row))
        });
        let named = |row: &StringRecord| row.iter().filter(|cell| !cell.is_empty()).count();
        // A title may be the one word `device`, and a later row may have that word as a value.
        let best = candidates
            .max_by_key(|(_, row)| (named(row) > 1, Reverse(position(row).line()), named(row)));
        let (separator, row) = best.ok_or_else(|| BadFile {
            message: "expected a header row with a `device` column, such as device,client,factory"
                .into(),
            is_about_column: true,
        })?;
        let header = position(&row);
        if let Some(absent) = headings.absent_from(&row) {
            return Err(BadFile::at(
                header.line(),
                format!("there is no column {absent:?}"),
                false,
            ));
        }
        let columns =
            headings.columns(&row).map_err(|error| BadFile::at(header.line(), error, true))?;
        Ok(Self { text, headings, separator, header, columns, rows: 0 })
    }

    fn read(&self) -> impl Iterator<Item = Result<Row, BadFile>> {
        let rows = records(self.text, self.separator)
            .skip_while(|row| position(row).record() <= self.header.record());
        let is_read = |(place, cell): (usize, &str)| {
            !cell.is_empty() && self.columns.get(place) != Some(&Column::Skipped)
        };
        let (mut next_line, mut is_set_apart) = (None, false);
        rows.filter(move |row| row.iter().enumerate().any(is_read)).filter_map(move |row| {
            let line = self.line_of(&row);
            is_set_apart |= next_line.replace(line + 1).is_some_and(|next| next < line);
            match self.check_quotes(&row).and_then(|()| self.repeats_header(&row)) {
                Ok(true) => None,
                Ok(false) => Some(self.row(&row, line, is_set_apart)),
                Err(error) => Some(Err(BadFile::at(line, error, false))),
            }
        })
    }

    /// The reader's position is where the row before ended, which may be before its line breaks.
    fn line_of(&self, row: &StringRecord) -> u64 {
        let rest = self.text.bytes().skip(position(row).byte() as usize);
        let breaks =
            rest.take_while(|byte| matches!(byte, b'\r' | b'\n')).filter(|&byte| byte == b'\n');
        position(row).line() + breaks.count() as u64
    }

    /// The reader takes a stray quote for the start of a cell that runs over the rows after it.
    fn check_quotes(&self, row: &StringRecord) -> Result<()> {
        let rest = self.text.get(position(row).byte() as usize..).unwrap_or_default();
        let is_closed = |cell: &str| {
            let written = rest.split_once(&cell.replace('"', "\"\""));
            written.is_some_and(|(_, after)| after.trim_start().starts_with('"'))
        };
        let is_sound = row.iter().filter(|cell| cell.contains(['\n', '\r'])).all(is_closed);
        is_sound.ok_or_else(|| Error::invalid("a quote opens a cell and is not closed"))
    }

    /// Files that were joined repeat their header. Under another one, the rows would be misread.
    fn repeats_header(&self, row: &StringRecord) -> Result<bool> {
        let own = self.headings.has_device(row).then(|| self.headings.columns(row).ok()).flatten();
        let Some(own) = own else { return Ok(false) };
        // A device may have a tag whose value is "device", so that word alone makes no header.
        let shared =
            own.iter().filter(|&one| *one != Column::Unnamed && self.columns.contains(one));
        let device_index = |all: &[Column]| all.iter().position(|one| *one == Column::Device);
        match shared.count() > 1 || device_index(&own) == device_index(&self.columns) {
            true if own != self.columns => {
                Err(Error::invalid("this is a second header, with other columns"))
            }
            is_header => Ok(is_header),
        }
    }

    fn row(&self, row: &StringRecord, line: u64, is_set_apart: bool) -> Result<Row, BadFile> {
        let bad_row = |error| BadFile::at(line, error, false);
        // Such as a footer, or a row with another separator, which would become a device.
        if row.len() == 1 && self.columns.len() > 1 {
            let cause =
                format!("expected {} cells, found one: {:?}", self.columns.len(), row.as_slice());
            return Err(BadFile::at(line, cause, false));
        }
        let device = self.columns.iter().zip(row).find(|(column, _)| **column == Column::Device);
        let id = device.map_or("", |(_, cell)| cell);
        let mut change = value(id).and_then(|device| Change::to(&device)).map_err(bad_row)?;
        for (index, cell) in row.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            match self.columns.get(index) {
                Some(Column::Device | Column::Skipped) => {}
                Some(Column::Client) => {
                    value(cell).and_then(|it| change.bind(&it)).map_err(bad_row)?;
                }
                Some(Column::Group(group)) => {
                    value(cell).and_then(|it| change.set(group, &it)).map_err(|error| {
                        BadFile::at(line, format!("{error}, in the column `{group}`"), true)
                    })?;
                }
                Some(Column::Unnamed) | None => {
                    return Err(BadFile::at(
                        line,
                        format!("{cell:?} in column {} has no heading", index + 1),
                        false,
                    ));
                }
            }
        }
        let is_other = |(column, cell): &(&Column, &str)| {
            !cell.is_empty() && matches!(column, Column::Client | Column::Group(_))
        };
        let others = Vec::from_iter(self.columns.iter().zip(row).filter(is_other).map(|it| it.1));
        // An id that is written as text is meant as one.
        let is_plain = id == change.device();
        let doubt = if is_plain { footer::doubt(id, &others, is_set_apart) } else { Doubt::None };
        Ok(Row { line, change, doubt })
    }
}

fn value(cell: &str) -> Result<Cow<'_, str>> {
    spreadsheet::check_not_rounded(cell).map(|()| spreadsheet::value(cell))
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut reader = ReaderBuilder::new();
    reader.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    // Reading flexible rows from text cannot fail.
    reader.from_reader(text.as_bytes()).into_records().flatten()
}

fn position(row: &StringRecord) -> Position {
    row.position().cloned().unwrap_or_else(Position::new)
}

impl BadFile {
    fn at(line: u64, cause: impl fmt::Display, is_about_column: bool) -> Self {
        Self { message: format!("line {line}: {cause}"), is_about_column }
    }

    fn footer(line: u64, id: &str) -> Self {
        let quoted = spreadsheet::quoted(id);
        let remedy = format!("delete the row or, if it is a device, write its id as {quoted}");
        Self::at(line, format!("{id:?} looks like a total or a note; {remedy}"), false)
    }
}

impl fmt::Display for BadFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
