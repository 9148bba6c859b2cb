//! The host's requests to the agent, which the proxy never forwards.
//!
//! A snapshot's memory holds the agent that it was taken with. So a field may be added only if an agent that ignores it
//! still works. Any other change needs a path with a new version.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

pub const WAKE_PATH: &str = "/aenv/v1/wake";
pub const MOUNT_PATH: &str = "/aenv/v1/mount";
/// Takes the list of [`Partition`] of an image that has joined the drive. A request may be repeated.
pub const JOIN_PATH: &str = "/aenv/v1/join";
/// Takes a [`Setup`]. It follows a start's [`Wake`] and [`Mount`], unless it is empty and the guest has none.
pub const SETUP_PATH: &str = "/aenv/v1/setup";
/// The gateway's port for both NFS and its mount protocol.
pub const NFS_PORT: u16 = 2049;
/// Writes everything to the disk, and holds further writes until the next [`Wake`].
pub const FREEZE_PATH: &str = "/aenv/v1/freeze";
/// Flushes the page cache to the disk.
pub const SYNC_PATH: &str = "/aenv/v1/sync";
/// Returns the current [`Activity`].
pub const ACTIVITY_PATH: &str = "/aenv/v1/activity";
/// Returns a list of [`Usage`] samples, oldest first. The last is taken for this request.
pub const USAGE_PATH: &str = "/aenv/v1/usage";
/// Returns a list of [`LogEntry`], oldest first.
pub const JOURNAL_PATH: &str = "/aenv/v1/journal";
/// Returns the root filesystem as an OCI layer.
pub const EXPORT_PATH: &str = "/aenv/v1/export";
/// Takes a port, and upgrades the connection to a tunnel to that port on the guest's loopback.
pub const TUNNEL_PATH: &str = "/aenv/v1/tunnel";
/// The same for a port that a service has open to its network. [`TUNNEL_PATH`] tries that too.
pub const SERVICE_TUNNEL_PATH: &str = "/aenv/v1/tunnel/service";

/// Sent whenever the guest has been paused or restored, before any client's request is let through.
#[derive(Serialize, Deserialize)]
pub struct Wake {
    /// The time since the Unix epoch.
    pub now: Duration,
    pub entropy: [u8; 32],
    pub identity: Identity,
    /// Whether the VMM has moved the guest's clocks on by the time for which it slept.
    #[serde(default)]
    pub has_slept: bool,
}

/// The reply to a [`Wake`]. The agent of release 0.1.0 gives none.
#[derive(Default, Serialize, Deserialize)]
pub struct Woken {
    /// The time since the request reached the guest's kernel. The agent has allowed for it in setting the clock.
    pub time_spent: Duration,
    /// Whether it has a [`Setup`] that is not empty.
    #[serde(default)]
    pub has_setup: bool,
}

/// Replaces the guest's last. This is no part of the [`Identity`] that it gets, because an older agent must not ignore it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// The certificate that commands must trust, in PEM.
    pub authority: Option<String>,
    /// Each comes after those that are above it.
    pub volumes: Vec<SharedVolume>,
    pub size: Option<UsableSize>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SharedVolume {
    /// The path that the host exports it under.
    pub export: String,
    pub path: String,
    pub is_read_only: bool,
}

/// How much of its VM a guest may use.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct UsableSize {
    pub vcpus: u32,
    pub memory_bytes: u64,
    pub spare_bytes: u64,
}

/// The settings that differ between sandboxes restored from the same snapshot.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    pub env: BTreeMap<String, String>,
    /// `user` or `user:group`, by name or number.
    pub user: Option<String>,
    pub working_dir: Option<String>,
    /// Whether the agent may start services: a Docker engine that the image has, or those of a Compose file.
    pub has_services: bool,
    /// The keys of the services that were removed while the guest could not be told. It deletes what it has of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed_services: Vec<String>,
}

/// Sent once to a restored base snapshot. The agent stacks these layers, lowest first, and the disk into the root.
#[derive(Serialize, Deserialize)]
pub struct Mount {
    pub layers: Vec<Partition>,
    /// The layer with the kernel's `lib/modules/RELEASE`, which is mounted outside the root's overlay.
    pub modules: Option<Partition>,
    /// The VM's memory. The guest's kernel reports less, because it leaves out its own.
    pub memory_bytes: Option<u64>,
    /// The sandbox is for services, and runs nothing in its own root.
    pub is_for_services: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Partition {
    pub offset: u64,
    pub size: u64,
    /// The filesystem's type. The default is EROFS.
    pub filesystem: Option<String>,
    /// It is a build's disk, which has the layer in its upper directory.
    pub is_disk: bool,
    /// Set on the lowest layer of an added image, which lies above all the layers before it.
    pub added: Option<Addition>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Addition {
    /// Where the image's root appears in the sandbox. With none, only services use it.
    pub path: Option<String>,
    /// Names the image's directories on the disk.
    pub name: String,
}

/// Covers all processes but the agent and kernel threads. Comparing two samples shows whether any worked between them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Activity {
    pub cpu_time: Duration,
    /// The sum of their PIDs, which changes when a process starts or ends.
    #[serde(rename = "census")]
    pub pid_sum: u64,
    /// Whether a process is running, or is waiting for a timer or for a remote reply.
    pub is_working: bool,
    /// The details behind `is_working`. The agent of release 0.1.0 has none.
    pub waits: Option<Waits>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Waits {
    /// Describes some work that is under way, unless the processes all wait for a timer or for a caller.
    pub work: Option<String>,
    /// Earliest first.
    pub timers: Vec<Timer>,
    /// How often the processes of each name have gone to sleep. Servers are left out, because nearly all of them poll.
    pub wakeups: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timer {
    /// When it expires, on its own clock. A timer that is still the same in a later sample has the same number.
    pub expiry: u64,
    pub remaining: Duration,
}

/// Sizes are in bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    /// The time since the Unix epoch.
    pub at: Duration,
    /// The load of all CPUs together since the previous sample.
    #[serde(deserialize_with = "finite")]
    pub cpu_percent: f32,
    /// All that is not available, which includes the kernel's reserves and the pages that the balloon has taken.
    pub memory_used: u64,
    /// What processes and the kernel have allocated, without caches. The agent of 0.1.0 does not report it.
    pub memory_allocated: Option<u64>,
    pub memory_cached: u64,
    pub memory_total: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

/// Rejects a number too large for `f32`. It would become infinity, which JSON would pass on as `null`.
fn finite<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
    let number = f32::deserialize(deserializer)?;
    if number.is_finite() { Ok(number) } else { Err(serde::de::Error::custom("a number is out of range")) }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LogEntry {
    /// The time since the Unix epoch.
    pub at: Duration,
    pub is_warning: bool,
    pub message: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_that_json_cannot_pass_on_is_refused() {
        let read = |percent: &str| {
            serde_json::from_str::<Usage>(&format!(
                r#"{{"at":{{"secs":1,"nanos":0}},"cpu_percent":{percent},"memory_used":0,"memory_cached":0,
                "memory_total":0,"disk_used":0,"disk_total":0}}"#
            ))
        };
        assert_eq!(read("12.5").unwrap().cpu_percent, 12.5);
        assert!(read("1e39").is_err() && read("-1e39").is_err());
    }
}
