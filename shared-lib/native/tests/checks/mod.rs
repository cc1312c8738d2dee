//! What must hold of each reader on any text. The fuzz targets and the property tests share these.

use weir_core::lookups::IdKind;
use weir_native::{
    Redis,
    lookups::read_ids,
    registry::{Headings, read_csv},
};

pub const ALL: [fn(&str); 3] = [devices, ids, urls];

/// A byte-order mark changes nothing.
pub fn devices(file: &str) {
    let read = |file: &str| {
        let headings = Headings::default();
        read_csv(file, &headings).ok().map(|file| Vec::from_iter(file.changes().map(|(_, it)| it)))
    };
    let changes = read(file);
    if !file.starts_with('\u{feff}') {
        assert_eq!(changes, read(&format!("\u{feff}{file}")));
    }
}

/// Each id comes out in the spelling that a request's would, whatever ends the lines.
pub fn ids(file: &str) {
    for kind in [IdKind::Integer, IdKind::Uuid, IdKind::Text] {
        let ids = read_ids(file, kind).ok();
        assert_eq!(ids, read_ids(&file.replace('\n', "\r\n"), kind).ok());
        for id in ids.into_iter().flatten() {
            assert_eq!(kind.parse(id.as_bytes()), Some(id));
        }
    }
}

/// A URL may hold a password, so every refusal is the same text.
pub fn urls(url: &str) {
    if let Err(error) = Redis::new(url) {
        assert_eq!(Some(error), Redis::new("").err());
    }
}
