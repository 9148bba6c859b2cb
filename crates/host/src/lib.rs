//! Other processes: the host's tools, and on Linux the helpers that outlive the server.

pub mod apt;
mod tools;

pub use crate::tools::{find_program, run, tool};

#[cfg(target_os = "linux")]
mod birth;
#[cfg(target_os = "linux")]
mod helper;
#[cfg(target_os = "linux")]
mod mapping;
#[cfg(target_os = "linux")]
mod usage;

#[cfg(target_os = "linux")]
pub use crate::{
    birth::Birth,
    helper::{Process, connect, connect_blocking, last_words, listen, log_to, start},
    mapping::{Mapping, Run},
    usage::{HostMemory, Usage},
};
