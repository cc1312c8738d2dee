//! Reads the files and the arguments that people give.

use std::{fs, io, path::Path};

use anyhow::{Context, Result, ensure};
use weir_core::config::Policy;

/// `-` is standard input.
pub fn read_text(path: &Path) -> Result<String> {
    let text = if path == "-" { io::read_to_string(io::stdin()) } else { fs::read_to_string(path) };
    let text = text.with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

/// The filter JSON, parsed and as it was written.
pub fn read_config(path: &Path) -> Result<(Policy, String)> {
    let text = read_text(path)?;
    Ok((Policy::compile(text.as_bytes()).with_context(|| path.display().to_string())?, text))
}

/// The value itself, or the content of the file after `file:`.
pub fn secret(value: &str) -> Result<String> {
    match value.strip_prefix("file:") {
        Some(path) => {
            let text = read_text(Path::new(path))?.trim().to_owned();
            // Taking it for no setting would turn encryption off, for one.
            ensure!(!text.is_empty(), "{path} is empty");
            Ok(text)
        }
        None => Ok(value.to_owned()),
    }
}

/// Parses a `NAME=VALUE` argument.
pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
