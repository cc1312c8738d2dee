//! What the headings of a device CSV mean.

use csv::StringRecord;

use super::change::group_name;
use crate::{Error, Result, spreadsheet};

/// Before a heading, it says that the column is a tag group, whatever its name.
const GROUP_MARK: &str = "tag:";

#[derive(PartialEq)]
pub enum Column {
    Device,
    Client,
    Group(String),
    Skipped,
    Unnamed,
}

/// Headings that are to be read as another, or not at all. Case and spacing do not matter.
#[derive(Default)]
pub struct Headings {
    pub renamed: Vec<(String, String)>,
    pub skipped: Vec<String>,
}

impl Headings {
    pub(super) fn has_device(&self, row: &StringRecord) -> bool {
        row.iter().any(|cell| self.read(cell).is_some_and(names_device))
    }

    pub(super) fn columns(&self, header: &StringRecord) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        for cell in header {
            let column = self.read(cell).map_or(Ok(Column::Skipped), column);
            let column =
                column.map_err(|error| Error::invalid(format!("the column {cell:?}: {error}")))?;
            if !matches!(column, Column::Unnamed | Column::Skipped) && columns.contains(&column) {
                return Err(Error::invalid(format!("the column {cell:?} is there twice")));
            }
            columns.push(column);
        }
        Ok(columns)
    }

    /// One that is to be renamed or skipped, and that the header lacks.
    pub(super) fn absent_from(&self, header: &StringRecord) -> Option<&str> {
        let mut named = self.renamed.iter().map(|(old, _)| old).chain(&self.skipped);
        named.find(|name| !header.iter().any(|cell| is_same(cell, name))).map(|name| &**name)
    }

    /// `None` if it is skipped.
    fn read<'c>(&'c self, cell: &'c str) -> Option<&'c str> {
        let renamed = self.renamed.iter().find(|(old, _)| is_same(cell, old));
        let is_skipped = self.skipped.iter().any(|name| is_same(cell, name));
        (!is_skipped).then(|| renamed.map_or(cell, |(_, new)| new))
    }
}

/// The heading that is read as this tag group.
pub fn heading_for(group: &str) -> String {
    let is_plain =
        matches!(column(group), Ok(Column::Group(_))) && spreadsheet::text(group) == group;
    if is_plain { group.to_owned() } else { [GROUP_MARK, group].concat() }
}

pub fn names_device(cell: &str) -> bool {
    let names = ["device", "device_id", "device id", "device-id", "deviceid"];
    names.iter().any(|name| without_bom(cell).eq_ignore_ascii_case(name))
}

fn column(heading: &str) -> Result<Column> {
    Ok(match &*letters(heading).collect::<String>() {
        _ if names_device(heading) => Column::Device,
        "client" | "client_id" | "client-id" | "clientid" => Column::Client,
        "" => Column::Unnamed,
        group => Column::Group(group_name(group.trim_prefix(GROUP_MARK))?),
    })
}

fn is_same(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

/// In lower case, with `_` between words.
fn letters(heading: &str) -> impl Iterator<Item = char> {
    let words = without_bom(heading).split_whitespace();
    words
        .flat_map(|word| ['_'].into_iter().chain(word.chars()))
        .skip(1)
        .flat_map(char::to_lowercase)
}

/// The header of a file that was joined to another keeps its byte-order mark.
fn without_bom(cell: &str) -> &str {
    cell.trim_start_matches('\u{feff}').trim_matches('"')
}
