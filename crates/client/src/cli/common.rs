//! Flags that several commands share.

use aenv_api_types::Resources;
use aenv_api_types::units::{mebibytes, seconds};
use clap::Args;

#[derive(Args, Clone, Copy, Default)]
pub struct Size {
    /// vCPUs [default: the template's, at first 1]
    #[arg(long, value_name = "COUNT")]
    pub(crate) cpu: Option<u32>,
    /// Memory [default: the template's, at first 1024]
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    pub(crate) memory: Option<u32>,
    /// Disk [default: the template's, at first 20480]
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    pub(crate) disk: Option<u32>,
}

impl From<Size> for Resources {
    fn from(size: Size) -> Self {
        Self { vcpus: size.cpu, memory_mib: size.memory, disk_mib: size.disk }
    }
}

/// `None` stands for `off`. The alias hides the `Option` from clap, which would make the argument optional.
pub(super) type IdleTime = Option<u32>;

pub(super) fn idle_time(text: &str) -> Result<IdleTime, &'static str> {
    (!text.trim().eq_ignore_ascii_case("off")).then(|| seconds(text)).transpose()
}

/// A name and its value.
pub(crate) type Pair = (String, String);

pub(super) fn variable(text: &str) -> Result<Pair, &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}
