//! The storage daemon, which turns layers into the files and block devices that VMMs open, and its client.
//!
//! It is a separate process so that VMs keep their disks and memory while the API server restarts. If it dies, VMs only
//! wait: its successor gets the FUSE connection from the [`fd_holder`], and the rest from the [`recovery`] records.

mod attachment;
mod budget;
mod client;
mod compaction;
mod content;
mod daemon;
mod dump;
mod exports;
mod fd_holder;
mod fetches;
mod fuse;
mod memory_files;
mod neighbours;
mod recovery;
mod requester;
mod space;
mod spill;
mod spill_root;
mod stacks;
mod supervisor;
#[cfg(test)]
mod tests;
mod ublk;
mod wire;
mod workers;
mod writable_stack;

use aenv_sync::lock;

pub use client::StorageClient;
pub use daemon::{DaemonConfig, serve};
pub use fd_holder::hold_connection;
pub use ublk::check as check_ublk;
pub use wire::{Attach, DiskExport, Fault, Files, Layers, Sealed, Severity, Status};

/// The size that every drive reports. A snapshot freezes a drive's size, and any image or disk must fit later.
pub const DRIVE_SIZE: u64 = 1 << 40;

/// How long an import waits for room in staging while uploads fail. A guest waits for as long as it takes.
pub const OUTAGE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);

/// How long the start of a VM waits for its layers before it is told that they are not available.
const STALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(15);
