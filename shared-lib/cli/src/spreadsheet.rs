//! Keeps the cells of a CSV as text when a spreadsheet opens it.

use std::borrow::Cow;

/// A spreadsheet shows a longer whole number rounded, or with an exponent.
const MAX_DIGITS: usize = 11;

/// What would run as a formula gets an apostrophe. What would be turned into another number, a date
/// or a truth value is written as `="007"`.
pub fn text(value: &str) -> Cow<'_, str> {
    let is_plain_number = value.len() <= MAX_DIGITS
        && value.bytes().all(|byte| byte.is_ascii_digit())
        && (value == "0" || !value.starts_with('0'));
    let is_numeric = value.contains(|c: char| c.is_ascii_digit())
        && value.bytes().all(|byte| byte.is_ascii_digit() || b" eE+-.,:/%$()".contains(&byte));
    let is_truth = ["true", "false"].iter().any(|word| value.eq_ignore_ascii_case(word));
    if value.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r', '\n', '\'']) {
        format!("'{value}").into()
    } else if is_numeric && !is_plain_number || is_truth {
        format!("=\"{value}\"").into()
    } else {
        value.into()
    }
}
