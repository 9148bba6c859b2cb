//! What a VM's directory on the host says of its VMM, so that any later server can find it. The VMM cannot reach it.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use aenv_host::{Birth, Process};
use aenv_types::Platform;
use serde::{Deserialize, Serialize};

use crate::jail::Group;

const NAME: &str = "vmm.json";
/// A variable that holds the directory's name, for a VMM whose server died before it had written the record.
pub(crate) const MARK: &str = "AENV_VM";

/// A new field needs a default: VMs outlive upgrades.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    /// After an upgrade these two are not what the server would start.
    pub(crate) vmm: String,
    pub(crate) platform: Platform,
    pub(crate) birth: Birth,
    pub(crate) group: Option<Group>,
}

impl Record {
    pub(crate) fn write(&self, directory: &Path) -> io::Result<()> {
        fs::write(directory.join(NAME), serde_json::to_vec(self)?)
    }

    /// Unless it was never written whole.
    pub(crate) fn read(directory: &Path) -> io::Result<Option<Self>> {
        match fs::read(directory.join(NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => Ok(serde_json::from_slice(&text?).ok()),
        }
    }
}

pub(crate) fn mark_of(directory: &Path) -> String {
    directory.file_name().unwrap_or_default().display().to_string()
}

/// The VMM of `directory`, unless it is gone.
pub(crate) fn process_in(directory: &Path) -> io::Result<Option<Process>> {
    match Record::read(directory)? {
        Some(record) => Process::born(&record.birth),
        None if directory.exists() => Process::marked(MARK, &mark_of(directory)),
        None => Ok(None),
    }
}
