//! The host's requests to the agent, which the proxy never forwards.
//!
//! Old snapshots hold old agents. So a field may be added only if an agent that ignores it still works;
//! anything else takes a path with a new version.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

pub const WAKE_PATH: &str = "/aenv/v1/wake";
pub const MOUNT_PATH: &str = "/aenv/v1/mount";
/// Writes everything to the disk, and holds further writes until the next [`Wake`].
pub const FREEZE_PATH: &str = "/aenv/v1/freeze";
/// Writes to the disk all that has been written to files so far.
pub const SYNC_PATH: &str = "/aenv/v1/sync";
/// Gives the present [`Activity`].
pub const ACTIVITY_PATH: &str = "/aenv/v1/activity";
/// Gives a list of [`Usage`], oldest first. The last is the present.
pub const USAGE_PATH: &str = "/aenv/v1/usage";
/// Gives a list of [`Remark`], oldest first.
pub const JOURNAL_PATH: &str = "/aenv/v1/journal";
/// Gives the root as an OCI layer.
pub const EXPORT_PATH: &str = "/aenv/v1/export";
/// Takes a port, and upgrades the connection to one with that port of the guest's loopback.
pub const TUNNEL_PATH: &str = "/aenv/v1/tunnel";

/// Sent whenever the guest has stood still, before any caller gets in.
#[derive(Serialize, Deserialize)]
pub struct Wake {
    /// Since the Unix epoch.
    pub now: Duration,
    pub entropy: [u8; 32],
    pub identity: Identity,
}

/// What makes the guest this sandbox and not its sibling.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    pub env: BTreeMap<String, String>,
    /// `user` or `user:group`, by name or number.
    pub user: Option<String>,
    pub working_dir: Option<String>,
    /// Whether the agent may start what the image has installed, which is a Docker engine.
    #[serde(default)]
    pub has_services: bool,
}

/// Sent once, to a blank: assemble the root from these parts of the image drive, lowest first, and the disk.
#[derive(Serialize, Deserialize)]
pub struct Mount {
    pub layers: Vec<Partition>,
    /// The kernel's `lib/modules/RELEASE`, which is no part of the root.
    #[serde(default)]
    pub modules: Option<Partition>,
}

#[derive(Serialize, Deserialize)]
pub struct Partition {
    pub offset: u64,
    pub size: u64,
    /// EROFS unless it is named.
    #[serde(default)]
    pub filesystem: Option<String>,
    /// It is the lowest layer of another image, which lies above those before. Only a blank's agent needs to know.
    #[serde(default)]
    pub added: Option<Addition>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Addition {
    /// Where its root is to show.
    pub path: String,
    /// For its directories on the disk.
    pub name: String,
}

/// Of all processes but the agent and the kernel's. Two of these tell whether any worked in between.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Activity {
    pub cpu_time: Duration,
    /// It changes when one starts or ends.
    pub census: u64,
    /// One runs, or waits for something that would not wake a sleeping sandbox.
    pub is_working: bool,
}

/// Sizes are in bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    /// Since the Unix epoch.
    pub at: Duration,
    /// Of all CPUs together, since the sample before.
    #[serde(deserialize_with = "finite")]
    pub cpu_percent: f32,
    pub memory_used: u64,
    pub memory_cached: u64,
    pub memory_total: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

/// A number too large for its type becomes infinity, which JSON would pass on as `null`.
fn finite<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
    let number = f32::deserialize(deserializer)?;
    if number.is_finite() { Ok(number) } else { Err(serde::de::Error::custom("a number is out of range")) }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Remark {
    /// Since the Unix epoch.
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
