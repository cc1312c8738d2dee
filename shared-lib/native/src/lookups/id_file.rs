//! Reads a file of ids, one to a line, as a spreadsheet or a person would save it.

use std::collections::BTreeSet;

use weir_core::lookups::IdKind;

use crate::{Error, Result, spreadsheet};

const SEPARATORS: [char; 3] = [',', ';', '\t'];

/// Every id in canonical form. A line that is no id is an error, unless it is a title: one
/// before the first id that starts with a letter or `#`, and has a word in it but no id.
pub fn read_ids(file: &str, kind: IdKind) -> Result<Vec<String>> {
    let mut ids = Vec::new();
    for (index, line) in file.lines().flat_map(|line| line.split('\r')).enumerate() {
        // On any line, because files get joined.
        let line = line.trim_start_matches('\u{feff}');
        let cell = cell_in(line);
        let at_line = |error| Error::invalid(format!("line {}: {error}", index + 1));
        cells_in(line).try_for_each(spreadsheet::check_not_rounded).map_err(at_line)?;
        match kind.parse(cell.as_bytes()) {
            _ if cell.is_empty() => {}
            Some(_) if kind == IdKind::Text => ids.extend(text_readings(line)),
            Some(id) => ids.push(id),
            None if ids.is_empty() && kind != IdKind::Text && is_title(&cell, kind) => {}
            None => {
                let shown = cell.chars().take(60).collect::<String>();
                return Err(at_line(Error::invalid(format!(
                    "expected one id of type {kind}, found {shown:?}"
                ))));
            }
        }
    }
    if ids.is_empty() {
        return Err(Error::invalid(format!("the file has no ids of type {kind}")));
    }
    Ok(ids)
}

/// Without the space, separators and quotes around it.
fn cell_in(text: &str) -> String {
    let cell = text.trim_matches(|c: char| c.is_whitespace() || SEPARATORS.contains(&c));
    let unquoted = cell.strip_circumfix('"', '"');
    spreadsheet::value(&unquoted.map_or(cell.to_owned(), |cell| cell.replace("\"\"", "\"")))
        .into_owned()
}

/// Quotes, spaces and separators may be part of a text id, or not. Every reading is kept, because
/// an extra id is harmless, but a missing one causes a false 404.
fn text_readings(line: &str) -> BTreeSet<String> {
    let cells = line.split(SEPARATORS).chain(cells_in(line)).chain([line]).map(cell_in);
    let is_id = |reading: &String| IdKind::Text.parse(reading.as_bytes()).is_some();
    cells.chain([line, line.trim()].map(String::from)).filter(is_id).collect()
}

/// Splits at each kind of separator in turn, but not between quotes.
fn cells_in(line: &str) -> impl Iterator<Item = &str> {
    SEPARATORS.into_iter().flat_map(move |separator| {
        let mut is_quoted = false;
        line.split(move |letter| {
            is_quoted ^= letter == '"';
            letter == separator && !is_quoted
        })
    })
}

fn is_title(line: &str, kind: IdKind) -> bool {
    let could_be_a_mangled_uuid = line.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    let has_an_id = cells_in(line).any(|cell| kind.parse(cell_in(cell).as_bytes()).is_some());
    line.starts_with(|c: char| c.is_alphabetic() || c == '#')
        && !could_be_a_mangled_uuid
        && !has_an_id
}
