//! Prints data, for people or as JSON.

use std::{
    io::{self, BufWriter, Write},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use weir_core::Micros;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// One object, a field to a line.
    pub fn fields(self, data: &impl Serialize) -> Result<()> {
        if self.json {
            return print_json(data);
        }
        let data = serde_json::to_value(data)?;
        let fields = data.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        print_columns(
            &fields.map(|(name, value)| vec![name.clone(), cell(value)]).collect::<Vec<_>>(),
        )
    }

    /// Objects of one shape, each on a line.
    pub fn table(self, rows: &[impl Serialize], if_empty: &str) -> Result<()> {
        if self.json {
            return print_json(&rows);
        }
        let mut lines = Vec::with_capacity(rows.len() + 1);
        for row in rows {
            let Value::Object(row) = serde_json::to_value(row)? else { continue };
            if lines.is_empty() {
                lines.push(row.keys().map(|name| name.to_uppercase()).collect());
            }
            lines.push(row.values().map(cell).collect());
        }
        if lines.is_empty() { print(if_empty) } else { print_columns(&lines) }
    }
}

pub fn print(text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}

pub fn print_json(data: &impl Serialize) -> Result<()> {
    let mut out = BufWriter::new(io::stdout());
    serde_json::to_writer_pretty(&mut out, data).map_err(io::Error::from)?;
    writeln!(out)?;
    Ok(out.flush()?)
}

/// Whether the output went to a pipe, such as `head`, that has read enough.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// The error with its causes. Those of a store's error are left out, since they may quote a row.
pub fn describe_error(error: &anyhow::Error) -> String {
    let last =
        error.chain().position(|cause| cause.is::<weir_native::Error>()).unwrap_or(usize::MAX);
    Vec::from_iter(error.chain().take(last.saturating_add(1)).map(ToString::to_string)).join(": ")
}

pub fn format_time(at: SystemTime) -> String {
    humantime::format_rfc3339_seconds(at).to_string()
}

pub fn format_epoch(at: Micros) -> String {
    format_time(UNIX_EPOCH + Duration::from_micros(at))
}

pub fn format_duration(micros: Micros) -> String {
    humantime::format_duration(Duration::from_millis(micros.div_ceil(1000))).to_string()
}

fn print_columns(lines: &[Vec<String>]) -> Result<()> {
    let columns = 0..lines.first().map_or(0, Vec::len);
    let width = |column| {
        lines.iter().flat_map(|line| line.get(column)).map(|c: &String| c.chars().count()).max()
    };
    let widths: Vec<usize> = columns.filter_map(width).collect();
    let mut out = BufWriter::new(io::stdout());
    for line in lines {
        let cells = line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(out, "{}", cells.collect::<String>().trim_end())?;
    }
    Ok(out.flush()?)
}

/// Much of this text was written by clients, so control characters are escaped.
fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            let pairs = fields.iter().map(|(name, value)| format!("{name}={}", cell(value)));
            pairs.collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    };
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().collect() } else { c.to_string() })
        .collect()
}
