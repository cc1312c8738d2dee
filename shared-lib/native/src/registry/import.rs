//! Reads devices from a CSV file, as a spreadsheet or a person would save it.

use csv::{ReaderBuilder, StringRecord, Trim};

use super::{Change, change::group_name};
use crate::{Error, Result};

const SEPARATORS: [u8; 4] = *b",;\t|";
const MAX_TITLE_LINES: usize = 20;

#[derive(PartialEq)]
enum Column {
    Device,
    Client,
    Group(String),
    Unnamed,
}

/// One change for each row. The header row needs a `device` column. `client` binds a client id, and
/// each other column is a tag group. An empty cell changes nothing.
///
/// The whole file is checked first, so one invalid row means that none is applied.
pub fn read_csv(file: &str) -> Result<impl Iterator<Item = Change>> {
    let (separator, header_line, columns) = find_header(file)?;
    let columns = std::sync::Arc::new(columns);
    let changes = move || {
        let columns = columns.clone();
        let rows = rows(file, separator).skip_while(move |row| line_of(row) <= header_line);
        let rows = rows.filter(|row| row.iter().any(|cell| !cell.is_empty()));
        let change = move |row: &StringRecord| match repeats_header(&columns, row) {
            Ok(false) => Some(change(&columns, row)),
            repeats => repeats.err().map(Err),
        };
        rows.filter_map(move |row| Some(change(&row)?.map_err(|error| at_line(&row, &error))))
    };
    changes().try_for_each(|change| change.map(drop))?;
    Ok(changes().flatten())
}

fn rows(file: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut reader = ReaderBuilder::new();
    reader.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    // Reading flexible rows from text cannot fail.
    reader.from_reader(file.as_bytes()).into_records().flatten()
}

fn line_of(row: &StringRecord) -> u64 {
    row.position().map_or(0, csv::Position::record)
}

fn at_line(row: &StringRecord, error: &Error) -> Error {
    Error::invalid(format!("line {}: {error}", row.position().map_or(0, csv::Position::line)))
}

fn find_header(file: &str) -> Result<(u8, u64, Vec<Column>)> {
    let candidates = SEPARATORS.into_iter().rev().flat_map(|separator| {
        let first = rows(file, separator).take(MAX_TITLE_LINES);
        first.filter(|row| row.iter().any(is_device_heading)).map(move |row| (separator, row))
    });
    let named = |row: &StringRecord| row.iter().filter(|cell| !cell.is_empty()).count();
    let best = candidates.max_by_key(|(_, row)| (named(row), std::cmp::Reverse(line_of(row))));
    let (separator, header) = best.ok_or_else(|| {
        Error::invalid(
            "expected a header row with a `device` column, such as device,client,factory",
        )
    })?;
    let columns = columns_of(&header).map_err(|error| at_line(&header, &error))?;
    Ok((separator, line_of(&header), columns))
}

/// Files that were joined repeat their header. Under another one, the rows would be misread.
fn repeats_header(columns: &[Column], row: &StringRecord) -> Result<bool> {
    let own = row.iter().any(is_device_heading).then(|| columns_of(row).ok()).flatten();
    let Some(own) = own else { return Ok(false) };
    // A device may have a tag whose value is "device", so that word alone makes no header.
    let shared = own.iter().filter(|&one| *one != Column::Unnamed && columns.contains(one));
    let device_index = |all: &[Column]| all.iter().position(|one| *one == Column::Device);
    match shared.count() > 1 || device_index(&own) == device_index(columns) {
        true if own != columns => {
            Err(Error::invalid("this is a second header, with other columns"))
        }
        is_header => Ok(is_header),
    }
}

/// The header of a file that was joined to another keeps its byte-order mark.
fn without_bom(cell: &str) -> &str {
    cell.trim_start_matches('\u{feff}').trim_matches('"')
}

fn heading(cell: &str) -> String {
    without_bom(cell).to_lowercase().split_whitespace().collect::<Vec<_>>().join("_")
}

fn is_device_heading(cell: &str) -> bool {
    let names = ["device", "device_id", "device id", "device-id", "deviceid"];
    names.iter().any(|name| without_bom(cell).eq_ignore_ascii_case(name))
}

fn columns_of(header: &StringRecord) -> Result<Vec<Column>> {
    let mut columns = Vec::new();
    for cell in header {
        let column = match heading(cell).as_str() {
            _ if is_device_heading(cell) => Column::Device,
            "client" | "client_id" | "client-id" | "clientid" => Column::Client,
            "" => Column::Unnamed,
            group => Column::Group(group_name(group)?),
        };
        if column != Column::Unnamed && columns.contains(&column) {
            return Err(Error::invalid(format!("the column {cell:?} is there twice")));
        }
        columns.push(column);
    }
    Ok(columns)
}

fn change(columns: &[Column], row: &StringRecord) -> Result<Change> {
    // Such as a footer, or a row with another separator, which would become a device.
    if row.len() == 1 && columns.len() > 1 {
        return Err(Error::invalid(format!(
            "expected {} cells, found one: {:?}",
            columns.len(),
            row.as_slice()
        )));
    }
    let device = columns.iter().zip(row).find(|(column, _)| **column == Column::Device);
    let mut change = Change::to(device.map_or("", |(_, cell)| cell))?;
    for (index, cell) in row.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
        match columns.get(index) {
            Some(Column::Device) => {}
            Some(Column::Client) => change.bind(cell)?,
            Some(Column::Group(group)) => change.set(group, cell)?,
            Some(Column::Unnamed) | None => {
                let column = index + 1;
                return Err(Error::invalid(format!("{cell:?} in column {column} has no heading")));
            }
        }
    }
    Ok(change)
}
