//! Sandboxes. A sandbox is a record, a snapshot and at most one running VM.
//!
//! One task owns each sandbox, and takes commands from a queue. `lifecycle.rs` decides what a command does. The task
//! carries that out through two traits, in `machines.rs` and `records.rs`. [`Sandboxes`] holds all of a node's tasks,
//! and [`ProjectSandboxes`] is what a client may ask of them.

mod command;
mod error;
mod idle;
mod keyed;
mod lifecycle;
mod limits;
mod loss;
mod machines;
mod observe;
mod project;
mod queue;
mod quota;
mod recorder;
mod records;
mod registry;
mod sandboxes;
mod task;
mod unrecorded;
mod watchers;

pub use error::{Error, Result};
pub use lifecycle::Refusal;
pub use machines::MachineProvider;
pub use observe::{IdleState, LogEntry};
pub use project::{Connected, ForkPoint, ProjectSandboxes, name_of_fork};
pub use recorder::{CommandLog, NewCommand};
pub use sandboxes::{Config, Sandboxes};
pub use task::Ownership;
