//! Templates' names. A family is a name without its tag: `app` and `app:v1` are both of the family `app`.

use aenv_store::Id;
use sqlx::{SqliteConnection, query, query_scalar};

use crate::{Project, ProjectCatalog, Result};

impl ProjectCatalog {
    /// Gives the names to `template`, or to none. Returns the IDs of the templates that had them.
    pub async fn move_names(&self, names: &[String], template: Option<&Id>) -> Result<Vec<String>> {
        let mut transaction = self.pool.begin().await?;
        let losers = move_names(&mut transaction, &self.project, names, template).await?;
        transaction.commit().await?;
        Ok(losers)
    }

    /// `family` itself, if it is a name, and all that continue it with a colon.
    pub async fn names_in(&self, family: &str) -> Result<Vec<String>> {
        let rows = query_scalar(
            "SELECT name FROM names WHERE project = $2 AND name = $1 UNION ALL \
             SELECT name FROM names WHERE project = $2 AND name > $1 || ':' AND name < $1 || ';' ORDER BY name",
        );
        Ok(rows.bind(family).bind(self.project.as_str()).fetch_all(&self.pool).await?)
    }

    pub async fn is_published(&self, family: &str) -> Result<bool> {
        let row = query_scalar("SELECT EXISTS (SELECT 1 FROM published WHERE family = $1 AND project = $2)");
        Ok(row.bind(family).bind(self.project.as_str()).fetch_one(&self.pool).await?)
    }

    pub async fn set_published(&self, family: &str, is_published: bool) -> Result<()> {
        let change = match is_published {
            true => "INSERT INTO published VALUES ($2, $1) ON CONFLICT DO NOTHING",
            false => "DELETE FROM published WHERE family = $1 AND project = $2",
        };
        query(change).bind(family).bind(self.project.as_str()).execute(&self.pool).await?;
        Ok(())
    }
}

pub(crate) async fn move_names(
    connection: &mut SqliteConnection,
    project: &Project,
    names: &[String],
    template: Option<&Id>,
) -> Result<Vec<String>> {
    let mut losers = Vec::new();
    for name in names {
        let release = query_scalar("DELETE FROM names WHERE project = $1 AND name = $2 RETURNING template")
            .bind(project.as_str())
            .bind(name);
        losers.extend(release.fetch_optional(&mut *connection).await?);
        if let Some(template) = template {
            let claim = query("INSERT INTO names VALUES ($1, $2, $3)")
                .bind(project.as_str())
                .bind(name)
                .bind(template.as_str());
            claim.execute(&mut *connection).await?;
        }
    }
    Ok(losers)
}
