//! Templates and their names. There may be millions, so every query here follows an index.

use aenv_types::{ManifestId, NodeId, Project, Source, Template, TemplateId};
use jiff::Timestamp;

use crate::database::{Statement, Transaction, sql};
use crate::lineage::add_ancestor;
use crate::names::move_names;
use crate::prefilter::containing;
use crate::{Catalog, Error, ProjectCatalog, Result, Window, nanoseconds};

const BATCH: i64 = 1000;

pub struct Candidate {
    pub template: Template,
    /// For another project's template, the published families that it may belong to.
    pub published: Vec<String>,
}

#[derive(Default)]
pub struct TemplateQuery {
    pub only_snapshots: bool,
    /// Only the snapshots of this sandbox.
    pub sandbox: Option<String>,
    pub name: Option<String>,
    /// Only the templates that were built under this name.
    pub family: Option<String>,
    /// Leaves out snapshots, and all but the newest build of each family.
    pub one_per_family: bool,
    /// Only the templates whose IDs start with this.
    pub prefix: Option<String>,
    /// Only the templates that have this in a name, or at the start of their IDs.
    pub search: Option<String>,
    pub window: Window,
}

impl TemplateQuery {
    pub fn position_of(template: &Template) -> (i64, String) {
        (nanoseconds(template.created_at), template.id.to_string())
    }
}

impl Catalog {
    /// Returns a batch of the templates that were last used before `time`.
    pub async fn templates_unused_since(&self, time: Timestamp) -> Result<Vec<Template>> {
        let rows = sql("SELECT record FROM templates WHERE used_at < $1 LIMIT $2").bind(time.as_second());
        rows.bind(BATCH).records(&self.database).await
    }

    /// Returns a batch of the snapshots whose time is up.
    pub async fn expired_templates(&self, now: Timestamp) -> Result<Vec<Template>> {
        let rows = sql(
            "SELECT record FROM template_expiries JOIN templates USING (id) WHERE expires_at < $1 LIMIT $2",
        );
        rows.bind(now.as_second()).bind(BATCH).records(&self.database).await
    }

    /// Lists the templates that were last used no later than `time`, and have a name that starts with `prefix`.
    pub async fn named_templates_unused_since(&self, prefix: &str, time: Timestamp) -> Result<Vec<Template>> {
        let rows = sql("SELECT record FROM names JOIN templates ON templates.id = names.template \
             WHERE name LIKE $1 || '%' AND used_at <= $2");
        rows.bind(prefix).bind(time.as_second()).records(&self.database).await
    }

    /// Returns the next batch of template IDs, in order, each with the ID of its manifest.
    pub async fn template_manifests(&self, after: &str) -> Result<Vec<(String, ManifestId)>> {
        let rows = sql("SELECT id, record FROM templates WHERE id > $1 ORDER BY id LIMIT $2");
        let rows: Vec<(String, String)> = rows.bind(after).bind(BATCH).rows(&self.database).await?;
        rows.into_iter()
            .map(|(id, record)| Ok((id, serde_json::from_str::<Template>(&record)?.snapshot)))
            .collect()
    }

    /// Lists the templates that may not have reached the store, and are staged on this node or on one that is gone.
    pub async fn staged_templates(&self) -> Result<Vec<Template>> {
        let query = sql("SELECT record, staged_on FROM templates \
             WHERE staged_on IS NOT NULL AND staged_on NOT IN (SELECT id FROM nodes WHERE id <> $1)");
        query.bind(&self.node).records_with_node(&self.database, staged_on).await
    }
}

impl ProjectCatalog {
    /// Adds a template and moves its names to it. Returns the IDs of the templates that had those names.
    pub async fn add_template(&self, template: &Template) -> Result<Vec<String>> {
        let mut transaction = self.database.begin().await?;
        // An expelled node must not publish a build that another node has taken over or ended.
        let fence = sql(
            "UPDATE builds SET node = node WHERE id = $1 RETURNING has_ended OR COALESCE(node, $2) <> $2",
        );
        if fence.bind(&template.id).bind(&self.node).column(&mut transaction).await?.pop() == Some(true) {
            return Err(Error::NotOwner);
        }
        insert(&mut transaction, template).await?;
        let losers = move_names(&mut transaction, &self.project, &template.names, Some(&template.id)).await?;
        transaction.commit().await?;
        Ok(losers)
    }

    /// Finds a template by its ID or, if none has that ID, by its name.
    pub async fn template(&self, id_or_name: &str) -> Result<Option<Template>> {
        let mut found = self.candidates(&[id_or_name], &[(&self.project, id_or_name)]).await?;
        found.retain(|it| it.template.project == self.project);
        found.sort_by_key(|it| it.template.id.as_str() == id_or_name);
        Ok(found.pop().map(|it| it.template))
    }

    /// Finds, in one statement, the templates that have any of `ids` or `names`. They may be other projects', which the
    /// caller must leave out unless they are published.
    pub async fn candidates(&self, ids: &[&str], names: &[(&Project, &str)]) -> Result<Vec<Candidate>> {
        // Its family is that of its build, or its first name without the tag, or its ID. The caller picks the right one.
        let mut query = sql("SELECT id, record, staged_on, name, published.family FROM templates \
             LEFT JOIN names ON names.template = id LEFT JOIN published ON published.project = templates.project \
             AND templates.project <> $1 AND (published.family IN (templates.family, id) \
             OR published.family = substr(name, 1, CAST(length(published.family) AS INTEGER))) WHERE id IN (NULL")
        .bind(&self.project);
        for id in ids {
            query.push(", ").push_value(*id);
        }
        for (project, name) in names {
            query.push(", (SELECT template FROM names WHERE project = ").push_value(*project);
            query.push(" AND name = ").push_value(*name).push(")");
        }
        query.push(") ORDER BY id, name");
        let mut found: Vec<Candidate> = Vec::new();
        type Text = Option<String>;
        for (id, record, node, name, published) in
            query.rows::<(String, String, Text, Text, Text)>(&self.database).await?
        {
            let mut own = match found.pop_if(|last| last.template.id.as_str() == id) {
                Some(own) => own,
                None => Candidate { template: serde_json::from_str(&record)?, published: Vec::new() },
            };
            own.template.staged_on = node.map(crate::parse).transpose()?;
            own.template.names.extend(name);
            own.template.names.dedup();
            own.published.extend(published);
            found.push(own);
        }
        Ok(found)
    }

