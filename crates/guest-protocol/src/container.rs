//! A sandbox's containers: entry points that are PID 1 of their own namespaces, as Docker runs them.
//!
//! The guest owns their [`Status`], so that forks and rollbacks carry it along with the processes. A request about one
//! container names it in its query, as `container=KEY`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::environment::Variables;
use crate::process::Size;
use crate::service::Service;

/// Takes an [`Action`], and returns an [`Outcome`].
pub const ACT_PATH: &str = "/aenv/v1/container/act";
/// Takes a revision, and returns the [`Statuses`] once they are later than that.
pub const STATUS_PATH: &str = "/aenv/v1/container/status";
/// Takes an [`Attach`], and upgrades the connection. It then carries raw input one way, and frames the other.
pub const ATTACH_PATH: &str = "/aenv/v1/container/attach";
/// Takes [`Logs`], and returns frames.
pub const LOGS_PATH: &str = "/aenv/v1/container/logs";
/// Takes an ID and an [`Exec`].
pub const EXEC_CREATE_PATH: &str = "/aenv/v1/container/exec/create";
/// Takes an ID, and upgrades the connection as [`ATTACH_PATH`] does. If no upgrade is asked for, the exec runs detached.
pub const EXEC_START_PATH: &str = "/aenv/v1/container/exec/start";
/// Takes an ID, and returns an [`ExecStatus`].
pub const EXEC_STATUS_PATH: &str = "/aenv/v1/container/exec/status";
/// Takes an ID and a [`Size`].
pub const EXEC_RESIZE_PATH: &str = "/aenv/v1/container/exec/resize";
/// Returns a list of [`ProcessInfo`].
pub const TOP_PATH: &str = "/aenv/v1/container/top";
/// Returns [`Stats`].
pub const STATS_PATH: &str = "/aenv/v1/container/stats";
/// Takes a path, and returns a [`PathStat`].
pub const STAT_PATH: &str = "/aenv/v1/container/stat";
/// Takes a path, and returns a tar whose first entry has the path's last name.
pub const PACK_PATH: &str = "/aenv/v1/container/pack";
/// Takes a tar, and has [`Unpack`] as its query.
pub const UNPACK_PATH: &str = "/aenv/v1/container/unpack";
/// Takes a [`Volume`], and returns a [`crate::archive::Listing`].
pub const VOLUME_LIST_PATH: &str = "/aenv/v1/container/volume/list";
/// Takes [`VolumeFiles`], and returns a tar of them.
pub const VOLUME_PACK_PATH: &str = "/aenv/v1/container/volume/pack";
/// Takes [`VolumeFiles`], and deletes them.
pub const VOLUME_REMOVE_PATH: &str = "/aenv/v1/container/volume/remove";
/// Takes a tar, and has a [`Volume`] as its query.
pub const VOLUME_UNPACK_PATH: &str = "/aenv/v1/container/volume/unpack";
/// Takes a port, and upgrades the connection to a tunnel to that port of a service.
pub const PORT_PATH: &str = "/aenv/v1/container/port";
/// Deletes all volumes and logs, and freezes the disk. Returns the ranges of its bytes that are free.
/// It takes an optional key. That service's files then become the disk's own, and all others go.
pub const SCRUB_PATH: &str = "/aenv/v1/container/scrub";

