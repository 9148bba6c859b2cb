//! The records of sandboxes that have ended, and why they did. Their table is called `endings`.

use std::time::Duration;

use aenv_types::{Ended, Sandbox, SandboxId, Termination};
use jiff::Timestamp;

use crate::database::{Statement, sql};
use crate::lineage::add_ancestor;
use crate::{
    Catalog, Error, LifecycleEvent, LifecycleKind, Prefilter, ProjectCatalog, Result, Window, nanoseconds,
};

const FORGETTING_TURN: Duration = Duration::from_secs(3);

impl Catalog {
    pub async fn end_sandbox(&self, sandbox: &Sandbox, termination: Termination) -> Result<()> {
        let mut sandbox = Sandbox {
            access_token: String::new(),
            traffic_token: None,
            history: Vec::new(),
            ..sandbox.clone()
        };
        sandbox.settings.clear_secrets();
        let ended = Ended { sandbox, termination };
        let id = &ended.sandbox.id;
        let delete =
            sql("DELETE FROM sandboxes WHERE id = $1 AND node = $2 RETURNING id").bind(id).bind(&self.node);
        let event = LifecycleEvent::new(LifecycleKind::Killed, &ended.sandbox);
        let mut followers =
            LifecycleEvent { reason: Some(ended.termination.reason), ..event }.statements()?;
        // SQLite needs the `WHERE` in order to parse the `ON`.
        let insert = sql("INSERT INTO endings SELECT $1, $2, $3, $4, $5, $6 FROM changed WHERE TRUE \
             ON CONFLICT (id) DO UPDATE SET record = $2, ended_at = $5");
        let insert = insert.bind(id).bind(serde_json::to_string(&ended)?).bind(&ended.sandbox.project);
        let insert =
            insert.bind(nanoseconds(ended.sandbox.started_at)).bind(nanoseconds(ended.termination.at));
        followers.push(insert.bind(&ended.sandbox.descent().founder));
        delete.rows_with::<(String,)>(followers, &self.database).await?.pop().map(drop).ok_or(Error::NotOwner)
    }

    pub async fn ended(&self, id: &SandboxId) -> Result<Option<Ended>> {
        let rows = sql("SELECT record FROM endings WHERE id = $1").bind(id);
        Ok(rows.records(&self.database).await?.pop())
    }

    /// Deletes the endings from before this time, and their sandboxes' records. In a cluster one node does that at a time,
    /// or all would delete the same ones.
    pub async fn forget_terminations(&self, before: Timestamp) -> Result<()> {
        let mut turn = FORGETTING_TURN;
        loop {
            let old =
                sql("SELECT record FROM endings WHERE ended_at < $1 LIMIT 100").bind(nanoseconds(before));
            let old: Vec<Ended> = old.records(&self.database).await?;
            if old.is_empty() {
                return Ok(());
            }
            // From the second batch on, this only renews the turn.
            let turn = std::mem::take(&mut turn);
            if self.is_shared() && !self.take_chore("forget endings", turn, Timestamp::now()).await? {
                return Ok(());
            }
            let sandboxes = Vec::from_iter(old.into_iter().map(|ended| ended.sandbox));
            let mut transaction = self.database.begin().await?;
            for start in ["DELETE FROM endings WHERE id", "DELETE FROM record_entries WHERE sandbox"] {
                let mut delete = sql(start);
                delete.push_in(sandboxes.iter().map(|sandbox| &sandbox.id));
                delete.run(&mut transaction).await?;
            }
            for sandbox in sandboxes.iter().filter(|sandbox| sandbox.settings.descent.is_some()) {
                add_ancestor(&sandbox.project, &sandbox.id, sandbox.descent()).run(&mut transaction).await?;
            }
            transaction.commit().await?;
        }
    }
}

impl ProjectCatalog {
    pub async fn ended(&self, id: &SandboxId) -> Result<Option<Ended>> {
        let rows = sql("SELECT record FROM endings WHERE project = $1 AND id = $2");
        Ok(rows.bind(&self.project).bind(id).records(&self.database).await?.pop())
    }

    /// Lists ended sandboxes by the time at which they started. The page may be short although more follow.
    pub async fn ended_in(&self, window: Window, prefilter: &Prefilter) -> Result<Vec<Ended>> {
        let select = |columns| self.select_endings(columns);
        prefilter
            .scan(&self.database, window, (select, "record"), |query| query.records(&self.database))
            .await
    }

    pub async fn count_ended(&self) -> Result<i64> {
        self.select_endings("COUNT(*)").value(&self.database).await
    }

    fn select_endings(&self, columns: &'static str) -> Statement {
        let mut query = sql("SELECT ");
        query.push(columns).push(" FROM endings WHERE project = ").push_value(&self.project);
        query
    }
}

#[cfg(test)]
mod tests {
    use aenv_types::Reason;

    use super::*;
    use crate::tests::{SANDBOX_V1, open};

    #[tokio::test]
    async fn a_termination_takes_the_records_place_for_a_time_and_holds_no_secret() {
        let (_directory, catalog) = open().await;
        let mut sandbox: Sandbox = serde_json::from_str(SANDBOX_V1).unwrap();
        (sandbox.access_token, sandbox.traffic_token) = ("secret".into(), Some("secret".into()));
        sandbox.settings.env.insert("TOKEN".into(), "secret".into());
        sandbox.settings.service_env.insert("db".into(), sandbox.settings.env.clone());
        catalog.add_sandbox(&sandbox).await.unwrap();
        let termination = Termination {
            reason: Reason::Lost,
            at: Timestamp::from_second(9).unwrap(),
            detail: None,
            last_snapshot: None,
        };
        catalog.end_sandbox(&sandbox, termination.clone()).await.unwrap();
        catalog.forget_terminations(termination.at).await.unwrap();

        let ended = catalog.of(&sandbox.project).ended(&sandbox.id).await.unwrap().unwrap();
        assert_eq!(
            (&ended.termination, &ended.sandbox.settings.metadata),
            (&termination, &sandbox.settings.metadata)
        );
        assert!(!format!("{ended:?}").contains("secret"));
        assert_eq!(catalog.sandbox(&sandbox.id).await.unwrap(), None);
        assert_eq!(
            catalog.of(&"other".to_owned().try_into().unwrap()).ended(&sandbox.id).await.unwrap(),
            None
        );
        catalog.forget_terminations(Timestamp::from_second(10).unwrap()).await.unwrap();
        assert_eq!(catalog.ended(&sandbox.id).await.unwrap(), None);
    }
}
