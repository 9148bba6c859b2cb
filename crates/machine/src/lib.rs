//! The two verbs on one host: restoring a snapshot into a VM, and capturing a VM into a snapshot.
//!
//! Start at [`Machines::acquire`]. This crate has no catalog, and knows a sandbox only as the owner of a VM.

mod additions;
mod admission;
mod agent;
mod base;
mod budget;
mod build_vm;
mod commit;
mod diff;
mod error;
mod eviction;
mod inventory;
mod launcher;
mod link;
mod locks;
mod machine;
mod machines;
mod maintenance;
mod measure;
mod pools;
mod reader;
mod setup;
mod shape;
mod start;
mod timer;
mod working_set;

pub use additions::{Addition, MAX_ADDITIONS, Source};
pub use agent::{Agent, AgentError, Calls, MAX_REPLY, OpenCommands, Running, Stream};
pub use budget::{MemoryBudget, Pressure, VmUsage};
pub use build_vm::BuildVm;
pub use commit::commit;
pub use diff::{Change, Comparison, Differ, Difference, LeftOut, Selection};
pub use error::{Error, Result};
pub use eviction::{MIN_QUIET, evict};
pub use launcher::Adoption;
pub use link::{Link, LinkHandle};
pub use locks::{Lock, Locks, Subject};
pub use machine::{Machine, MachineHandle, identity};
pub use machines::{Config, FetchLogins, Machines, MemoryUse, read_manifest};
pub use maintenance::maintain;
pub use measure::Measurement;
pub use pools::PoolCount;
pub use reader::{export, export_volume};
pub use setup::{Grant, ServeVolumes};
pub use shape::check_shape;
pub use start::{Purpose, Start, Uplink};
pub use timer::PhaseTimer;
