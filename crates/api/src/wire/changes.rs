//! A file in which two snapshots differ.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use aenv_machine::{Change, Difference};
use serde::Serialize;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub(crate) struct FileChange {
    /// A backslash is doubled, and a byte that is no UTF-8 is `\xNN`.
    path: String,
    /// `added`, `changed` or `deleted`.
    change: &'static str,
    /// `file`, `directory`, `symlink` or `other`.
    #[serde(rename = "type")]
    file_type: &'static str,
    /// What has changed: some of `type`, `content`, `mode`, `owner` and `attributes`.
    aspects: Vec<&'static str>,
    /// Why it was left out of a new sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
}

impl FileChange {
    pub(crate) fn of(change: &Change, reason: Option<&'static str>) -> Self {
        let Change { path, difference, .. } = change;
        let file_type = change.file_type();
        let (change, aspects) = match difference {
            Difference::Added => ("added", Vec::new()),
            Difference::Deleted => ("deleted", Vec::new()),
            Difference::Changed(aspects) => ("changed", aspects.clone()),
        };
        let mut text = String::new();
        for chunk in path.as_os_str().as_bytes().utf8_chunks() {
            text += &chunk.valid().replace('\\', r"\\");
            chunk.invalid().iter().for_each(|byte| _ = write!(text, r"\x{byte:02x}"));
        }
        Self { path: text, change, file_type, aspects, reason }
    }
}
