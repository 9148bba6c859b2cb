//! Sandboxes as E2B's clients parse them. Some keys must be present even when null; others must be absent when null.

use std::collections::BTreeMap;

use aenv_types::{Ended, Keep, OnTimeout, Sandbox, Size, State};
use jiff::Timestamp;
use serde::Serialize;

use utoipa::ToSchema;

use super::create::MountOptions;
use super::network::NetworkOptions;
use crate::Caller;

/// The version of E2B's agent that we claim. It is high enough for clients to enable all of their features.
pub(crate) const AGENT_VERSION: &str = "0.6.4";

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ListedSandbox {
    #[serde(rename = "sandboxID")]
    id: String,
    #[serde(rename = "templateID")]
    template: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    alias: Option<String>,
    #[serde(rename = "clientID")]
    client: &'static str,
    envd_version: &'static str,
    state: &'static str,
    started_at: Timestamp,
    /// The deadline, or when it was paused or ended.
    end_at: Timestamp,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mib: u32,
    #[serde(rename = "diskSizeMB")]
    disk_mib: u32,
    metadata: BTreeMap<String, String>,
    volume_mounts: Vec<MountOptions>,
    /// Null: a paused sandbox is kept for ever.
    paused_retention_seconds: Option<u64>,
    expires_at: Option<Timestamp>,
    /// Present if the sandbox has an idle policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    idle_seconds: Option<u64>,
    /// The sandbox counts as running, but has no VM until its next call.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    asleep: bool,
    /// `full` or `filesystem`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_mode: Option<&'static str>,
    /// For a paused sandbox, the time that it had left until its deadline, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    seconds_left: Option<u64>,
    /// Why the sandbox ended: `killed`, `timeout`, `guest_crash`, `guest_out_of_memory` or `lost`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    /// What failed. If the sandbox has not ended, this is a failure of the host, for which it will count as lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    /// If the sandbox was lost with its node: the snapshot or template that is nearest to its last state.
    #[serde(rename = "lastSnapshotID", skip_serializing_if = "Option::is_none")]
    last_snapshot: Option<String>,
    /// In a cluster, the node that has it. One that is paused and durable has none.
    #[serde(rename = "nodeID", skip_serializing_if = "Option::is_none")]
    node: Option<String>,
}

/// A sandbox with the details that lists leave out.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SandboxView {
    #[serde(flatten)]
    listed: ListedSandbox,
    envd_access_token: String,
    traffic_access_token: Option<String>,
    domain: String,
    lifecycle: Lifecycle,
    allow_internet_access: Option<bool>,
    network: NetworkOptions,
    /// It is paused with memory in which its agent did not answer. It may resume only with `memory: false`.
    envd_unresponsive_at_pause: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    auto_resume: bool,
    on_timeout: &'static str,
}

impl From<Sandbox> for ListedSandbox {
    fn from(sandbox: Sandbox) -> Self {
        let (State::Running { deadline: end_at }
        | State::Asleep { deadline: end_at }
        | State::Paused { since: end_at, .. }
        | State::Parked { since: end_at, .. }) = sandbox.state;
        let pause_mode = match sandbox.state {
            State::Running { .. } | State::Asleep { .. } => None,
            State::Paused { kept: Keep::DiskOnly, .. } => Some("filesystem"),
            State::Paused { .. } | State::Parked { .. } => Some("full"),
        };
        let state = sandbox.state_name(false);
        let expires_at = sandbox.expires_at();
        let time_left = sandbox.time_left(Timestamp::now()).filter(|_| sandbox.state.is_paused());
        let settings = sandbox.settings;
        let shape = Size::within(settings.size, settings.shape);
        Self {
            id: sandbox.id.to_string(),
            template: settings.public_template_id().into(),
            alias: settings.template_name,
            client: "aenv",
            envd_version: AGENT_VERSION,
            state,
            started_at: sandbox.started_at,
            end_at,
            cpu_count: shape.vcpus,
            memory_mib: shape.memory_mib,
            disk_mib: shape.disk_mib,
            volume_mounts: settings.volumes.into_iter().map(Into::into).collect(),
            metadata: settings.metadata,
            paused_retention_seconds: settings.retention.map(|retention| retention.time.as_secs()),
            expires_at,
            idle_seconds: settings.idle.map(|time| time.as_secs()),
            asleep: matches!(sandbox.state, State::Asleep { .. }),
            pause_mode,
            seconds_left: time_left.map(|time| time.as_secs().clamp(1, u32::MAX.into())),
            reason: None,
            detail: sandbox.fault,
            last_snapshot: None,
            node: sandbox.node.map(|node| node.to_string()),
        }
    }
}

impl From<Ended> for ListedSandbox {
    fn from(Ended { sandbox, termination }: Ended) -> Self {
        Self {
            state: "ended",
            end_at: termination.at,
            reason: Some(termination.reason.name()),
            detail: termination.detail,
            last_snapshot: termination.last_snapshot.map(|id| id.to_string()),
            expires_at: None,
            asleep: false,
            pause_mode: None,
            seconds_left: None,
            ..sandbox.into()
        }
    }
}

impl SandboxView {
    pub(crate) fn detailed(sandbox: Sandbox, domain: &str) -> Self {
        let settings = &sandbox.settings;
        let on_timeout = if settings.on_timeout == OnTimeout::Kill { "kill" } else { "pause" };
        Self {
            envd_access_token: sandbox.access_token.clone(),
            traffic_access_token: sandbox.traffic_token.clone(),
            domain: domain.into(),
            lifecycle: Lifecycle { auto_resume: settings.auto_resume.is_some(), on_timeout },
            allow_internet_access: settings.egress.has_internet,
            network: NetworkOptions::of(settings),
            envd_unresponsive_at_pause: sandbox.was_stuck,
            listed: sandbox.into(),
        }
    }

    /// Also has the values of headers. No other reply does, because some replies are stored.
    pub(crate) fn with_rules(sandbox: Sandbox, caller: &Caller) -> Self {
        let network = NetworkOptions::of(&sandbox.settings).with_rules(&sandbox.settings, caller);
        Self { network, ..Self::detailed(sandbox, caller.domain()) }
    }
}
