//! Tells a report's totals and notes from devices. Such a row has the shape of a device's, so a file
//! that may have one is refused, and no row is ever dropped.

/// What spreadsheets and reports call a sum, in the languages that have the most users.
const TOTALS: [&str; 17] = [
    "total",
    "totals",
    "subtotal",
    "sum",
    "count",
    "totale",
    "totaal",
    "summe",
    "gesamt",
    "ergebnis",
    "итого",
    "итог",
    "合计",
    "总计",
    "汇总",
    "合計",
    "합계",
];

/// Such as `Total`, `Grand total` and `Total: 5`, but not `total-1`.
pub fn is_total(cell: &str) -> bool {
    let label = cell.to_lowercase();
    let mut words = label.trim_start_matches("grand ").split([' ', ':', '：']);
    words.next().is_some_and(|word| TOTALS.contains(&word))
}

/// Such as `5 rows` or `Printed on Monday`, in a row that has nothing else.
pub fn is_phrase(cell: &str) -> bool {
    cell.contains(char::is_whitespace)
}
