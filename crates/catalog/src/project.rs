//! The part of the catalog that one project sees.

use std::sync::Arc;

use aenv_types::{Id, NodeId, Project};

use crate::Catalog;
use crate::database::Database;
use crate::leases::Leases;

/// A handle whose queries see only one project's rows.
#[derive(Clone)]
pub struct ProjectCatalog {
    pub(crate) database: Database,
    pub(crate) leases: Arc<Leases>,
    pub(crate) node: NodeId,
    pub(crate) run: Id,
    pub(crate) project: Project,
}

impl Catalog {
    pub fn of(&self, project: &Project) -> ProjectCatalog {
        let Self { database, leases, node, run, .. } = self.clone();
        ProjectCatalog { database, leases, node, run, project: project.clone() }
    }
}

impl ProjectCatalog {
    pub fn project(&self) -> &Project {
        &self.project
    }
}
