//! What the catalog stores, as JSON. A new field needs a default, so that older rows still open.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Added, Descent, Destination, ManifestId, NodeId, Policy, Project, Resolved, SandboxId, Shape, TemplateId,
    Usage, VolumeId,
};

/// The keys of the metadata that name a sandbox's container, and that container's Compose project.
pub const CONTAINER_KEY: &str = "docker.container";
pub const COMPOSE_PROJECT_KEY: &str = "docker.project";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    #[serde(default)]
    pub project: Project,
    /// The manifest that it was last restored from or paused to.
    pub snapshot: ManifestId,
    pub state: State,
    pub access_token: String,
    pub started_at: Timestamp,
    pub settings: Settings,
    /// What a request to one of its ports must carry, if they are private.
    #[serde(default)]
    pub traffic_token: Option<String>,
    /// Its latest transitions, oldest first.
    #[serde(default)]
    pub history: Vec<(Timestamp, String)>,
    #[serde(default)]
    pub captures: Captures,
    /// A failure of ours that its guest may have met, and outlived. However it ends, it then counts as lost.
    #[serde(default, rename = "harm")]
    pub fault: Option<String>,
    /// The manifests to fall back on if it is lost: the last that is known to be durable, and any since.
    /// One that is still as its template has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fallbacks: Vec<ManifestId>,
    /// When it was last rolled back, and to which template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back: Option<(Timestamp, TemplateId)>,
    /// Set while it is asleep for being idle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sleep: Option<Sleep>,
    #[serde(default)]
    pub usage: Box<Usage>,
    /// Whether its record lacked the results of some commands when its VM last stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_open_commands: bool,
    /// Whether it is paused with memory in which its agent did not answer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_stuck: bool,
    /// When its user last resumed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed_at: Option<Timestamp>,
    /// Its owner, from a column of its own.
    #[serde(skip)]
    pub node: Option<NodeId>,
}

/// A sleep in which the guest's clocks count as running.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sleep {
    pub since: Timestamp,
    /// When it must be woken for a timer of its guest's.
    pub until: Option<Timestamp>,
}

/// The latest manifests since it was restored. Its next capture builds on their layers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Captures {
    pub whole: Option<ManifestId>,
    pub disk_only: Option<ManifestId>,
    /// Names the images that have joined it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joined: Option<ManifestId>,
}

impl Sandbox {
    /// All that [`Self::state_name`] can return.
    pub const STATE_NAMES: [&str; 3] = ["running", "paused", "ended"];

    /// Its place in a list, which is ordered by the time of the start.
    pub fn position(&self) -> (i64, String) {
        (self.started_at.as_nanosecond().try_into().unwrap_or(i64::MAX), self.id.to_string())
    }

    /// Its state as clients see it. A record does not say whether its sandbox has ended since.
    pub fn state_name(&self, has_ended: bool) -> &'static str {
        match (has_ended, self.state.is_paused()) {
            (true, _) => "ended",
            (false, true) => "paused",
            (false, false) => "running",
        }
    }

    /// When something must be done about it, though it has no VM and so no task.
    pub fn due_at(&self) -> Option<Timestamp> {
        match self.state {
            State::Asleep { deadline } => Some(self.wakes_at().map_or(deadline, |wake| wake.min(deadline))),
            _ => self.expires_at(),
        }
    }

    /// The time until its deadline, which stands still while it is paused. It is `None` if none is left.
    pub fn time_left(&self, now: Timestamp) -> Option<Duration> {
        let left = match self.state {
            State::Running { deadline } | State::Asleep { deadline } => {
                deadline.duration_since(now).try_into().ok()?
            }
            State::Paused { time_left, .. } | State::Parked { time_left, .. } => time_left,
        };
        Some(left).filter(|left| !left.is_zero())
    }

    /// When it will be woken for a timer of its guest's.
    pub fn wakes_at(&self) -> Option<Timestamp> {
        self.sleep.filter(|_| matches!(self.state, State::Asleep { .. }))?.until
    }

    /// When it will be deleted, unless it is resumed before.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let (State::Paused { since, .. }, Some(retention)) = (self.state, self.settings.retention) else {
            return None;
        };
        since.max(retention.set_at).checked_add(retention.time).ok()
    }
}

/// What a sandbox was created with, and what its forks inherit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub template: TemplateId,
    pub template_name: Option<String>,
    #[serde(default)]
    pub template_family: Option<String>,
    pub shape: Shape,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub on_timeout: OnTimeout,
    /// If set, traffic resumes it from a pause, for this long.
    #[serde(default)]
    pub auto_resume: Option<Duration>,
    #[serde(default)]
    pub retention: Option<Retention>,
    #[serde(default)]
    pub ingress: Ingress,
    #[serde(default)]
    pub egress: Egress,
    /// If set, it is put to sleep when it has been idle for this long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle: Option<Duration>,
    /// It is `None` for the first sandbox of a lineage. A fork does not inherit it. See [`Sandbox::descent`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub descent: Option<Descent>,
    /// It was made through Docker's API, so the catalog has rows for its containers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_containers: bool,
    /// The keys of the services that were removed while its guest could not be told.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed_services: Vec<String>,
    /// The variables of each service, by its key. They are kept here so that the record can leave their values out.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub service_env: ServiceEnv,
    /// The names of the services that it has from a Compose file, by their keys. Containers have rows for that.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub service_names: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
    /// Set if it can be resized with its memory. Its VM then has the largest size, and its guest uses only this much.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u32,
    pub memory_mib: u32,
}

