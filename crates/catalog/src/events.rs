//! Lifecycle events. Each is written in the transaction of its change, together with what webhooks are owed for it.

use std::collections::BTreeMap;

use aenv_types::{Id, Project, Reason, Sandbox, SandboxId, Size, State, TemplateId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::{Statement, sql};
use crate::{Catalog, ProjectCatalog, Result, nanoseconds};

#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum LifecycleKind {
    Created,
    Updated,
    Paused,
    Resumed,
    Checkpointed,
    Killed,
}

impl LifecycleKind {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LifecycleEvent {
    pub id: String,
    pub kind: LifecycleKind,
    pub at: Timestamp,
    pub project: Project,
    pub sandbox: SandboxId,
    /// What clients know the template by.
    pub template: String,
    pub build: TemplateId,
    pub metadata: BTreeMap<String, String>,
    pub size: Size,
    /// When the sandbox was created or last resumed.
    pub running_since: Timestamp,
    pub deadline: Option<Timestamp>,
    pub reason: Option<Reason>,
}

impl LifecycleEvent {
    pub(crate) fn new(kind: LifecycleKind, sandbox: &Sandbox) -> Self {
        let settings = &sandbox.settings;
        let shape = Size::within(settings.size, settings.shape);
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            kind,
            at: Timestamp::now(),
            project: sandbox.project.clone(),
            sandbox: sandbox.id.clone(),
            template: settings.public_template_id().into(),
            build: settings.template.clone(),
            metadata: settings.metadata.clone(),
            size: Size { vcpus: shape.vcpus, memory_mib: shape.memory_mib },
            running_since: sandbox.resumed_at.unwrap_or(sandbox.started_at),
            deadline: match sandbox.state {
                State::Running { deadline } | State::Asleep { deadline } => Some(deadline),
                State::Paused { .. } | State::Parked { .. } => None,
            },
            reason: None,
        }
    }

    /// Names the time from a create or a resume to the next pause or the end.
    pub fn execution(&self) -> Id {
        Id::derived(&[self.sandbox.as_str().as_bytes(), &self.running_since.as_nanosecond().to_le_bytes()])
    }

    /// The [followers](Statement::rows_with) of its change.
    pub(crate) fn statements(&self) -> Result<Vec<Statement>> {
        let bind = |text| {
            sql(text).bind(&self.id).bind(&self.project).bind(self.kind.name()).bind(nanoseconds(self.at))
        };
        let insert =
            bind("INSERT INTO events SELECT $1, $2, $5, $3, $4, $6 FROM changed").bind(&self.sandbox);
        let owe = bind(
            "INSERT INTO webhook_deliveries SELECT webhook, $1, 0, $4 FROM changed, webhook_kinds \
             WHERE project = $2 AND kind = $3",
        );
        Ok(vec![insert.bind(serde_json::to_string(self)?), owe])
    }
}

pub struct EventQuery {
    pub sandbox: Option<SandboxId>,
    /// With none, all kinds count.
    pub kinds: Vec<LifecycleKind>,
    pub oldest_first: bool,
    pub offset: u32,
    pub limit: u32,
}

impl ProjectCatalog {
    pub async fn lifecycle_events(&self, wanted: EventQuery) -> Result<Vec<LifecycleEvent>> {
        let mut query = sql("SELECT record FROM events WHERE project = $1").bind(&self.project);
        if let Some(sandbox) = &wanted.sandbox {
            query.push(" AND sandbox = ").push_value(sandbox);
        }
        if !wanted.kinds.is_empty() {
            query.push(" AND kind").push_in(wanted.kinds.iter().map(|kind| kind.name()));
        }
        query.push(if wanted.oldest_first {
            " ORDER BY happened_at, id"
        } else {
            " ORDER BY happened_at DESC, id DESC"
        });
        query.push(" LIMIT ").push_value(wanted.limit).push(" OFFSET ").push_value(wanted.offset);
        query.records(&self.database).await
    }
}

impl Catalog {
    /// Deletes the events from before this time, and the attempts to deliver them.
    pub async fn forget_lifecycle_events(&self, before: Timestamp) -> Result<()> {
        loop {
            let old = sql("SELECT id FROM events WHERE happened_at < $1 LIMIT 500").bind(nanoseconds(before));
            let old: Vec<String> = old.column(&self.database).await?;
            if old.is_empty() {
                return Ok(());
            }
            for start in [
                "DELETE FROM webhook_deliveries WHERE event",
                "DELETE FROM webhook_attempts WHERE event",
                "DELETE FROM events WHERE id",
            ] {
                let mut delete = sql(start);
                delete.push_in(&old);
                delete.run(&self.database).await?;
            }
        }
    }
}
