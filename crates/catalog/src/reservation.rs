//! A row that counts against a quota for as long as a value in this process lives.

use std::time::Duration;

use aenv_types::Id;

use crate::database::{Database, Statement, sql};
use crate::{Catalog, Result};

/// Counts against a quota until it is dropped. By then the sandbox or template should have its record.
#[derive(Default)]
#[must_use]
pub struct Reservation {
    /// In a project that has no quota, sandboxes and templates need no row.
    row: Option<Row>,
}

struct Row {
    database: Database,
    delete: Statement,
}

impl Reservation {
    /// `delete` is the statement that removes the row, with `$1` for its ID.
    pub(crate) fn new(database: Database, id: &Id, delete: &'static str) -> Self {
        Self { row: Some(Row { delete: sql(delete).bind(id), database }) }
    }

    /// Deletes the row before it returns, unless the catalog fails. A drop deletes it in the background.
    pub async fn release(mut self) {
        if let Some(Row { database, delete }) = &self.row
            && delete.clone().run(database).await.is_ok()
        {
            self.row = None;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (Some(Row { database, delete }), Ok(runtime)) =
            (self.row.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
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
