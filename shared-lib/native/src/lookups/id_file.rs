//! Reads a file of ids, one to a line, as a spreadsheet or a person would save it.

use weir_core::lookups::IdKind;

use crate::{Error, Result};

/// Every id in its one spelling. A line that is no id is an error, unless it is a title: one
/// before the first id that starts with a letter or `#` and has a word in it.
pub fn read_ids(file: &str, kind: IdKind) -> Result<Vec<String>> {
    let mut ids = Vec::new();
    let lines = file.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    for (index, line) in lines.enumerate() {
        let cell = line.trim_matches(|c: char| c.is_whitespace() || matches!(c, ',' | ';'));
        let unquoted = cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"'));
        let cell = unquoted.map_or(cell.to_owned(), |cell| cell.replace("\"\"", "\""));
        match kind.parse(cell.as_bytes()) {
            _ if cell.is_empty() => {}
            // Quotes and outer spaces may be part of a text id. An id too many costs nothing.
            Some(id) if kind == IdKind::Text && id != line => ids.extend([id, line.to_owned()]),
            Some(id) => ids.push(id),
            None if ids.is_empty() && kind != IdKind::Text && is_title(&cell) => {}
            None => {
                let (number, shown) = (index + 1, cell.chars().take(60).collect::<String>());
                return Err(Error::invalid(format!(
                    "line {number}: expected one id of type {kind}, found {shown:?}"
                )));
            }
        }
    }
    if ids.is_empty() {
        return Err(Error::invalid(format!("the file has no ids of type {kind}")));
    }
    Ok(ids)
}

fn is_title(line: &str) -> bool {
    let could_be_a_mangled_uuid = line.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    line.starts_with(|c: char| c.is_alphabetic() || c == '#') && !could_be_a_mangled_uuid
}
