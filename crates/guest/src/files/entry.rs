//! How a file is described to clients.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;
use serde::Serialize;

use crate::account::Accounts;
use crate::error::Context;
use crate::xattr;

/// Users' metadata is kept in extended attributes under this prefix.
pub(super) const METADATA_PREFIX: &str = "user.e2b.";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Entry {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    /// Protobuf writes 64-bit numbers as strings.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: Timestamp,
    is_symlink: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    metadata: BTreeMap<String, String>,
}

impl Entry {
    /// A symlink is reported with its target's type.
    pub(super) fn of(path: &Path, accounts: &Accounts) -> io::Result<Self> {
        let own = path.symlink_metadata().context(path.display())?;
        let target =
            own.is_symlink().then(|| path.canonicalize().or_else(|_| path.read_link())).transpose()?;
        let letter = match own.file_type() {
            kind if kind.is_symlink() => 'L',
            kind if kind.is_dir() => 'd',
            _ => '-',
        };
        let show = |(set, bit): (char, u32)| if own.mode() & (1u32 << bit) != 0 { set } else { '-' };
        let bits = "rwxrwxrwx".chars().zip((0..9u32).rev()).map(show);
        Ok(Self {
            name: path.file_name().unwrap_or(path.as_os_str()).display().to_string(),
            kind: if path.is_dir() { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
            path: path.display().to_string(),
            size: own.size().to_string(),
            mode: own.mode() & 0o777,
            permissions: std::iter::once(letter).chain(bits).collect(),
            owner: accounts.user_name(own.uid()),
            group: accounts.group_name(own.gid()),
            modified_time: own.modified()?.try_into().unwrap_or_default(),
            is_symlink: own.is_symlink(),
            symlink_target: target.map(|target| target.display().to_string()),
            metadata: metadata(path),
        })
    }
}

pub(super) fn metadata(path: &Path) -> BTreeMap<String, String> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let xattrs = xattr::read(path, |name| name.starts_with(METADATA_PREFIX.as_bytes()));
    xattrs.iter().map(|(name, value)| (text(&name[METADATA_PREFIX.len()..]), text(value))).collect()
}
