//! Tells a report's totals and notes from devices. Such a row has the cells of a device's, so a file
//! that may have one is refused, and no row is ever dropped.

use std::collections::HashSet;

/// What spreadsheets and reports call a sum, in the languages that have the most users.
const TOTALS: [&str; 18] = [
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
    "gesamtergebnis",
    "итого",
    "итог",
    "合计",
    "总计",
    "汇总",
    "合計",
    "합계",
];

/// How far a row looks like something other than a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    None,
    /// Unless a device of the same file has an id of its form.
    IfUnusual,
    Certain,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Form {
    words: usize,
    has_digits: bool,
    has_letters: bool,
}

impl Form {
    fn of(id: &str) -> Self {
        Self {
            words: id.split_whitespace().count(),
            has_digits: id.contains(char::is_numeric),
            has_letters: id.contains(char::is_alphabetic),
        }
    }

    /// As `d1` is, and no label.
    fn is_code(self) -> bool {
        self.words == 1 && self.has_digits && self.has_letters
    }
}

/// `others` are the row's other cells that are not empty. One that is set apart follows an empty row.
pub fn doubt(id: &str, others: &[&str], is_set_apart: bool) -> Doubt {
    let form = Form::of(id);
    let is_error = id == "#N/A" || id.starts_with('#') && id.ends_with(['!', '?']);
    let is_rule = id.starts_with("---") && id.bytes().all(|byte| byte == b'-');
    let (is_phrase, is_alone) = (form.words > 1, others.is_empty());
    let is_suspect = || {
        id.ends_with([':', '：'])
            || is_phrase && is_alone
            || is_set_apart && (is_phrase || is_alone)
            || [id].iter().chain(others).any(|cell| mentions_total(&words_of(cell)))
    };
    if is_error || is_rule || matches!(&words_of(id)[..], only @ [_] if mentions_total(only)) {
        Doubt::Certain
    } else if !form.is_code() && is_suspect() {
        Doubt::IfUnusual
    } else {
        Doubt::None
    }
}

/// In lower case, and without numbers.
fn words_of(cell: &str) -> Vec<String> {
    let words = cell.split([' ', ':', '：']).filter(|word| word.contains(char::is_alphabetic));
    words.map(str::to_lowercase).collect()
}

/// As `Total: 5` and `Shanghai count` do, but not `total-1`.
fn mentions_total(words: &[String]) -> bool {
    [words.first(), words.last()].into_iter().flatten().any(|word| TOTALS.contains(&&**word))
}

/// Weighs one file's doubtful rows against its others.
#[derive(Default)]
pub struct Footers {
    usual: HashSet<Form>,
    /// The first doubtful row of each form, by its line and its id.
    doubtful: Vec<(Form, u64, String)>,
}

impl Footers {
    pub fn note(&mut self, line: u64, id: &str, doubt: Doubt) {
        let form = Form::of(id);
        // No footer comes first.
        if doubt == Doubt::None || self.usual.is_empty() {
            self.usual.insert(form);
        } else if self.doubtful.iter().all(|(own, ..)| *own != form) {
            self.doubtful.push((form, line, id.to_owned()));
        }
    }

    pub fn first(&self) -> Option<(u64, &str)> {
        let mut unusual = self.doubtful.iter().filter(|(form, ..)| !self.usual.contains(form));
        unusual.next().map(|(_, line, id)| (*line, &**id))
    }
}
