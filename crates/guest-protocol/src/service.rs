//! Services: containers that share a sandbox. Each has its own root and network, and is kept from the others as in Docker.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Takes a list of [`Spec`](crate::container::Spec). It starts those in the order of their dependencies, and returns once
/// all are healthy. They start again whenever the sandbox starts from its disk alone.
pub const UP_PATH: &str = "/aenv/v1/services/up";
/// Returns the specs that the disk has.
pub const LIST_PATH: &str = "/aenv/v1/services/list";
/// Takes a list of specs, and shows each one's files at `/NAME`, for a diff. Those whose image is missing are left out.
pub const EXPOSE_PATH: &str = "/aenv/v1/services/expose";
/// A command that has this variable runs in the service that it names, and not in the main one.
pub const VARIABLE: &str = "AENV_SERVICE";
/// Unless another is marked, a service with one of these names is the main one. They are Harbor's and Inspect's.
pub const MAIN_NAMES: [&str; 2] = ["main", "default"];
/// The network of the services that name none. As in Docker, no names resolve on it.
pub const DEFAULT_NETWORK: &str = "bridge";

/// Containers' records and guests' disks hold this, so a new field needs a default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Service {
    pub name: String,
    /// The name under which its image has joined the sandbox.
    pub image: String,
    pub endpoints: Vec<Endpoint>,
    /// More names for its resolver, each with the name that it stands for.
    pub links: BTreeMap<String, String>,
    /// The key of the service whose network namespace it uses. The endpoints are then that one's.
    pub network_of: Option<String>,
    /// It may use all devices, and nothing in `/proc` or `/sys` is hidden or read-only.
    pub is_privileged: bool,
    pub has_syscall_filter: bool,
    /// The rest are for the services of a Compose file, which the guest itself starts.
    pub starts_with_sandbox: bool,
    pub is_main: bool,
    pub dependencies: Vec<Dependency>,
    /// Each is a port of the sandbox, and the service's port that it leads to.
    pub ports: Vec<(u16, u16)>,
}

impl Service {
    /// The guest that reads a snapshot needs three names for the kernel's own files.
    pub fn root_in_diffs(&self) -> PathBuf {
        let suffix = if ["dev", "proc", "sys"].contains(&self.name.as_str()) { "-service" } else { "" };
        format!("/{}{suffix}", self.name).into()
    }
}

/// A service's place on one network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub network: String,
    pub is_internal: bool,
    /// The first is the one that a reverse lookup gives.
    pub names: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dependency {
    pub service: String,
    pub condition: Condition,
}

/// With Compose's names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    #[serde(rename = "service_started")]
    Started,
    #[serde(rename = "service_healthy")]
    Healthy,
    #[serde(rename = "service_completed_successfully")]
    Completed,
}
