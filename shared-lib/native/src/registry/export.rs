//! Writes devices as a CSV file that a spreadsheet keeps as text, and that imports again unchanged.

use std::{borrow::Cow, collections::BTreeSet, io};

use super::{Entry, footer, header};
use crate::spreadsheet;

/// A device with several clients has a row for each.
pub fn write_csv(devices: &[Entry], mut out: impl io::Write) -> io::Result<()> {
    let groups: BTreeSet<&str> =
        devices.iter().flat_map(|it| it.device.tags.keys()).map(|it| &**it).collect();
    // Without this mark, Excel reads the file in the machine's own encoding.
    out.write_all("\u{feff}".as_bytes())?;
    let mut csv = csv::Writer::from_writer(out);
    let headings = groups.iter().map(|group| header::heading_for(group));
    csv.write_record(["device".to_owned(), "client".to_owned()].into_iter().chain(headings))?;
    for Entry { device, clients } in devices {
        for client in clients.iter().map(|it| &**it).chain(clients.is_empty().then_some("")) {
            let tags = groups.iter().map(|group| device.tags.get(*group).map_or("", |it| it));
            csv.write_field(&*id_cell(&device.id, clients.is_empty() && device.tags.is_empty()))?;
            for value in [client].into_iter().chain(tags) {
                csv.write_field(&*cell(value))?;
            }
            csv.write_record(None::<&str>)?;
        }
    }
    csv.flush()
}

/// No row may pass for a footer.
fn id_cell(id: &str, is_bare: bool) -> Cow<'_, str> {
    let may_be_footer = footer::is_total(id) || is_bare && footer::is_phrase(id);
    if may_be_footer { spreadsheet::quoted(id).into() } else { cell(id) }
}

/// Nor for a second header.
fn cell(value: &str) -> Cow<'_, str> {
    if header::names_device(value) {
        spreadsheet::quoted(value).into()
    } else {
        spreadsheet::text(value)
    }
}
