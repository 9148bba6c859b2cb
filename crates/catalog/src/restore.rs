//! Putting back the templates that only the store has.
//!
//! They come in no order, so a commit rewrites pages all over each index. Only a large batch shares those among its
//! rows: with a small one, each row costs more the larger the catalog grows.

use crate::database::{Transaction, sql};
use crate::templates::insert;
use crate::{Catalog, Result, Template, nanoseconds};

/// Every other use of the catalog waits for a batch.
const BATCH: usize = 10_000;
/// In KiB. Pages that do not fit are written more than once.
const LARGE_CACHE: &str = "PRAGMA cache_size = -16000";
const USUAL_CACHE: &str = "PRAGMA cache_size = -2000";

/// Adds the templates that are missing, in any order. A name goes to the newest that claims it.
pub struct Restoring<'a> {
    catalog: &'a Catalog,
    batch: Vec<Template>,
    added: u64,
}

impl Catalog {
    pub fn restore_templates(&self) -> Restoring<'_> {
        Restoring { catalog: self, batch: Vec::new(), added: 0 }
    }
}

impl Restoring<'_> {
    pub async fn add(&mut self, template: Template) -> Result<()> {
        self.batch.push(template);
        if self.batch.len() < BATCH { Ok(()) } else { self.commit().await }
    }

    /// Counts those that were missing.
    pub async fn finish(mut self) -> Result<u64> {
        self.commit().await.map(|()| self.added)
    }

    async fn commit(&mut self) -> Result<()> {
        self.batch.sort_unstable_by(|one, other| one.id.as_str().cmp(other.id.as_str()));
        self.tune(LARGE_CACHE).await?;
        let mut transaction = self.catalog.database.begin().await?;
        for template in self.batch.drain(..) {
            if insert(&mut transaction, &template).await? {
                self.added += 1;
                claim_names(&mut transaction, &template).await?;
            }
        }
        transaction.commit().await?;
        self.tune(USUAL_CACHE).await
    }

    /// PostgreSQL's cache is its operator's to set.
    async fn tune(&self, pragma: &'static str) -> Result<()> {
        if self.catalog.is_shared() {
            Ok(())
        } else {
            sql(pragma).run(&self.catalog.database).await.map(drop)
        }
    }
}

async fn claim_names(transaction: &mut Transaction, template: &Template) -> Result<()> {
    for name in &template.names {
        let claim = sql(
            "INSERT INTO names VALUES ($4, $1, $2) ON CONFLICT (project, name) DO UPDATE SET template = $2 \
             WHERE (SELECT created_at FROM templates WHERE id = names.template) < $3",
        );
        claim
            .bind(name)
            .bind(&template.id)
            .bind(nanoseconds(template.created_at))
            .bind(&template.project)
            .run(&mut *transaction)
            .await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use aenv_store::{Id, Shape};
    use jiff::Timestamp;
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn each_is_added_once_and_a_name_goes_to_the_newest_of_any_batch() {
        let (_directory, catalog) = crate::tests::open().await;
        let [old, newest, new] = [1, 3, 2].map(|second| {
            let (id, made) = (Id::random(), Timestamp::from_second(second).unwrap());
            let record = json!({"id": id, "snapshot": id, "shape": Shape::default(), "source": "image", "created_at": made});
            Template { names: vec!["wanted".into()], ..serde_json::from_value(record).unwrap() }
        });
        let mut restoring = catalog.restore_templates();
        for template in std::iter::repeat_n(&old, BATCH - 1).chain([&newest, &new]) {
            restoring.add(template.clone()).await.unwrap();
        }
        assert_eq!(restoring.finish().await.unwrap(), 3);
        assert_eq!(catalog.of(&newest.project).template("wanted").await.unwrap(), Some(newest));
    }
}
