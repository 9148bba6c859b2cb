//! What each sandbox and snapshot comes from.
//!
//! Any of them may be deleted, so a walk from child to parent would break off. Each names its founder too, and one
//! query finds all that are left of a lineage.

use aenv_store::Id;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::database::{Statement, sql};
use crate::{Ended, ProjectCatalog, Result, Sandbox, Source, Template, Window};

const BATCH: u32 = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Descent {
    /// The first sandbox of the lineage, which was created from an image or a build.
    pub founder: Id,
    /// A template, a snapshot or a sandbox.
    pub parent: Id,
}

impl Sandbox {
    pub fn descent(&self) -> Descent {
        let own = || Descent { founder: self.id.clone(), parent: self.settings.template.clone() };
        self.settings.descent.clone().unwrap_or_else(own)
    }

    /// For what is made of it.
    pub fn as_parent(&self) -> Descent {
        Descent { parent: self.id.clone(), ..self.descent() }
    }
}

impl Template {
    /// Only a snapshot has one.
    pub fn descent(&self) -> Option<Descent> {
        let Source::Sandbox(sandbox) = &self.source else { return None };
        self.descent.clone().or_else(|| Some(Descent { founder: sandbox.clone(), parent: sandbox.clone() }))
    }

    /// For what is made of it.
    pub fn as_parent(&self) -> Option<Descent> {
        Some(Descent { parent: self.id.clone(), ..self.descent()? })
    }
}

/// Each newest first. The sandboxes lack their variables and metadata, which may be large.
pub struct Lineage {
    pub sandboxes: Vec<Sandbox>,
    pub ended: Vec<Ended>,
    pub snapshots: Vec<Template>,
}

impl ProjectCatalog {
    /// Up to `limit` of each kind. With no `founder`, of all lineages.
    pub async fn lineage(&self, founder: Option<&Id>, limit: u32) -> Result<Lineage> {
        let select = |start: &'static str| {
            let mut query = sql(start).bind(&self.project);
            if let Some(founder) = founder {
                query.push(" AND founder = ").push_value(founder);
            }
            query
        };
        let snapshots =
            select("SELECT record, staged_on FROM templates WHERE project = $1 AND sandbox IS NOT NULL");
        // In this order, one that ends meanwhile is found twice and not missed.
        Ok(Lineage {
            sandboxes: self
                .slimmed(|| select("SELECT record FROM sandboxes WHERE project = $1"), limit, |it| it)
                .await?,
            ended: self
                .slimmed(
                    || select("SELECT record FROM endings WHERE project = $1"),
                    limit,
                    |it: &mut Ended| &mut it.sandbox,
                )
                .await?,
            snapshots: self.with_names(Window::newest(limit).finish(snapshots, "created_at")).await?,
        })
    }

    async fn slimmed<T: DeserializeOwned>(
        &self,
        select: impl Fn() -> Statement,
        limit: u32,
        sandbox_of: fn(&mut T) -> &mut Sandbox,
    ) -> Result<Vec<T>> {
        let (mut found, mut window, limit) = (Vec::new(), Window::newest(BATCH), limit as usize);
        while found.len() < limit {
            let batch: Vec<T> = window.clone().finish(select(), "started_at").records(&self.database).await?;
            if batch.is_empty() {
                break;
            }
            for mut record in batch {
                let sandbox = sandbox_of(&mut record);
                (sandbox.settings.env, sandbox.settings.metadata, sandbox.settings.egress) =
                    Default::default();
                window.after = Some(sandbox.position());
                found.push(record);
            }
        }
        found.truncate(limit);
        Ok(found)
    }
}
