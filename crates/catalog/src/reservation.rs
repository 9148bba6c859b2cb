//! A row that counts against a quota for as long as a value in this process lives.

use std::sync::Arc;
use std::time::Duration;

use crate::database::{Database, Statement, sql};
use crate::{Catalog, Result};

/// Counts against a quota until it and its clones are dropped. By then the sandbox or template should have its record.
#[derive(Clone, Default)]
#[must_use]
pub struct Reservation(Arc<Rows>);

/// The statement that deletes them. In a project that has no quota, sandboxes and templates need no row.
#[derive(Default)]
struct Rows(Option<(Database, Statement)>);

impl Reservation {
    pub(crate) fn new(database: Database, delete: Statement) -> Self {
        Self(Rows(Some((database, delete))).into())
    }

    /// For one whose rows turn out not to exist.
    pub(crate) fn disarm(mut self) -> Self {
        if let Some(rows) = Arc::get_mut(&mut self.0) {
            rows.0 = None;
        }
        self
    }

    /// Deletes the row before it returns, unless the catalog fails. A drop deletes it in the background.
    pub async fn release(mut self) {
        if let Some(Rows(Some((database, delete)))) = Arc::get_mut(&mut self.0)
            && delete.clone().run(&*database).await.is_ok()
        {
            drop(self.disarm());
        }
    }
}

impl Drop for Rows {
    fn drop(&mut self) {
        let Some((database, delete)) = self.0.take() else { return };
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        // If this node dies first, the row goes when it starts again or is expelled.
        runtime.spawn(async move {
            while delete.clone().run(&database).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }
}

impl Catalog {
    /// Deletes the reservations that this node's last server left.
    pub async fn forget_reservations(&self) -> Result<()> {
        for forget in ["DELETE FROM reservations WHERE node = $1", "DELETE FROM build_vms WHERE node = $1"] {
            sql(forget).bind(&self.node).run(&self.database).await?;
        }
        Ok(())
    }
}