impl Size {
    /// `shape`, with these CPUs and this memory.
    pub fn within(size: Option<Self>, shape: Shape) -> Shape {
        size.map_or(shape, |Self { vcpus, memory_mib }| Shape { vcpus, memory_mib, ..shape })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMount {
    pub volume: VolumeId,
    pub name: String,
    pub path: String,
    pub is_read_only: bool,
}

pub type ServiceEnv = BTreeMap<String, BTreeMap<String, String>>;

impl Settings {
    /// Removes all that may be secret.
    pub fn clear_secrets(&mut self) {
        self.env.clear();
        self.service_env.clear();
        self.egress = Egress::default();
    }

    /// See [`Template::public_id`].
    pub fn public_template_id(&self) -> &str {
        self.template_family.as_deref().unwrap_or(self.template.as_str())
    }
}

/// How long a paused sandbox is kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub time: Duration,
    /// The clock starts at this or at the pause, whichever is later.
    pub set_at: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ingress {
    pub is_private: bool,
    pub hides_loopback: bool,
    /// The `Host` that its services see, in which `${PORT}` stands for the port.
    pub host_mask: Option<String>,
    /// The ports whose services speak TLS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub https_ports: Vec<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Egress {
    pub rules: Policy,
    /// As it was given. `false` is one more rule, which denies everything.
    pub has_internet: Option<bool>,
    pub resolved: Resolved,
}

impl Egress {
    pub fn offline() -> Self {
        Self { has_internet: Some(false), ..Self::default() }
    }

    pub fn policy(&self) -> Policy {
        let mut policy = self.rules.clone();
        policy.deny.extend((self.has_internet == Some(false)).then(Destination::everywhere));
        policy
    }
}

/// A sandbox's rules, as its snapshots keep them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NetworkRules {
    pub ingress: Ingress,
    pub egress: Egress,
}

impl NetworkRules {
    /// Returns `None` if the sandbox has no rule.
    pub fn of(Settings { ingress, egress, .. }: &Settings) -> Option<Box<Self>> {
        let egress = if egress.policy() == Policy::default() { Egress::default() } else { egress.clone() };
        let rules = Self { ingress: ingress.clone(), egress };
        (rules != Self::default()).then(|| rules.into())
    }
}

/// What a capture keeps, or a restore uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    #[default]
    Everything,
    DiskOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    Kill,
    Pause,
    PauseDiskOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running {
        deadline: Timestamp,
    },
    Paused {
        since: Timestamp,
        #[serde(default)]
        kept: Keep,
        #[serde(default)]
        time_left: Duration,
    },
    /// Paused by the server's shutdown, not by its user: any call wakes it, with the time it had left.
    Parked {
        since: Timestamp,
        time_left: Duration,
    },
    /// Paused because it was idle or the host ran short of memory, or to move.
    /// To its user it runs: any call wakes it, and its time passes.
    Asleep {
        deadline: Timestamp,
    },
}

impl State {
    /// Whether the sandbox is paused as its user sees it. One that is asleep is not.
    pub fn is_paused(self) -> bool {
        matches!(self, Self::Paused { .. } | Self::Parked { .. })
    }
}

/// A snapshot that sandboxes can be created from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Template {
    pub id: TemplateId,
    #[serde(default)]
    pub project: Project,
    pub snapshot: ManifestId,
    pub shape: Shape,
    pub source: Source,
    pub created_at: Timestamp,
    #[serde(default)]
    pub added: Added,
    /// See [`Self::descent`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub descent: Option<Descent>,
    /// For a snapshot, the template that its sandbox was created from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<TemplateId>,
    /// For a snapshot, its sandbox's rules, which guard the secrets in it. Its own sandboxes inherit them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<Box<NetworkRules>>,
    /// For a snapshot, its sandbox's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// For a snapshot, its sandbox's [`Settings::removed_services`], which its files may still have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed_services: Vec<String>,
    /// For a snapshot, its sandbox's [`Settings::service_env`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub service_env: ServiceEnv,
    /// For a snapshot, its sandbox's [`Settings::service_names`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub service_names: BTreeMap<String, String>,
    /// See [`Settings::size`]. Its sandboxes get this size unless they ask for another, and never less memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
    /// For an image that was pulled on first use. Its name moves on when the tag does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub followed: Option<FollowedTag>,
    /// When it will be deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// These have a table of their own, because a name moves to the newest template that claims it.
    #[serde(skip)]
    pub names: Vec<String>,
    /// In a cluster, the node that has it alone, until it is in the store. From a column of its own.
    #[serde(skip)]
    pub staged_on: Option<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FollowedTag {
    pub name: String,
    /// The digest that it stood for at the pull.
    pub digest: String,
}

impl Template {
    pub fn family(&self) -> Option<&str> {
        if let Source::Build { family } = &self.source { Some(family) } else { None }
    }

    /// What E2B's clients know it by. To them, all builds under one name are one template.
    pub fn public_id(&self) -> &str {
        self.family().unwrap_or(self.id.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Image,
    Sandbox(SandboxId),
    /// The family is the template's name without its tag.
    Build {
        family: String,
    },
}
