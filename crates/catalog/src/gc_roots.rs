//! Each record has a GC root in the store. It keeps the record's snapshot, and can restore the record to a new catalog.
//!
//! A root has its record's ID, unless the record was adopted from another catalog. That catalog may come back and
//! still use the first root, so the adopter writes its own under another ID. A fact names that ID. The fact
//! outlasts the record, because the root must still be ended after the record is deleted.

use std::collections::HashSet;
use std::time::Duration;

use aenv_store::Store;
use aenv_types::{GcRoot, Id, Sandbox, Template};

use crate::database::{Database, sql};
use crate::{Catalog, ProjectCatalog, Result, parse};

const PAGE: i64 = 1000;

/// The root that a record needs in the store.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordRoot {
    pub record: Id,
    pub id: Id,
    pub root: GcRoot,
}

impl RecordRoot {
    fn new(record: &Id, adopted: Option<String>, root: GcRoot) -> Result<Self> {
        Ok(Self { id: adopted.map_or(Ok(record.clone()), parse)?, record: record.clone(), root })
    }

    /// Whether `stored` keeps the record's manifests, for as long as the record needs them.
    pub fn is_met_by(&self, stored: &GcRoot) -> bool {
        use std::mem::discriminant;
        stored.manifests == self.root.manifests
            && discriminant(&stored.holder) == discriminant(&self.root.holder)
    }
}

impl ProjectCatalog {
    /// Replaces the root of `record`.
    pub async fn put_root(&self, store: &Store, record: &Id, root: &GcRoot) -> Result<()> {
        Ok(store.put_root(&root_id(&self.database, record).await?, root)?)
    }
}

impl Catalog {
    /// Waits until the root of `record` that this node has staged is in the store. See [`Store::flush`].
    pub async fn flush_root(&self, store: &Store, record: &Id, timeout: Duration) -> Result<()> {
        Ok(store.flush_root(&root_id(&self.database, record).await?, timeout).await?)
    }

    /// The ID that the root of `record` gets if this node adopts it.
    pub fn adopted_root_id(&self, record: &Id) -> Id {
        Id::derived(&[b"adopted root", self.node.as_str().as_bytes(), record.as_str().as_bytes()])
    }

    /// From now on the roots of `records` have their [adopted IDs](Self::adopted_root_id).
    pub async fn note_adopted(&self, records: &[Id]) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        for record in records {
            let note = sql(
                "INSERT INTO facts VALUES ('root ' || $1, $2) ON CONFLICT (name) DO UPDATE SET value = $2",
            );
            note.bind(record).bind(&self.adopted_root_id(record)).run(&mut transaction).await?;
        }
        transaction.commit().await
    }

    /// The IDs of the roots of all records, and of those that are being made or deleted.
    pub async fn root_ids(&self) -> Result<HashSet<Id>> {
        let mut ids = HashSet::new();
        // Intents are read first. An intent stays until its record exists, so a record that is being made is not missed.
        for (table, column) in [("intents", "subject"), ("sandboxes", "id"), ("templates", "id")] {
            let mut after = String::new();
            loop {
                let mut page = sql("SELECT ");
                page.push(column).push(", facts.value FROM ").push(table);
                page.push(" LEFT JOIN facts ON facts.name = 'root ' || ").push(column);
                page.push(" WHERE ").push(column).push(" > ").push_value(&after);
                page.push(" ORDER BY 1 LIMIT ").push_value(PAGE);
                let page: Vec<(String, Option<String>)> = page.rows(&self.database).await?;
                let Some((last, _)) = page.last() else { break };
                after = last.clone();
                for (record, adopted) in page {
                    ids.insert(parse(adopted.unwrap_or(record))?);
                }
            }
        }
        Ok(ids)
    }

    /// A page of sandboxes' roots, in the order of the sandboxes' IDs.
    pub async fn sandbox_roots_after(&self, id: &str) -> Result<Vec<RecordRoot>> {
        let read = |(record, adopted): (String, Option<String>)| {
            let sandbox: Sandbox = serde_json::from_str(&record)?;
            RecordRoot::new(&sandbox.id, adopted, sandbox.root())
        };
        self.page_of("sandboxes", id).await?.into_iter().map(read).collect()
    }

    /// A page of templates' roots, in the order of the templates' IDs. These roots lack the templates' names.
    pub async fn template_roots_after(&self, id: &str) -> Result<Vec<RecordRoot>> {
        let read = |(record, adopted): (String, Option<String>)| {
            let template: Template = serde_json::from_str(&record)?;
            RecordRoot::new(&template.id, adopted, template.root())
        };
        self.page_of("templates", id).await?.into_iter().map(read).collect()
    }

    /// The root that `record` needs, unless there is no such record.
    pub async fn record_root(&self, record: &Id) -> Result<Option<RecordRoot>> {
        let root = match self.sandbox(&record.clone().into()).await? {
            Some(sandbox) => sandbox.root(),
            None => {
                let project = sql("SELECT project FROM templates WHERE id = $1").bind(record);
                let Some(project) = project.column(&self.database).await?.pop() else { return Ok(None) };
                let template = self.of(&parse(project)?).template(record.as_str()).await?;
                let Some(template) = template.filter(|it| *it.id == *record) else { return Ok(None) };
                template.root()
            }
        };
        Ok(Some(RecordRoot { record: record.clone(), id: root_id(&self.database, record).await?, root }))
    }

    /// Whether the root of `record` may differ from the record without damage: it is being changed, or may still be
    /// in another node's staging.
    pub async fn is_root_in_flux(&self, record: &Id) -> Result<bool> {
        let query = sql("SELECT EXISTS (SELECT 1 FROM intents WHERE subject = $1) \
             OR EXISTS (SELECT 1 FROM sandboxes WHERE id = $1 AND node <> $2) \
             OR EXISTS (SELECT 1 FROM templates WHERE id = $1 AND staged_on <> $2)");
        query.bind(record).bind(&self.node).value(&self.database).await
    }

    /// Reads a page of records, each with its root's ID if it was adopted.
    async fn page_of(&self, table: &'static str, after: &str) -> Result<Vec<(String, Option<String>)>> {
        let mut page = sql("SELECT record, facts.value FROM ");
        page.push(table).push(" LEFT JOIN facts ON facts.name = 'root ' || id WHERE id > ").push_value(after);
        page.push(" ORDER BY id LIMIT ").push_value(PAGE);
        page.rows(&self.database).await
    }
}

