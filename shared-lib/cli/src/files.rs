//! Reads the files and the arguments that people give.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use encoding_rs::{Encoding, UTF_8};
use weir_core::config::Policy;

#[derive(clap::Args)]
pub struct EncodingArg {
    /// The file's encoding, such as gbk, shift_jis or windows-1252. A byte-order mark overrules it.
    #[arg(long, value_name = "NAME", default_value = "utf-8", value_parser = encoding)]
    encoding: &'static Encoding,
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("expected an encoding, such as gbk or windows-1252")
}

impl EncodingArg {
    pub fn read(&self, path: &Path) -> Result<String> {
        let remedy = "if it is a spreadsheet, such as .xlsx, save as CSV; if it is text in another \
                      encoding, give --encoding, such as gbk, windows-1252 or utf-16le";
        read_as(path, self.encoding, remedy)
    }
}

/// UTF-8, or UTF-16 with a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    read_as(path, UTF_8, "save it as UTF-8")
}

/// `-` is standard input.
fn read_as(path: &Path, encoding: &'static Encoding, remedy: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let read = if path == "-" {
        io::stdin().read_to_end(&mut bytes)
    } else {
        File::open(path).and_then(|mut file| file.read_to_end(&mut bytes))
    };
    read.with_context(|| format!("cannot read {}", path.display()))?;
    let (text, used, is_malformed) = encoding.decode(&bytes);
    ensure!(
        !is_malformed && !text.contains('\0'),
        "{} is not {} text; {remedy}",
        path.display(),
        used.name()
    );
    Ok(text.into_owned())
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
