//! What a build does, whichever language it was written in.
//!
//! A plan has no variables and no `ENV`, `USER` or `WORKDIR` left in it: each action carries all that it depends on.
//! So an action and the files before it determine the files after it, and are the key of its result in the cache.

mod budget;
mod expand;
mod plan;
mod platform;

pub use aenv_guest_protocol::build::{Filter, Target};
pub use aenv_guest_protocol::mode::Mode;

pub use crate::budget::Budget;
pub use crate::expand::{Pattern, Syntax, expand};
pub use crate::plan::{Action, Base, Launch, Mount, MountKind, Plan, Run, Source, Stage, Step, login_shell};
pub use crate::platform::{PLATFORM, platform_args};
