//! Prints results on standard output, as tables for people or as JSON for programs.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use serde_json::Value;

pub(super) const SIZE_COLUMNS: [(&str, &str); 2] = [("CPU", "cpuCount"), ("MIB", "memoryMB")];

/// Prints `items` whole as JSON, or as a table of `columns`, each a heading and a key.
pub fn print_list(items: &Value, as_table: bool, columns: &[(&str, &str)]) -> Result<()> {
    print(&if as_table { table(items, columns) } else { serde_json::to_string_pretty(items)? })
}

fn table(items: &Value, columns: &[(&str, &str)]) -> String {
    let mut rows: Vec<Vec<String>> = vec![columns.iter().map(|(heading, _)| (*heading).into()).collect()];
    for item in items.as_array().into_iter().flatten() {
        let cells = columns.iter().map(|(_, key)| match item[key].as_u64() {
            Some(size) if key.ends_with("Bytes") => indicatif::HumanBytes(size).to_string(),
            _ => cell(&item[key]),
        });
        rows.push(cells.collect());
    }
    let widths: Vec<usize> = (0..columns.len())
        .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0))
        .collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        Value::String(text) => match text.parse::<jiff::Timestamp>() {
            Ok(time) => format!("{time:.0}"),
            Err(_) => as_text(text),
        },
        other => other.to_string(),
    }
}

/// Replaces control characters, so that text from a user or a guest cannot drive the terminal.
pub(super) fn as_text(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Unlike `println!`, this returns an error instead of panicking when the pipe is closed.
pub(super) fn print(line: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{line}")?)
}

pub(super) async fn print_body(mut response: reqwest::Response) -> Result<()> {
    while let Some(chunk) = response.chunk().await.context("the reply broke off: try again")? {
        std::io::stdout().write_all(&chunk)?;
    }
    Ok(std::io::stdout().flush()?)
}

/// Whether the reader of standard output has gone, as in `aenv ls | head -1`.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_hold_only_text() {
        let items = serde_json::json!([{"a": "é\u{1B}[2J", "b": [1, 2]}, {"b": "2026-01-01T00:00:00.5Z"}]);
        assert_eq!(
            table(&items, &[("A", "a"), ("B", "b")]),
            "A      B\né [2J  1, 2\n-      2026-01-01T00:00:00Z"
        );
    }
}
