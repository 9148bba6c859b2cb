//! The file in a VM's directory by which any later server finds the VMM. A jailed VMM cannot reach it.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use aenv_host::{Process, ProcessIdentity};
use aenv_types::Platform;
use serde::{Deserialize, Serialize};

use crate::jail::VmCgroup;

const NAME: &str = "vmm.json";
/// This variable holds the directory's name. It identifies a VMM whose server died before writing the record.
pub(crate) const MARK: &str = "AENV_VM";

/// A new field needs a default: VMs outlive upgrades.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    /// After an upgrade, this and the platform may differ from what the server would start now.
    pub(crate) vmm: String,
    pub(crate) platform: Platform,
    #[serde(rename = "birth")]
    pub(crate) process: ProcessIdentity,
    pub(crate) group: Option<VmCgroup>,
}

impl Record {
    pub(crate) fn write(&self, directory: &Path) -> io::Result<()> {
        fs::write(directory.join(NAME), serde_json::to_vec(self)?)
    }

    /// Returns `None` if the record is missing or was only partly written.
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
        Some(record) => Process::find(&record.process),
        None if directory.exists() => Process::find_by_variable(MARK, &mark_of(directory)),
        None => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_keeps_its_stored_form() {
        let stored = serde_json::json!({
            "vmm": "qemu",
            "platform": {"vmm": "qemu 7.2", "cpu": "an emulated CPU"},
            "birth": {"boot": "b\n", "pid": 7, "tick": 9},
            "group": {"directories": ["/sys/fs/cgroup/aenv-a/b"], "size": {"vcpus": 2, "memory_mib": 512}},
        });
        let record: Record = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(record).unwrap(), stored);
    }
}
