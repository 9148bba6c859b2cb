//! What each sandbox and snapshot comes from.
//!
//! Any ancestor may be deleted, so a walk from child to parent could break off. Each record therefore also names
//! its founder, the first sandbox of its lineage, and one query finds all that are left.

use aenv_types::{Descent, Ended, Id, Project, Sandbox, SandboxId, Template};
use serde::de::DeserializeOwned;

use crate::database::{Statement, sql};
use crate::{Catalog, ProjectCatalog, Result, Window};

const BATCH: u32 = 100;

/// Each list is newest first. The sandboxes lack their variables, metadata and egress rules, which may be large.
pub struct Lineage {
    pub sandboxes: Vec<Sandbox>,
    pub ended: Vec<Ended>,
    pub snapshots: Vec<Template>,
}

/// Keeps the place in its lineage of a snapshot or a sandbox whose record is being deleted.
pub(crate) fn add_ancestor(project: &Project, id: &Id, Descent { founder, parent }: Descent) -> Statement {
    let insert = sql("INSERT INTO ancestors VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING");
    insert.bind(id).bind(project).bind(&founder).bind(&parent)
}

impl Catalog {
    /// Forgets the deleted members of the lineages of which nothing else is left.
    pub async fn forget_ancestors(&self) -> Result<()> {
        let mut delete = sql("DELETE FROM ancestors WHERE TRUE");
        for table in ["sandboxes", "endings", "templates"] {
            delete.push(" AND NOT EXISTS (SELECT 1 FROM ").push(table);
            delete.push(
                " AS member WHERE member.project = ancestors.project AND member.founder = ancestors.founder)",
            );
        }
        delete.run(&self.database).await.map(drop)
    }
}

impl ProjectCatalog {
    /// The parent of a snapshot that is deleted, or of a sandbox that is forgotten.
    pub async fn parent_of_deleted(&self, id: &Id) -> Result<Option<Id>> {
        let query = sql("SELECT parent FROM ancestors WHERE id = $1 AND project = $2");
        Ok(query.bind(id).bind(&self.project).ids(&self.database).await?.pop())
    }

    /// Returns up to `limit` records of each kind. With no `founder`, they come from all lineages.
    pub async fn lineage(&self, founder: Option<&SandboxId>, limit: u32) -> Result<Lineage> {
        let select = |start: &'static str| {
            let mut query = sql(start).bind(&self.project);
            if let Some(founder) = founder {
                query.push(" AND founder = ").push_value(founder);
            }
            query
        };
        let sandboxes = select("SELECT record FROM sandboxes WHERE project = $1");
        let ended = select("SELECT record FROM endings WHERE project = $1");
        let snapshots =
            select("SELECT record, staged_on FROM templates WHERE project = $1 AND sandbox IS NOT NULL");
        // Live sandboxes are read first, so one that ends meanwhile is found twice instead of never.
        Ok(Lineage {
            sandboxes: self.without_settings(sandboxes, limit, |it| it).await?,
            ended: self.without_settings(ended, limit, |it: &mut Ended| &mut it.sandbox).await?,
            snapshots: self.with_names(Window::newest(limit).finish(snapshots, "created_at")).await?,
        })
    }

    async fn without_settings<T: DeserializeOwned>(
        &self,
        select: Statement,
        limit: u32,
        sandbox_of: fn(&mut T) -> &mut Sandbox,
    ) -> Result<Vec<T>> {
        let limit = limit as usize;
        let mut found = Vec::new();
        let mut window = Window::newest(BATCH);
        while found.len() < limit {
            let batch: Vec<T> = window.finish(select.clone(), "started_at").records(&self.database).await?;
            if batch.is_empty() {
                break;
            }
            for mut record in batch {
                let sandbox = sandbox_of(&mut record);
                sandbox.settings.clear_secrets();
                sandbox.settings.metadata.clear();
                window.after = Some(sandbox.position());
                found.push(record);
            }
        }
        found.truncate(limit);
        Ok(found)
    }
}
