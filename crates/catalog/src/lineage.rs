//! What each sandbox and snapshot comes from.
//!
//! Any of them may be deleted, so a walk from child to parent would break off. Each names its founder too, and one
//! query finds all that are left of a lineage.

use aenv_store::Id;
use serde::{Deserialize, Serialize};

use crate::database::{Statement, sql};
use crate::{Ended, ProjectCatalog, Result, Sandbox, Source, Template, Window};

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

/// Each newest first.
pub struct Lineage {
    pub sandboxes: Vec<Sandbox>,
    pub ended: Vec<Ended>,
    pub snapshots: Vec<Template>,
}

impl ProjectCatalog {
    /// Up to `limit` of each kind. With no `founder`, of all lineages.
    pub async fn lineage(&self, founder: Option<&Id>, limit: u32) -> Result<Lineage> {
        let newest = |start: &'static str, time| -> Statement {
            let mut query = sql(start).bind(&self.project);
            if let Some(founder) = founder {
                query.push(" AND founder = ").push_value(founder);
            }
            Window::newest(limit).finish(query, time)
        };
        // In this order, one that ends meanwhile is found twice and not missed.
        let sandboxes = newest("SELECT record FROM sandboxes WHERE project = $1", "started_at");
        let ended = newest("SELECT record FROM endings WHERE project = $1", "started_at");
        let snapshots = "SELECT record, staged_on FROM templates WHERE project = $1 AND sandbox IS NOT NULL";
        Ok(Lineage {
            sandboxes: sandboxes.records(&self.database).await?,
            ended: ended.records(&self.database).await?,
            snapshots: self.with_names(newest(snapshots, "created_at")).await?,
        })
    }
}
