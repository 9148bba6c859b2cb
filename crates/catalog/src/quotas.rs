//! What a project may have. `admission.rs` enforces these limits, and `storage.rs` the one on stored bytes.

use aenv_types::Project;
use serde::{Deserialize, Serialize};

use crate::database::sql;
use crate::{Catalog, ProjectCatalog, Result};

/// A project's limits. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub running: Option<u32>,
    /// This and `memory_mib` limit the running sandboxes and the build VMs together.
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// Limits the sandboxes, running or paused.
    pub sandboxes: Option<u32>,
    /// Limits the templates and snapshots together.
    pub templates: Option<u32>,
    /// Limits the builds that are running a step. The others wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builds: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_mib: Option<u32>,
}

impl Quota {
    /// Layers, uploads and steps all serve to make templates, so a project that may have none may store nothing.
    pub fn storage_bytes(self) -> Option<u64> {
        if self.templates == Some(0) { Some(0) } else { self.storage_mib.map(|mib| u64::from(mib) << 20) }
    }
}

/// How much there is of each thing that a [`Quota`] limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub running: i64,
    pub vcpus: i64,
    pub memory_mib: i64,
    pub sandboxes: i64,
    pub templates: i64,
    pub builds: i64,
    pub storage_mib: i64,
}

/// The limit that a demand would exceed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("project {project} has a quota of {limit} for {what}")]
pub struct Excess {
    pub(crate) project: Project,
    pub(crate) what: &'static str,
    pub(crate) limit: u32,
    pub asked: u32,
}

impl Excess {
    pub fn of_storage(project: &Project, quota: Quota, asked_bytes: u64) -> Self {
        let (what, limit) = match quota.templates {
            Some(0) => ("templates and snapshots", 0),
            _ => ("MiB of storage", quota.storage_mib.unwrap_or(u32::MAX)),
        };
        let asked = u32::try_from(asked_bytes.div_ceil(1 << 20)).unwrap_or(u32::MAX).max(1);
        Self { project: project.clone(), what, limit, asked }
    }

    /// Whether the demand would be too much even if the project had nothing else.
    pub fn is_hopeless(&self) -> bool {
        self.asked > self.limit
    }
}

impl Catalog {
    pub async fn set_quota(&self, project: &Project, quota: Quota) -> Result<()> {
        let change = match quota == Quota::default() {
            true => sql("DELETE FROM quotas WHERE project = $1"),
            false => {
                sql("INSERT INTO quotas VALUES ($2, $1) ON CONFLICT (project) DO UPDATE SET record = $1")
                    .bind(serde_json::to_string(&quota)?)
            }
        };
        let mut transaction = self.database.begin().await?;
        change.bind(project).run(&mut transaction).await?;
        // What is admitted while there is no quota takes nothing from the headroom.
        sql("DELETE FROM quota_headroom WHERE project = $1").bind(project).run(&mut transaction).await?;
        transaction.commit().await?;
        self.outwait_caches().await;
        Ok(())
    }
}

impl ProjectCatalog {
    pub async fn quota(&self) -> Result<Quota> {
        let rows = sql("SELECT record FROM quotas WHERE project = $1").bind(&self.project);
        Ok(rows.records(&self.database).await?.pop().unwrap_or_default())
    }
}
