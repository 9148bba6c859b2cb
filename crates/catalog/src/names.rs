//! Templates' names. A family is a name without its tag: `app` and `app:v1` are both of the family `app`.

use std::collections::BTreeSet;

use aenv_types::{Project, TemplateId};

use crate::database::{Transaction, sql};
use crate::{ProjectCatalog, Result};

impl ProjectCatalog {
    /// Gives the names to `template`, or to none. Returns the IDs of the templates that had them.
    pub async fn move_names(&self, names: &[String], template: Option<&TemplateId>) -> Result<Vec<String>> {
        let mut transaction = self.database.begin().await?;
        let losers = move_names(&mut transaction, &self.project, names, template).await?;
        transaction.commit().await?;
        Ok(losers)
    }

    /// Lists the names in a family: `family` itself, and every `family:TAG`.
    pub async fn names_in(&self, family: &str) -> Result<Vec<String>> {
        let rows = sql("SELECT name FROM names WHERE project = $2 AND name = $1 UNION ALL \
             SELECT name FROM names WHERE project = $2 AND name > $1 || ':' AND name < $1 || ';' ORDER BY name");
        rows.bind(family).bind(&self.project).column(&self.database).await
    }

    pub async fn is_published(&self, family: &str) -> Result<bool> {
        let row = sql("SELECT EXISTS (SELECT 1 FROM published WHERE family = $1 AND project = $2)");
        row.bind(family).bind(&self.project).value(&self.database).await
    }

    pub async fn set_published(&self, family: &str, is_published: bool) -> Result<()> {
        let change = match is_published {
            true => "INSERT INTO published VALUES ($2, $1) ON CONFLICT DO NOTHING",
            false => "DELETE FROM published WHERE family = $1 AND project = $2",
        };
        sql(change).bind(family).bind(&self.project).run(&self.database).await.map(drop)
    }
}

pub(crate) async fn move_names(
    transaction: &mut Transaction,
    project: &Project,
    names: &[String],
    template: Option<&TemplateId>,
) -> Result<Vec<String>> {
    let mut losers = Vec::new();
    // Names are locked in sorted order, so that two nodes cannot deadlock.
    for name in BTreeSet::from_iter(names) {
        // Another node may claim the name between the two statements.
        loop {
            let release = sql("DELETE FROM names WHERE project = $1 AND name = $2 RETURNING template");
            losers.extend(release.bind(project).bind(name).column::<String>(&mut *transaction).await?);
            let claim = sql("INSERT INTO names VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
            if template.is_none()
                || claim.bind(project).bind(name).bind(template).run(&mut *transaction).await?
            {
                break;
            }
        }
    }
    Ok(losers)
}
