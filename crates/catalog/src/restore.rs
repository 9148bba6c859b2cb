//! Putting back the templates that only the store has.

use sqlx::query;

use crate::templates::{insert, nanoseconds};
use crate::{Catalog, Result, Template};

impl Catalog {
    /// Adds those that are missing, in any order, and counts them. A name goes to the newest that claims it.
    pub async fn restore_templates(&self, templates: &[Template]) -> Result<u64> {
        let (mut transaction, mut count) = (self.pool.begin().await?, 0);
        for template in templates {
            if insert(&mut transaction, template).await? {
                count += 1;
                for name in &template.names {
                    let claim = query(
                        "INSERT INTO names VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET template = $2 \
                         WHERE (SELECT created_at FROM templates WHERE id = names.template) < $3",
                    );
                    claim
                        .bind(name)
                        .bind(template.id.as_str())
                        .bind(nanoseconds(template))
                        .execute(&mut *transaction)
                        .await?;
                }
            }
        }
        transaction.commit().await?;
        Ok(count)
    }
}
