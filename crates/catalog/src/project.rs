//! The part of the catalog that one project sees.

use aenv_types::{Id, Project};

use crate::Catalog;
use crate::database::Database;

/// One project's part of the catalog. To each of its queries, another project's rows do not exist.
#[derive(Clone)]
pub struct ProjectCatalog {
    pub(crate) database: Database,
    pub(crate) node: Id,
    pub(crate) run: Id,
    pub(crate) project: Project,
}

impl Catalog {
    pub fn of(&self, project: &Project) -> ProjectCatalog {
        let Self { database, node, run } = self.clone();
        ProjectCatalog { database, node, run, project: project.clone() }
    }
}

impl ProjectCatalog {
    pub fn project(&self) -> &Project {
        &self.project
    }
}
