//! Requests that came with an idempotency key, and their replies.

use std::time::Duration;

use jiff::Timestamp;

use crate::database::sql;
use crate::{ProjectCatalog, Result};

const KEY_LIFETIME: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, PartialEq)]
pub enum Claim {
    /// The key is new. The caller must do the work and then call [`ProjectCatalog::settle`].
    Granted,
    Answered(String),
    /// Another node is working on the request.
    UnderWay,
    /// The key was claimed and never settled, and no other node is working on it.
    Unsettled,
    /// The key was used with a different request.
    Mismatch,
}

impl ProjectCatalog {
    pub async fn claim(&self, key: &str, fingerprint: &str, now: Timestamp) -> Result<Claim> {
        let forget = sql("DELETE FROM requests WHERE received_at < $1");
        forget.bind((now - KEY_LIFETIME).as_second()).run(&self.database).await?;
        // Another node may free the key between the two statements.
        loop {
            let insert = sql("INSERT INTO requests VALUES ($1, $2, $3, NULL, $4, $5) ON CONFLICT DO NOTHING");
            let insert = insert.bind(&self.project).bind(key).bind(fingerprint).bind(now.as_second());
            if insert.bind(&self.run).run(&self.database).await? {
                return Ok(Claim::Granted);
            }
            let earlier = sql("SELECT fingerprint = $3, reply, \
                 EXISTS (SELECT 1 FROM nodes WHERE nodes.run = requests.run AND nodes.run <> $4) \
                 FROM requests WHERE project = $1 AND key = $2");
            let earlier = earlier.bind(&self.project).bind(key).bind(fingerprint).bind(&self.run);
            let earlier: Option<(bool, Option<String>, bool)> = earlier.rows(&self.database).await?.pop();
            return Ok(match earlier {
                None => continue,
                Some((false, ..)) => Claim::Mismatch,
                Some((_, Some(reply), _)) => Claim::Answered(reply),
                Some((_, None, true)) => Claim::UnderWay,
                Some((_, None, false)) => Claim::Unsettled,
            });
        }
    }

    /// Stores the reply. `None` means that the request failed, and frees its key.
    pub async fn settle(&self, key: &str, reply: Option<&str>) -> Result<()> {
        let statement = match reply {
            Some(reply) => sql("UPDATE requests SET reply = $1 WHERE project = $2 AND key = $3").bind(reply),
            None => sql("DELETE FROM requests WHERE project = $1 AND key = $2"),
        };
        statement.bind(&self.project).bind(key).run(&self.database).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_key_holds_for_a_day_unless_its_request_failed() {
        let (_directory, catalog) = crate::tests::open().await;
        let catalog = catalog.of(&Default::default());
        let now = Timestamp::now();
        let claim = async |fingerprint, at| catalog.claim("key", fingerprint, at).await.unwrap();
        assert_eq!([claim("a", now).await, claim("a", now).await], [Claim::Granted, Claim::Unsettled]);
        catalog.settle("key", None).await.unwrap();
        assert_eq!(claim("b", now).await, Claim::Granted);
        catalog.settle("key", Some("reply")).await.unwrap();
        assert_eq!(claim("a", now).await, Claim::Mismatch);
        assert_eq!(claim("b", now + KEY_LIFETIME).await, Claim::Answered("reply".into()));
        assert_eq!(claim("a", now + 2 * KEY_LIFETIME).await, Claim::Granted);
    }

    #[tokio::test]
    async fn another_nodes_request_is_under_way_until_that_server_is_gone() {
        let (_place, here) = crate::tests::open().await;
        let (there, project) = (crate::tests::another_node(&here).await, Default::default());
        let claim =
            async |at: &crate::Catalog| at.of(&project).claim("key", "a", Timestamp::now()).await.unwrap();
        assert_eq!([claim(&there).await, claim(&here).await], [Claim::Granted, Claim::UnderWay]);
        there.as_node(there.node.clone()).join(&()).await.unwrap();
        assert_eq!(claim(&here).await, Claim::Unsettled);
    }
}
