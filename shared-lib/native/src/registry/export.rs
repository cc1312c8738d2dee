//! Writes devices as a CSV file that a spreadsheet keeps as text, and that imports again unchanged.

use std::{borrow::Cow, collections::BTreeSet, io};

use super::{
    Entry,
    footer::{self, Doubt},
    header,
};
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
            let others = Vec::from_iter([client].into_iter().chain(tags).map(cell));
            csv.write_field(&*id_cell(&device.id, &others))?;
            for cell in others {
                csv.write_field(&*cell)?;
            }
            csv.write_record(None::<&str>)?;
        }
    }
    csv.flush()
}

/// No row may pass for a footer.
fn id_cell<'i>(id: &'i str, others: &[Cow<str>]) -> Cow<'i, str> {
    let others = Vec::from_iter(others.iter().map(|it| &**it).filter(|it| !it.is_empty()));
    match footer::doubt(id, &others, false) {
        Doubt::None => cell(id),
        Doubt::IfUnusual | Doubt::Certain => spreadsheet::quoted(id).into(),
    }
}

/// Nor for a second header.
fn cell(value: &str) -> Cow<'_, str> {
    if header::names_device(value) {
        spreadsheet::quoted(value).into()
    } else {
        spreadsheet::text(value)
    }
}
