//! Templates and their names. There may be millions, so every query here follows an index.

use aenv_store::Id;
use jiff::Timestamp;
use sqlx::{QueryBuilder, SqliteConnection, query, query_as, query_scalar};

use crate::names::move_names;
use crate::{Catalog, ProjectCatalog, Result, Source, Template, Window, nanoseconds, parse};

const BATCH: i64 = 1000;

#[derive(Default)]
pub struct TemplateQuery {
    pub only_snapshots: bool,
    /// That it is a snapshot of.
    pub sandbox: Option<String>,
    pub name: Option<String>,
    /// That it was built under.
    pub family: Option<String>,
    /// Leave out snapshots, and each family's builds but the newest.
    pub one_per_family: bool,
    /// Of its ID.
    pub prefix: Option<String>,
    pub window: Window,
}

impl TemplateQuery {
    pub fn position_of(template: &Template) -> (i64, String) {
        (nanoseconds(template.created_at), template.id.to_string())
    }
}

impl Catalog {
    /// A batch of those that were last used before `time`.
    pub async fn templates_unused_since(&self, time: Timestamp) -> Result<Vec<Template>> {
        let rows =
            query_scalar("SELECT record FROM templates WHERE used_at < $1 LIMIT $2").bind(time.as_second());
        parse(rows.bind(BATCH).fetch_all(&self.pool).await?)
    }

    /// A batch of templates' IDs, in order, each with its manifest's.
    pub async fn template_manifests(&self, after: &str) -> Result<Vec<(String, Id)>> {
        let rows = query_as("SELECT id, record FROM templates WHERE id > $1 ORDER BY id LIMIT $2");
        let rows: Vec<(String, String)> = rows.bind(after).bind(BATCH).fetch_all(&self.pool).await?;
        rows.into_iter()
            .map(|(id, record)| Ok((id, serde_json::from_str::<Template>(&record)?.snapshot)))
            .collect()
    }

    pub(crate) async fn fill_template_columns(&self) -> Result<()> {
        let unfilled = || query_scalar("SELECT record FROM templates WHERE created_at IS NULL LIMIT 1");
        while let Some(template) = parse::<Template>(unfilled().fetch_all(&self.pool).await?)?.pop() {
            let update =
                query("UPDATE templates SET created_at = $2, sandbox = $3, used_at = $4 WHERE id = $1");
            let update = update
                .bind(template.id.as_str())
                .bind(nanoseconds(template.created_at))
                .bind(sandbox(&template));
            update.bind(Timestamp::now().as_second()).execute(&self.pool).await?;
        }
        Ok(())
    }
}

impl ProjectCatalog {
    /// Takes the template's names from whichever had them, and returns the IDs of those.
    pub async fn add_template(&self, template: &Template) -> Result<Vec<String>> {
        let mut transaction = self.pool.begin().await?;
        insert(&mut transaction, template).await?;
        let losers = move_names(&mut transaction, &self.project, &template.names, Some(&template.id)).await?;
        transaction.commit().await?;
        Ok(losers)
    }

    /// An ID wins over a name that looks like it.
    pub async fn template(&self, id_or_name: &str) -> Result<Option<Template>> {
        let rows = query_scalar(
            "SELECT record FROM templates WHERE project = $2 AND \
             id IN ($1, (SELECT template FROM names WHERE project = $2 AND name = $1)) ORDER BY id = $1",
        );
        let rows = rows.bind(id_or_name).bind(self.project.as_str());
        Ok(self.with_names(rows.fetch_all(&self.pool).await?).await?.pop())
    }

    pub async fn templates(&self, wanted: TemplateQuery) -> Result<Vec<Template>> {
        // A prefix narrows more than the project does. The expression keeps the planner from the project's indexes.
        let project = if wanted.prefix.is_some() { "project || ''" } else { "project" };
        let mut sql = QueryBuilder::new(format!("SELECT record FROM templates WHERE {project} = "));
        sql.push_bind(self.project.as_str());
        if wanted.only_snapshots {
            sql.push(" AND sandbox IS NOT NULL");
        }
        if let Some(sandbox) = wanted.sandbox {
            sql.push(" AND sandbox = ").push_bind(sandbox);
        }
        if let Some(name) = wanted.name {
            sql.push(" AND id = (SELECT template FROM names WHERE project = ")
                .push_bind(self.project.as_str());
            sql.push(" AND name = ").push_bind(name).push(")");
        }
        if let Some(family) = wanted.family {
            sql.push(" AND family = ").push_bind(family);
        }
        if wanted.one_per_family {
            sql.push(
                " AND sandbox IS NULL AND NOT EXISTS (SELECT 1 FROM templates AS newer \
                 WHERE newer.project = templates.project AND newer.family = templates.family \
                 AND (newer.created_at, newer.id) > (templates.created_at, templates.id))",
            );
        }
        if let Some(prefix) = wanted.prefix {
            sql.push(" AND id >= ").push_bind(&prefix).push(" AND id < ").push_bind(format!("{prefix}~"));
        }
        wanted.window.finish(&mut sql, "created_at");
        self.with_names(sql.build_query_scalar().fetch_all(&self.pool).await?).await
    }

    pub async fn count_templates_of(&self, family: &str) -> Result<i64> {
        let count = query_scalar("SELECT COUNT(*) FROM templates WHERE project = $1 AND family = $2");
        Ok(count.bind(self.project.as_str()).bind(family).fetch_one(&self.pool).await?)
    }

    pub async fn note_template_use(&self, id: &Id) -> Result<()> {
        let update =
            query("UPDATE templates SET used_at = $2 WHERE id = $1 AND used_at < $2 AND project = $3");
        let update = update.bind(id.as_str()).bind(Timestamp::now().as_second());
        update.bind(self.project.as_str()).execute(&self.pool).await?;
        Ok(())
    }

    pub async fn delete_template(&self, id: &Id) -> Result<()> {
        let delete = query("DELETE FROM templates WHERE project = $1 AND id = $2");
        delete.bind(self.project.as_str()).bind(id.as_str()).execute(&self.pool).await?;
        Ok(())
    }

    async fn with_names(&self, rows: Vec<String>) -> Result<Vec<Template>> {
        let mut templates: Vec<Template> = parse(rows)?;
        let mut sql = QueryBuilder::new("SELECT name, template FROM names WHERE template IN (NULL");
        templates.iter().for_each(|template| _ = sql.push(", ").push_bind(template.id.as_str()));
        let mut names: Vec<(String, String)> = sql.push(")").build_query_as().fetch_all(&self.pool).await?;
        names.sort();
        for template in &mut templates {
            template.names = names
                .iter()
                .filter(|(_, id)| id == template.id.as_str())
                .map(|(name, _)| name.clone())
                .collect();
        }
        Ok(templates)
    }
}

/// Says whether it was missing.
pub(crate) async fn insert(connection: &mut SqliteConnection, template: &Template) -> Result<bool> {
    let insert = query("INSERT INTO templates VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING");
    let insert = insert
        .bind(template.id.as_str())
        .bind(serde_json::to_string(template)?)
        .bind(nanoseconds(template.created_at));
    Ok(insert
        .bind(sandbox(template))
        .bind(Timestamp::now().as_second())
        .bind(template.family())
        .bind(template.project.as_str())
        .execute(connection)
        .await?
        .rows_affected()
        == 1)
}

pub(crate) fn sandbox(template: &Template) -> Option<&str> {
    if let Source::Sandbox(id) = &template.source { Some(id.as_str()) } else { None }
}
