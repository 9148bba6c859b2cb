//! Requests that came with an idempotency key, and their replies.

use std::time::Duration;

use jiff::Timestamp;
use sqlx::{query, query_as};

use crate::{ProjectCatalog, Result};

const REMEMBERED_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, PartialEq)]
pub enum Claim {
    /// The key is new. Its claimer must settle it.
    Granted,
    Answered(String),
    /// It was claimed, and not settled.
    Unsettled,
    /// It came with another request.
    Mismatch,
}

impl ProjectCatalog {
    pub async fn claim(&self, key: &str, fingerprint: &str, now: Timestamp) -> Result<Claim> {
        let forgotten =
            query("DELETE FROM requests WHERE received_at < $1").bind((now - REMEMBERED_FOR).as_second());
        forgotten.execute(&self.pool).await?;
        let insert = query("INSERT INTO requests VALUES ($1, $2, $3, NULL, $4) ON CONFLICT DO NOTHING");
        let insert = insert.bind(self.project.as_str()).bind(key).bind(fingerprint).bind(now.as_second());
        if insert.execute(&self.pool).await?.rows_affected() == 1 {
            return Ok(Claim::Granted);
        }
        let earlier = query_as("SELECT fingerprint, reply FROM requests WHERE project = $1 AND key = $2");
        let earlier = earlier.bind(self.project.as_str()).bind(key);
        let (earlier, reply): (String, Option<String>) = earlier.fetch_one(&self.pool).await?;
        Ok(if earlier == fingerprint {
            reply.map_or(Claim::Unsettled, Claim::Answered)
        } else {
            Claim::Mismatch
        })
    }

    /// With no reply the request failed, and its key is free again.
    pub async fn settle(&self, key: &str, reply: Option<&str>) -> Result<()> {
        let statement = match reply {
            Some(reply) => {
                query("UPDATE requests SET reply = $1 WHERE project = $2 AND key = $3").bind(reply)
            }
            None => query("DELETE FROM requests WHERE project = $1 AND key = $2"),
        };
        statement.bind(self.project.as_str()).bind(key).execute(&self.pool).await?;
        Ok(())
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
        assert_eq!(claim("b", now + REMEMBERED_FOR).await, Claim::Answered("reply".into()));
        assert_eq!(claim("a", now + 2 * REMEMBERED_FOR).await, Claim::Granted);
    }
}