    pub async fn templates(&self, wanted: TemplateQuery) -> Result<Vec<Template>> {
        // A prefix is more selective than the project. The `|| ''` keeps the planner from choosing the project's indexes.
        let project = if wanted.prefix.is_some() { "project || '' = $1" } else { "project = $1" };
        let mut query = sql("SELECT record, staged_on FROM templates WHERE ").bind(&self.project);
        query.push(project);
        if wanted.only_snapshots {
            query.push(" AND sandbox IS NOT NULL");
        }
        if let Some(sandbox) = wanted.sandbox {
            query.push(" AND sandbox = ").push_value(sandbox);
        }
        if let Some(name) = wanted.name {
            query.push(" AND id = (SELECT template FROM names WHERE project = $1 AND name = ");
            query.push_value(name).push(")");
        }
        if let Some(family) = wanted.family {
            query.push(" AND family = ").push_value(family);
        }
        if wanted.one_per_family {
            query.push(
                " AND sandbox IS NULL AND NOT EXISTS (SELECT 1 FROM templates AS newer \
                 WHERE newer.project = templates.project AND newer.family = templates.family \
                 AND (newer.created_at, newer.id) > (templates.created_at, templates.id))",
            );
        }
        if let Some(prefix) = wanted.prefix {
            query.push(" AND id >= ").push_value(&prefix).push(" AND id < ").push_value(format!("{prefix}~"));
        }
        if let Some(text) = wanted.search {
            query.push(" AND (id IN (SELECT template FROM names WHERE project = $1 AND lower(name) LIKE ");
            query.push_value(containing(&text)).push(" ESCAPE '!') OR id LIKE ");
            query.push_value(&containing(&text)[1..]).push(" ESCAPE '!')");
        }
        self.with_names(wanted.window.finish(query, "created_at")).await
    }

    pub async fn count_templates_of(&self, family: &str) -> Result<i64> {
        let count = sql("SELECT COUNT(*) FROM templates WHERE project = $1 AND family = $2");
        count.bind(&self.project).bind(family).value(&self.database).await
    }

    pub async fn note_template_use(&self, id: &TemplateId) -> Result<()> {
        let update = sql("UPDATE templates SET used_at = $2 WHERE id = $1 AND used_at < $2 AND project = $3");
        let update = update.bind(id).bind(Timestamp::now().as_second());
        update.bind(&self.project).run(&self.database).await.map(drop)
    }

    pub async fn note_template_stored(&self, id: &TemplateId) -> Result<()> {
        let update = sql("UPDATE templates SET staged_on = NULL WHERE project = $1 AND id = $2");
        update.bind(&self.project).bind(id).run(&self.database).await.map(drop)
    }

    pub async fn delete_template(&self, id: &TemplateId) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        let delete = sql("DELETE FROM templates WHERE project = $1 AND id = $2 RETURNING record");
        let deleted: Vec<Template> = delete.bind(&self.project).bind(id).records(&mut transaction).await?;
        for descent in deleted.iter().filter_map(Template::descent) {
            add_ancestor(&self.project, id, descent).run(&mut transaction).await?;
        }
        transaction.commit().await
    }

    pub(crate) async fn with_names(&self, query: Statement) -> Result<Vec<Template>> {
        let mut templates = query.records_with_node(&self.database, staged_on).await?;
        let mut names = sql("SELECT name, template FROM names WHERE template");
        names.push_in(templates.iter().map(|template| &template.id));
        let mut names: Vec<(String, String)> = names.rows(&self.database).await?;
        names.sort();
        for template in &mut templates {
            let own = names.iter().filter(|(_, id)| id == template.id.as_str());
            template.names = own.map(|(name, _)| name.clone()).collect();
        }
        Ok(templates)
    }
}

/// Adds the template's row unless it exists. Returns whether it did.
pub(crate) async fn insert(transaction: &mut Transaction, template: &Template) -> Result<bool> {
    let sandbox = if let Source::Sandbox(id) = &template.source { Some(id) } else { None };
    let is_new =
        sql("INSERT INTO templates VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING")
            .bind(&template.id)
            .bind(serde_json::to_string(template)?)
            .bind(nanoseconds(template.created_at))
            .bind(sandbox)
            .bind(Timestamp::now().as_second())
            .bind(template.family())
            .bind(&template.project)
            .bind(template.staged_on.as_ref())
            .bind(template.descent().map(|descent| descent.founder).as_ref())
            .run(&mut *transaction)
            .await?;
    if let Some(time) = template.expires_at.filter(|_| is_new) {
        let insert = sql("INSERT INTO template_expiries VALUES ($1, $2)");
        insert.bind(&template.id).bind(time.as_second()).run(transaction).await?;
    }
    Ok(is_new)
}

fn staged_on(template: &mut Template) -> &mut Option<NodeId> {
    &mut template.staged_on
}
