//! Reads text files and splits paths as Docker does.

use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Normalises line ends and drops a byte-order mark. Invalid UTF-8 becomes U+FFFD, because comments may hold it.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!bytes.contains(&0), "{} is not UTF-8 text: save it as that", path.display());
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Splits `path` into names, resolving `.` and `..`. A `..` cannot leave the root.
pub(crate) fn components(path: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    names
}
