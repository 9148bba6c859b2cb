//! The host's tools and, on Linux, its processes, control groups and `/proc`.

pub mod apt;
mod limits;
mod tools;

pub use crate::limits::raise_file_limit;
pub use crate::tools::{find_program, run, tool};

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
pub use crate::linux::*;