/// The ID of the root of `record`, which may have been deleted.
pub(crate) async fn root_id(database: &Database, record: &Id) -> Result<Id> {
    let adopted = sql("SELECT value FROM facts WHERE name = 'root ' || $1").bind(record);
    Ok(adopted.ids(database).await?.pop().unwrap_or_else(|| record.clone()))
}

#[cfg(test)]
mod tests {
    use aenv_types::NodeId;

    use super::*;
    use crate::Location;
    use crate::tests::{SANDBOX_V1, open, template};

    #[tokio::test]
    async fn an_adopted_record_never_touches_its_first_root() {
        let (place, cluster) = open().await;
        let path = |name| place.directory.path().join(name);
        let store = Store::open(path("store").to_str().unwrap(), &path("staging")).unwrap();
        let single = Catalog::open(&Location::File(path("single")), NodeId::random()).await.unwrap();
        let (sandbox, template) = (serde_json::from_str::<Sandbox>(SANDBOX_V1).unwrap(), template("app"));
        let records = [sandbox.id.clone().into(), template.id.clone().into()];
        single.note_adopted(&records).await.unwrap();
        single.restore_sandbox(&sandbox).await.unwrap();
        single.restore_templates(vec![template.clone()]).await.unwrap();
        cluster.merge(&single).await.unwrap();

        let ids = records.clone().map(|record| single.adopted_root_id(&record));
        assert_eq!(cluster.root_ids().await.unwrap(), ids.clone().into());
        assert_eq!(cluster.sandbox_roots_after("").await.unwrap()[0].id, ids[0]);
        assert_eq!(cluster.template_roots_after("").await.unwrap()[0].id, ids[1]);
        assert_eq!(cluster.record_root(&template.id).await.unwrap().unwrap().root, template.root());
        assert!(!cluster.is_root_in_flux(&sandbox.id).await.unwrap());

        let own = cluster.of(&template.project);
        own.put_root(&store, &sandbox.id, &sandbox.root()).await.unwrap();
        own.without_root((&store, &template.id, template.root()), own.delete_template(&template.id))
            .await
            .unwrap();
        cluster.recover(&store).await.unwrap();
        assert_eq!(ids.map(|id| store.root(&id).unwrap().unwrap().has_ended()), [false, true]);
        assert!(records.iter().all(|record| store.root(record).unwrap().is_none()));
    }
}
