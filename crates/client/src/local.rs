//! Environment variables and small files on the local host.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result};

pub const DEFAULT_HOME: &str = "/var/lib/aenv";
/// The files in a server's home that hold its key and the URL at which it last listened.
pub const KEY_FILE: &str = "secrets/api-key";
pub const URL_FILE: &str = "run/url";
/// Exists while the server's last start took its key from the environment instead.
pub const GIVEN_KEY_FILE: &str = "secrets/given-api-key";

/// An environment variable, unless it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Reads a file that a person may have edited, and drops any byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = String::from_utf8(bytes)
        .with_context(|| format!("{} is not UTF-8: save it as that", path.display()))?;
    Ok(text.trim_start_matches('\u{FEFF}').to_owned())
}

pub fn private_directory(path: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Replaces `path` in one step with a file that only its owner reads.
pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let directory = path.parent().unwrap_or(path);
        private_directory(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(std::io::Error::from)
    };
    // A full disk has no room for a new file, so overwrite the old one in place.
    let overwrite = |error: std::io::Error| match error.kind() {
        std::io::ErrorKind::StorageFull if path.exists() => {
            let mut file = fs::File::options().write(true).open(path)?;
            file.write_all(text.as_bytes()).and_then(|()| file.set_len(text.len() as u64))
        }
        _ => Err(error),
    };
    write().or_else(overwrite).with_context(|| format!("cannot write {}", path.display()))
}
