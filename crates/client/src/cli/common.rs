//! Flags that several commands share.

use aenv_api_types::Resources;
use clap::Args;

#[derive(Args, Clone, Copy, Default)]
pub struct Size {
    /// vCPUs [default: the template's, at first 1]
    #[arg(long, value_name = "COUNT")]
    pub(crate) cpu: Option<u32>,
    /// Memory [default: the template's, at first 1024]
    #[arg(long, value_name = "MIB")]
    pub(crate) memory: Option<u32>,
    /// Disk [default: the template's, at first 20480]
    #[arg(long, value_name = "MIB")]
    pub(crate) disk: Option<u32>,
}

impl From<Size> for Resources {
    fn from(size: Size) -> Self {
        Self { vcpus: size.cpu, memory_mib: size.memory, disk_mib: size.disk }
    }
}

pub(super) fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}
