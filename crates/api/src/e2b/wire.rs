//! Sandboxes as E2B's clients parse them. Some keys must be present even when null; others must be absent when null.

use std::collections::BTreeMap;

use aenv_catalog::{OnTimeout, Sandbox, State};
use aenv_store::Id;
use jiff::Timestamp;
use serde::Serialize;

use crate::{Error, Result};

/// Opens every feature gate that today's clients have.
const AGENT_VERSION: &str = "0.6.4";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SandboxView {
    #[serde(rename = "sandboxID")]
    id: Id,
    #[serde(rename = "templateID")]
    template: Id,
    #[serde(skip_serializing_if = "Option::is_none")]
    alias: Option<String>,
    #[serde(rename = "clientID")]
    client: &'static str,
    envd_version: &'static str,
    state: &'static str,
    started_at: Timestamp,
    end_at: Timestamp,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mib: u32,
    #[serde(rename = "diskSizeMB")]
    disk_mib: u32,
    metadata: BTreeMap<String, String>,
    /// Null: a paused sandbox is kept for ever.
    paused_retention_seconds: (),
    expires_at: (),
    #[serde(flatten)]
    detail: Option<Detail>,
}

/// What lists leave out.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Detail {
    envd_access_token: String,
    domain: String,
    lifecycle: Lifecycle,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    auto_resume: bool,
    on_timeout: &'static str,
}

impl SandboxView {
    pub(super) fn listed(sandbox: Sandbox) -> Self {
        let (State::Running { deadline: end_at }
        | State::Paused { since: end_at }
        | State::Parked { since: end_at, .. }) = sandbox.state;
        let settings = sandbox.settings;
        Self {
            id: sandbox.id,
            template: settings.template,
            alias: settings.template_name,
            client: "aenv",
            envd_version: AGENT_VERSION,
            state: state_name(sandbox.state),
            started_at: sandbox.started_at,
            end_at,
            cpu_count: settings.shape.vcpus,
            memory_mib: settings.shape.memory_mib,
            disk_mib: settings.shape.disk_mib,
            metadata: settings.metadata,
            paused_retention_seconds: (),
            expires_at: (),
            detail: None,
        }
    }

    pub(super) fn detailed(sandbox: Sandbox, domain: &str) -> Self {
        let on_timeout = if sandbox.settings.on_timeout == OnTimeout::Pause { "pause" } else { "kill" };
        let lifecycle = Lifecycle { auto_resume: false, on_timeout };
        let detail =
            Detail { envd_access_token: sandbox.access_token.clone(), domain: domain.into(), lifecycle };
        Self { detail: Some(detail), ..Self::listed(sandbox) }
    }
}

pub(super) fn state_name(state: State) -> &'static str {
    match state {
        State::Running { .. } => "running",
        State::Paused { .. } | State::Parked { .. } => "paused",
    }
}

/// Refuses the first option that was asked for. Ignoring one would give the caller something else than it thinks.
pub(super) fn refuse_unsupported(options: &[(&str, bool)]) -> Result<()> {
    match options.iter().find(|(_, asked)| *asked) {
        Some((option, _)) => Err(Error::invalid(format!("aenv does not support {option}: leave it out"))),
        None => Ok(()),
    }
}