/// Containers' records hold this, so a new field needs a default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Spec {
    /// Names the container's directory on the disk, which has its log and its volumes. Forks have the same.
    pub key: String,
    pub program: Program,
    pub hostname: String,
    pub domain_name: String,
    /// More lines for `/etc/hosts`, each as an address and a name.
    pub hosts: Vec<(String, String)>,
    pub dns: Dns,
    pub mounts: Vec<Mount>,
    /// Whether PID 1 is a small init, which starts the program.
    pub has_init: bool,
    pub has_network: bool,
    pub has_log: bool,
    pub is_read_only: bool,
    pub limits: Limits,
    pub sysctls: BTreeMap<String, String>,
    /// A bit for each capability that its processes must not have.
    pub dropped_capabilities: u64,
    pub denies_new_privileges: bool,
    /// More groups for its processes, by name or number.
    pub groups: Vec<String>,
    pub restart: Restart,
    pub health_check: Option<HealthCheck>,
    /// With none, the container is alone in its sandbox, and has the sandbox's own root and network.
    pub service: Option<Service>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub env: Variables,
    /// An exec that leaves this or the next empty has the container's.
    pub user: String,
    pub working_dir: String,
    pub terminal: Option<Size>,
    pub has_input: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dns {
    pub servers: Vec<String>,
    pub search: Vec<String>,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub target: String,
    pub source: MountSource,
    pub is_read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MountSource {
    /// If it `is_seeded`, a new volume gets what the image has at the target.
    Volume { volume: Volume, is_seeded: bool },
    /// A volume that a relay has filled. It may be a single file.
    Bind(Volume),
    /// A path in an image that has joined the sandbox. All services that mount this image see each other's changes.
    Image { image: String, path: String },
    /// The options are those of `mount -o`.
    Tmpfs(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    /// Microseconds of CPU time in each period, and the period.
    pub cpu: Option<(u64, u64)>,
    /// On how many of the sandbox's CPUs a service may run.
    pub cpu_count: Option<u32>,
    pub pids: Option<u64>,
    /// Each is a resource's number, its soft limit and its hard limit.
    pub rlimits: Vec<(u32, u64, u64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Restart {
    #[default]
    Never,
    Always,
    /// At most this many times. Zero is no limit.
    OnFailure(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HealthCheck {
    pub argv: Vec<String>,
    pub interval: Duration,
    pub timeout: Duration,
    pub start_period: Duration,
    pub start_interval: Duration,
    pub retries: u32,
}

#[derive(Serialize, Deserialize)]
pub enum Action {
    /// Mounts the volumes of a container that has not started, so that files can be copied to them.
    Prepare(Box<Spec>),
    /// The number is how often it has started before, which a guest that has lost its memory does not know.
    Start(Box<Spec>, u64),
    /// Returns once the container has exited.
    Stop(Stop),
    Restart(Stop, Box<Spec>, u64),
    /// Kills a service, and deletes its files.
    Remove,
    Signal(i32),
    Freeze(bool),
    Resize(Size),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Stop {
    pub signal: i32,
    /// How long after the signal the container is killed. With none, it never is.
    pub timeout: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub status: Status,
    /// False if the container's state left the action nothing to do.
    pub has_acted: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Statuses {
    /// Grows with each change. Each wake raises it to the time in microseconds, so it also grows across a rollback.
    pub revision: u64,
    /// By key.
    pub containers: BTreeMap<String, Status>,
    /// Those of the entry points that have exited.
    #[serde(default)]
    pub results: crate::results::Results,
}

impl Statuses {
    /// A container that the guest does not know has not started.
    pub fn of(&self, key: &str) -> Status {
        Status { revision: self.revision, ..self.containers.get(key).cloned().unwrap_or_default() }
    }
}

/// Times count from the Unix epoch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// See [`Statuses::revision`].
    pub revision: u64,
    pub phase: Phase,
    /// How often the entry point has started, and how often it has exited.
    pub starts: u64,
    pub exits: u64,
    /// How many of the latest starts the restart policy made.
    pub restarts: u32,
    pub pid: u32,
    pub exit_code: u8,
    pub is_oom_killed: bool,
    /// Why the last start failed.
    pub error: String,
    pub started_at: Option<Duration>,
    pub finished_at: Option<Duration>,
    pub health: Option<Health>,
    /// A service's, in the order of its endpoints.
    pub addresses: Vec<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Created,
    Running,
    Frozen,
    Restarting,
    Exited,
}

impl Phase {
    pub fn is_stopped(self) -> bool {
        matches!(self, Self::Created | Self::Exited)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// `None` until the checks have decided.
    pub is_healthy: Option<bool>,
    pub failing_streak: u32,
    pub log: Vec<HealthResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HealthResult {
    pub start: Duration,
    pub end: Duration,
    pub exit_code: i32,
    pub output: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Attach {
    pub has_input: bool,
    /// Whether the end of this client's input is the end of the entry point's.
    pub closes_input: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Logs {
    pub follow: bool,
    pub has_timestamps: bool,
    pub since: Duration,
    pub until: Option<Duration>,
    /// How many of the last lines to start with.
    pub tail: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exec {
    pub program: Program,
    pub has_stdout: bool,
    pub has_stderr: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecStatus {
    pub exec: Exec,
    pub is_running: bool,
    /// As the container's own processes see it.
    pub pid: u32,
    pub exit_code: Option<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct ProcessInfo {
    pub user: String,
    pub pid: u32,
    pub parent: u32,
    pub age: Duration,
    pub cpu_time: Duration,
    pub command: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stats {
    pub cpus: u32,
    pub uptime: Duration,
    pub user_time: Duration,
    pub system_time: Duration,
    pub memory_bytes: u64,
    pub peak_memory_bytes: u64,
    pub inactive_file_bytes: u64,
    pub memory_limit: u64,
    pub pids: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct PathStat {
    pub name: String,
    pub size: u64,
    /// With the bits of the file's type.
    pub mode: u32,
    pub modified: Duration,
    /// Where a symbolic link leads in the end.
    pub target: String,
}

#[derive(Serialize, Deserialize)]
pub struct Unpack {
    /// An existing directory.
    pub path: String,
    /// The user who is to own the files. With none, they keep the archive's owners.
    pub owner: Option<String>,
    /// Whether a directory may replace a file, and a file a directory.
    pub may_change_type: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    /// The [`Spec::key`] of the container whose it is, or [`Self::SHARED`].
    pub key: String,
    pub name: String,
}

impl Volume {
    /// The key of the volumes that any of a sandbox's services may mount.
    pub const SHARED: &str = "shared";

    pub fn shared(name: impl ToString) -> Self {
        Self { key: Self::SHARED.into(), name: name.to_string() }
    }
}

#[derive(Serialize, Deserialize)]
pub struct VolumeFiles {
    pub volume: Volume,
    /// Paths from the volume's listing. With none, this means all of the volume.
    pub paths: Option<Vec<String>>,
}
