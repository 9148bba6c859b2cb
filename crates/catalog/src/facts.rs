//! What nodes share besides records: named values (facts), turns at periodic work (chores), and where uploads are.

use std::time::Duration;

use aenv_types::{Id, NodeId};
use jiff::Timestamp;

use crate::database::sql;
use crate::{Catalog, Result};

impl Catalog {
    pub async fn fact(&self, name: &str) -> Result<Option<String>> {
        Ok(sql("SELECT value FROM facts WHERE name = $1").bind(name).column(&self.database).await?.pop())
    }

    /// Sets a fact and notes the time, which [`Self::forget_fact`] checks.
    pub async fn renew_fact(&self, name: &str, value: &str) -> Result<()> {
        self.take_chore(name, Duration::ZERO, Timestamp::now()).await?;
        let set = sql("INSERT INTO facts VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2");
        set.bind(name).bind(value).run(&self.database).await.map(drop)
    }

    /// Deletes a fact, unless it was renewed after `time`.
    pub async fn forget_fact(&self, name: &str, time: Timestamp) -> Result<()> {
        for forget in [
            "DELETE FROM facts WHERE name = $1 \
             AND NOT EXISTS (SELECT 1 FROM chores WHERE name = $1 AND begun_at > $2)",
            "DELETE FROM chores WHERE name = $1 AND begun_at <= $2",
        ] {
            sql(forget).bind(name).bind(time.as_second()).run(&self.database).await?;
        }
        Ok(())
    }

    /// Lists the facts whose names start with `prefix`, which must hold no wildcard.
    pub async fn fact_names(&self, prefix: &'static str) -> Result<Vec<String>> {
        sql("SELECT name FROM facts WHERE name LIKE $1 || '%'").bind(prefix).column(&self.database).await
    }

    /// Like [`Self::fact_names`], with their values.
    pub async fn facts(&self, prefix: &'static str) -> Result<Vec<(String, String)>> {
        sql("SELECT name, value FROM facts WHERE name LIKE $1 || '%'").bind(prefix).rows(&self.database).await
    }

    /// Returns the first value that any node has proposed.
    pub async fn agree_on(&self, name: &str, proposal: &str) -> Result<String> {
        let agree = sql("INSERT INTO facts VALUES ($1, $2) \
             ON CONFLICT (name) DO UPDATE SET value = facts.value RETURNING value");
        agree.bind(name).bind(proposal).value(&self.database).await
    }

    /// Returns whether this node should do `chore` now. Of all the nodes that ask within `interval`, one gets `true`.
    pub async fn take_chore(&self, chore: &str, interval: Duration, now: Timestamp) -> Result<bool> {
        let take = sql("INSERT INTO chores VALUES ($1, $2) \
             ON CONFLICT (name) DO UPDATE SET begun_at = $2 WHERE chores.begun_at <= $3");
        let due = now.checked_sub(interval).unwrap_or(Timestamp::MIN);
        take.bind(chore).bind(now.as_second()).bind(due.as_second()).run(&self.database).await
    }

    /// Records that this node has the upload, and forgets the uploads that were not used within `lifetime`.
    pub async fn hold_upload(&self, upload: &Id, lifetime: Duration) -> Result<()> {
        let now = Timestamp::now();
        let forget = sql("DELETE FROM uploads WHERE used_at < $1").bind((now - lifetime).as_second());
        forget.run(&self.database).await?;
        let hold = sql(
            "INSERT INTO uploads VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET node = $2, used_at = $3",
        );
        hold.bind(upload).bind(&self.node).bind(now.as_second()).run(&self.database).await.map(drop)
    }

    pub async fn holder_of_upload(&self, upload: &Id) -> Result<Option<NodeId>> {
        Ok(sql("SELECT node FROM uploads WHERE id = $1").bind(upload).ids(&self.database).await?.pop())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;
    use crate::tests::open;

    #[tokio::test]
    async fn a_fact_that_was_just_renewed_is_not_forgotten() {
        let (_place, catalog) = open().await;
        catalog.agree_on("login old", "").await.unwrap();
        catalog.renew_fact("login new", "").await.unwrap();
        for (age, left) in [(3600, vec!["login new"]), (0, vec![])] {
            for name in catalog.fact_names("login ").await.unwrap() {
                catalog.forget_fact(&name, Timestamp::now() - Duration::from_secs(age)).await.unwrap();
            }
            assert_eq!(catalog.fact_names("login ").await.unwrap(), left);
        }
    }

    #[tokio::test]
    async fn nodes_that_ask_at_once_agree() {
        let (_place, catalog) = open().await;
        let agreed = join_all(["a", "b", "c"].map(|proposal| catalog.agree_on("name", proposal))).await;
        let stored = catalog.fact("name").await.unwrap();
        assert!(agreed.into_iter().all(|value| Some(value.unwrap()) == stored));

        let (hour, now) = (Duration::from_secs(3600), Timestamp::now());
        for (at, takers) in [(now, 1), (now + hour / 2, 0), (now + hour, 1)] {
            let taken = join_all([(); 3].map(|()| catalog.take_chore("sweep", hour, at))).await;
            assert_eq!(taken.into_iter().filter(|taken| *taken.as_ref().unwrap()).count(), takers);
        }
    }
}
