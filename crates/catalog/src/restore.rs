//! Putting back the templates that only the store has, for `aenv store reindex`.
//!
//! Templates arrive in no order, so each commit rewrites pages all over each index. A large batch shares that cost
//! among its rows. With small batches, each row would cost more as the catalog grows.

use std::collections::HashSet;

use aenv_types::{Id, Template};

use crate::database::{Transaction, sql};
use crate::templates::insert;
use crate::{Catalog, Result, nanoseconds};

const MAX_IDS_PER_QUERY: usize = 500;
/// In a large transaction, the pages that do not fit in the cache would be written more than once.
const LARGE_CACHE: &str = "PRAGMA cache_size = -16000";
const DEFAULT_CACHE: &str = "PRAGMA cache_size = -2000";

impl Catalog {
    /// Returns those of `ids` that belong to a template or a sandbox, even one that has ended.
    pub async fn known_records(&self, ids: &[Id]) -> Result<HashSet<Id>> {
        let mut known = HashSet::new();
        for ids in ids.chunks(MAX_IDS_PER_QUERY) {
            for table in ["templates", "sandboxes", "endings"] {
                let mut query = sql("SELECT id FROM ");
                query.push(table).push(" WHERE id").push_in(ids);
                known.extend(query.ids::<Id>(&self.database).await?);
            }
        }
        Ok(known)
    }

    /// Adds the templates that are missing, and counts them. Across all batches, a name goes to the newest template
    /// that claims it.
    ///
    /// Every other use of the catalog waits meanwhile.
    pub async fn restore_templates(&self, mut batch: Vec<Template>) -> Result<u64> {
        batch.sort_unstable_by(|one, other| one.id.as_str().cmp(other.id.as_str()));
        self.database.tune_sqlite(LARGE_CACHE).await?;
        let mut transaction = self.database.begin().await?;
        let mut added = 0;
        for template in batch {
            if insert(&mut transaction, &template).await? {
                added += 1;
                claim_names(&mut transaction, &template).await?;
            }
        }
        transaction.commit().await?;
        self.database.tune_sqlite(DEFAULT_CACHE).await.map(|()| added)
    }
}

async fn claim_names(transaction: &mut Transaction, template: &Template) -> Result<()> {
    for name in &template.names {
        let claim = sql(
            "INSERT INTO names VALUES ($4, $1, $2) ON CONFLICT (project, name) DO UPDATE SET template = $2 \
             WHERE (SELECT created_at FROM templates WHERE id = names.template) < $3",
        );
        let claim = claim.bind(name).bind(&template.id).bind(nanoseconds(template.created_at));
        claim.bind(&template.project).run(&mut *transaction).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use aenv_types::Shape;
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
        let ids = [old.id.clone(), new.id.clone()].map(Id::from);
        assert_eq!(catalog.restore_templates(vec![old.clone(), old, newest.clone()]).await.unwrap(), 2);
        assert_eq!(catalog.known_records(&ids).await.unwrap(), [ids[0].clone()].into());
        assert_eq!(catalog.restore_templates(vec![new]).await.unwrap(), 1);
        assert_eq!(catalog.of(&newest.project).template("wanted").await.unwrap(), Some(newest));
    }
}
