//! The messages of aenv's own routes, which the server and its clients share.

mod builds;
mod changes;
mod commands;
pub mod docker;
mod images;
mod node;
mod quotas;
pub mod record;
mod resources;
mod services;
mod timings;
mod tree;
pub mod units;

pub use crate::builds::{BuildStatus, BuildView, NewBuild};
pub use crate::changes::Changes;
pub use crate::commands::{Command, CommandExit, CommandProgress};
pub use crate::images::{LayerStatus, NewImage, Pull, split_layer};
pub use crate::node::{Drained, Info, NodeStatus};
pub use crate::quotas::Amounts;
pub use crate::resources::Resources;
pub use crate::services::{NewMount, NewService, Stack};
pub use crate::timings::{Bucket, Histogram};
pub use crate::tree::{Tree, TreeNode};
