//! Keeps the cells of a CSV as text when a spreadsheet opens it, and reads such cells back.

use std::borrow::Cow;

use crate::{Error, Result};

/// A spreadsheet shows a longer whole number rounded, or with an exponent.
const MAX_DIGITS: usize = 11;
const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

/// What would run as a formula gets an apostrophe. What would be turned into another number, a date
/// or a truth value, or would lose its spaces, is written as `="007"`.
pub fn text(value: &str) -> Cow<'_, str> {
    let is_truth = ["true", "false"].iter().any(|word| value.eq_ignore_ascii_case(word));
    if value.trim() != value {
        quoted(value).into()
    } else if needs_apostrophe(value) {
        format!("'{value}").into()
    } else if is_converted(value) || is_truth {
        quoted(value).into()
    } else {
        value.into()
    }
}

/// A formula whose result is this text.
pub(crate) fn quoted(value: &str) -> String {
    format!("=\"{}\"", value.replace('"', "\"\""))
}

/// The value that [`text`] has written as this cell.
pub(crate) fn value(cell: &str) -> Cow<'_, str> {
    match cell.strip_circumfix("=\"", '"') {
        Some(inner) => inner.replace("\"\"", "\"").into(),
        None => {
            cell.strip_prefix('\'').filter(|rest| needs_apostrophe(rest)).unwrap_or(cell).into()
        }
    }
}

/// Refuses a long number that a spreadsheet has written without its last digits: `8.61234E+14`.
pub(crate) fn check_not_rounded(cell: &str) -> Result<()> {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_rounded = cell.split_once("E+").is_some_and(|(mantissa, exponent)| {
        let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, "0"));
        whole.len() == 1 && [whole, fraction, exponent].into_iter().all(is_digits)
    });
    if is_rounded {
        let remedy = "format the column as text, enter its values again, and save";
        return Err(Error::invalid(format!(
            "a spreadsheet has rounded {cell} and lost its last digits; {remedy}"
        )));
    }
    Ok(())
}

fn needs_apostrophe(value: &str) -> bool {
    value.starts_with(['=', '+', '-', '@', '\''])
}

fn is_converted(value: &str) -> bool {
    let is_plain_number = value.len() <= MAX_DIGITS
        && value.bytes().all(|byte| byte.is_ascii_digit())
        && (value == "0" || !value.starts_with('0'));
    let word = value.trim_matches(|c: char| !c.is_ascii_alphabetic()).to_ascii_lowercase();
    let is_date = word.bytes().all(|byte| byte.is_ascii_alphabetic())
        && (MONTHS.iter().any(|month| word.starts_with(month)) || ["am", "pm"].contains(&&*word));
    let is_numeric =
        value.bytes().all(|byte| byte.is_ascii_digit() || b" eE+-.,:/%$()".contains(&byte));
    value.contains(|c: char| c.is_ascii_digit()) && !is_plain_number && (is_numeric || is_date)
}
