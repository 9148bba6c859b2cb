//! The parts of replies that describe templates and their builds.

use std::collections::BTreeMap;

use aenv_api_types::BuildStatus;
use aenv_control::Progress;
use aenv_types::{Added, Template};
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use crate::Caller;

/// The most lines of a build's log in one reply.
pub(crate) const MAX_LINES: u32 = 1000;

pub(crate) fn status_of(progress: &Progress) -> BuildStatus {
    match progress {
        Progress::Waiting => BuildStatus::Waiting,
        Progress::Building { .. } => BuildStatus::Building,
        Progress::Ready => BuildStatus::Ready,
        Progress::Failed { .. } => BuildStatus::Error,
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Storage {
    /// Whether the template would survive the loss of this host.
    durable: bool,
    /// What it added to the snapshot before it, uncompressed.
    memory_bytes: u64,
    disk_bytes: u64,
    /// A snapshot has its sandbox's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(required = false)]
    metadata: BTreeMap<String, String>,
    /// When it will be deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<Timestamp>,
}

impl Storage {
    pub(crate) fn of(template: &Template, caller: &Caller) -> Self {
        let Added { memory_bytes, disk_bytes } = template.added;
        Self {
            durable: caller.templates.is_durable(template),
            memory_bytes,
            disk_bytes,
            metadata: template.metadata.clone(),
            expires_at: template.expires_at,
        }
    }
}
