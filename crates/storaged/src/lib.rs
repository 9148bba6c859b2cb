//! The volume server, which turns layers into the files and devices that VMMs open, and its client.
//!
//! It is a process of its own so that VMs keep their disks and memory while the API server restarts. When it
//! dies, a successor takes over from the [`keeper`] and the [`ledger`]s, and the VMs only wait.

mod attachment;
mod budget;
mod client;
mod compaction;
mod content;
mod exports;
mod fetches;
mod fuse;
mod growing;
mod keeper;
mod ledger;
mod neighbours;
mod requester;
mod server;
mod space;
mod spill;
mod stacks;
mod supervisor;
mod ublk;
mod wire;
mod workers;

use aenv_sync::lock;

pub use client::Volumes;
pub use keeper::keep;
pub use server::{ServerConfig, serve};
pub use ublk::check as check_ublk;
pub use wire::{Attach, DiskExport, Fault, Files, Harm, Layers, Sealed, Status};

/// What every drive claims to hold. A snapshot freezes a drive's size, and any image or disk must fit later.
pub const DRIVE_SIZE: u64 = 1 << 40;

/// How long an import waits for room in staging while uploads fail. A guest waits for as long as it takes.
pub const OUTAGE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);

/// How long the start of a VM waits for its layers before it is told that they are not available.
const STALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(15);
