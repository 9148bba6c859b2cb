//! The record of what happened in a sandbox. The catalog stores its parts as this JSON, so a new field needs a default.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::commands::CommandUsage;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "templateID")]
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    /// `running`, `paused` or `ended`.
    pub state: String,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// Why it ended: `killed`, `timeout`, `guest_crash`, `guest_out_of_memory` or `lost`.
    pub reason: Option<String>,
    pub detail: Option<String>,
    /// Oldest first.
    pub commands: Vec<RecordedCommand>,
    /// Oldest first.
    pub events: Vec<Event>,
    pub usage: SandboxUsage,
    /// Whether the oldest commands or events have been dropped.
    pub truncated: bool,
    /// The fields that come from the guest, so that root in it could have forged them. Each event has its own mark.
    pub reported_by_guest: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RecordedCommand {
    #[serde(flatten)]
    pub request: CommandRequest,
    #[serde(flatten)]
    pub result: CommandResult,
}

/// What the host was asked to run.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CommandRequest {
    pub started_at: Timestamp,
    /// `e2b`, `docker` or `aenv`.
    pub api: String,
    pub argv: Vec<String>,
    pub argv_truncated: bool,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub key: Option<String>,
    pub service: Option<String>,
}

/// What the guest has said of a command.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CommandResult {
    /// Null if it still runs, did not start, or did not end before its sandbox did.
    pub exit_code: Option<u8>,
    /// The exit status in words, or why it did not start.
    pub status: Option<String>,
    pub timed_out: bool,
    /// `memory`, `cpu` or `output`, if it was killed for that limit.
    pub exceeded: Option<String>,
    #[serde(flatten)]
    pub usage: CommandUsage,
    /// The end of its two outputs together.
    pub output: String,
    pub output_bytes: u64,
    /// Its key had run already, before a fork or a snapshot, so nothing ran.
    pub repeated: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    pub at: Timestamp,
    pub kind: EventKind,
    pub message: String,
    /// The ID of the sandbox, snapshot or template that it is about, or the destination that was refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// How many packets or lookups were refused, or processes killed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    pub reported_by_guest: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Created,
    Paused,
    Slept,
    Resumed,
    Captured,
    Snapshot,
    Forked,
    RolledBack,
    Mounted,
    NetworkChanged,
    Fault,
    Refused,
    OutOfMemory,
    Ended,
}

impl Event {
    pub fn new(kind: EventKind, message: impl Into<String>) -> Self {
        let reported_by_guest = kind == EventKind::OutOfMemory;
        Self {
            at: Timestamp::now(),
            kind,
            message: message.into(),
            subject: None,
            count: None,
            reported_by_guest,
        }
    }

    #[must_use]
    pub fn about(self, subject: &impl ToString) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }
}

/// The host has measured all of this.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxUsage {
    /// For how long it has had a VM.
    pub running_seconds: f64,
    pub cpu_seconds: f64,
    /// The memory that it shares with no other sandbox, summed over time.
    pub memory_byte_seconds: u64,
    pub peak_memory_bytes: u64,
    pub disk_read_bytes: u64,
    pub disk_written_bytes: u64,
    pub network_sent_bytes: u64,
    pub network_received_bytes: u64,
}

impl SandboxUsage {
    /// The peak is the larger of the two.
    pub fn add(&mut self, other: &Self) {
        self.running_seconds += other.running_seconds;
        self.cpu_seconds += other.cpu_seconds;
        self.memory_byte_seconds = self.memory_byte_seconds.saturating_add(other.memory_byte_seconds);
        self.peak_memory_bytes = self.peak_memory_bytes.max(other.peak_memory_bytes);
        self.disk_read_bytes += other.disk_read_bytes;
        self.disk_written_bytes += other.disk_written_bytes;
        self.network_sent_bytes += other.network_sent_bytes;
        self.network_received_bytes += other.network_received_bytes;
    }
}

impl From<&aenv_types::Usage> for SandboxUsage {
    fn from(usage: &aenv_types::Usage) -> Self {
        let seconds = |millis| std::time::Duration::from_millis(millis).as_secs_f64();
        Self {
            running_seconds: seconds(usage.running_millis),
            cpu_seconds: seconds(usage.totals.cpu_millis),
            memory_byte_seconds: usage.memory_byte_seconds,
            peak_memory_bytes: usage.peak_memory_bytes,
            disk_read_bytes: usage.totals.disk_read,
            disk_written_bytes: usage.totals.disk_written,
            network_sent_bytes: usage.totals.sent,
            network_received_bytes: usage.totals.received,
        }
    }
}

/// The sums over the records of a job.
#[derive(Default, Serialize)]
pub struct Totals {
    sandboxes: u64,
    commands: usize,
    /// How many sandboxes have ended for each reason.
    reasons: BTreeMap<String, u64>,
    /// The peak is that of the largest sandbox.
    usage: SandboxUsage,
}

impl Totals {
    pub fn add(&mut self, Record { commands, reason, usage, .. }: &Record) {
        self.sandboxes += 1;
        self.commands += commands.len();
        reason.iter().for_each(|reason| *self.reasons.entry(reason.clone()).or_default() += 1);
        self.usage.add(usage);
    }
}
