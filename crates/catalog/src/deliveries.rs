//! The events that webhooks are owed, and the attempts to deliver them. Any node may make an attempt.

use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::{Statement, sql};
use crate::{Catalog, LifecycleEvent, LifecycleKind, ProjectCatalog, Result, Window, nanoseconds};

pub struct Delivery {
    pub webhook: String,
    pub event: LifecycleEvent,
    /// How many have begun.
    pub attempts: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Attempt {
    pub id: String,
    pub event: String,
    pub at: Timestamp,
    pub url: String,
    pub millis: u32,
    /// That of the reply, if one came.
    pub status: Option<u16>,
    /// Set if it has failed.
    pub error: Option<String>,
}

pub struct AttemptQuery {
    pub window: Window,
    pub times: Range<Timestamp>,
    /// With none, all kinds count.
    pub kinds: Vec<LifecycleKind>,
    pub has_failed: Option<bool>,
}

/// Of the attempts from `start` on, for one step.
pub struct AttemptStats {
    pub start: Timestamp,
    pub total: i64,
    pub failed: i64,
    pub min_millis: i64,
    pub sum_millis: i64,
    pub max_millis: i64,
}

impl Delivery {
    fn bind(&self, statement: &'static str) -> Statement {
        sql(statement).bind(&self.webhook).bind(&self.event.id)
    }
}

impl Catalog {
    pub async fn webhooks_with_due_deliveries(&self) -> Result<Vec<String>> {
        let query = sql("SELECT DISTINCT webhook FROM webhook_kinds WHERE EXISTS \
             (SELECT 1 FROM webhook_deliveries AS owed WHERE owed.webhook = webhook_kinds.webhook AND due_at <= $1)");
        query.bind(nanoseconds(Timestamp::now())).column(&self.database).await
    }

    /// Returns those that have been due for longest.
    pub async fn due_deliveries(&self, webhook: &str, limit: u32) -> Result<Vec<Delivery>> {
        let query = sql("SELECT record, attempts FROM webhook_deliveries JOIN events ON id = event \
             WHERE webhook = $1 AND due_at <= $2 ORDER BY due_at LIMIT $3");
        let query = query.bind(webhook).bind(nanoseconds(Timestamp::now())).bind(limit);
        let parse = |(record, attempts): (String, i64)| {
            Ok(Delivery { webhook: webhook.into(), event: serde_json::from_str(&record)?, attempts })
        };
        query.rows(&self.database).await?.into_iter().map(parse).collect()
    }

    /// Begins an attempt, unless another node has. If its result is never noted, it is due again after `lease`.
    pub async fn claim_delivery(&self, delivery: &Delivery, lease: Duration) -> Result<bool> {
        let claim = delivery.bind(
            "UPDATE webhook_deliveries SET attempts = $3 + 1, due_at = $4 WHERE webhook = $1 AND event = $2 AND attempts = $3",
        );
        claim.bind(delivery.attempts).bind(nanoseconds(Timestamp::now() + lease)).run(&self.database).await
    }

    /// With no `retry`, the delivery is over.
    pub async fn note_attempt(
        &self,
        delivery: &Delivery,
        attempt: &Attempt,
        retry: Option<Duration>,
    ) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        let next = match retry {
            Some(delay) => delivery
                .bind("UPDATE webhook_deliveries SET due_at = $3 WHERE webhook = $1 AND event = $2")
                .bind(nanoseconds(Timestamp::now() + delay)),
            None => delivery.bind("DELETE FROM webhook_deliveries WHERE webhook = $1 AND event = $2"),
        };
        next.run(&mut transaction).await?;
        let insert = delivery.bind("INSERT INTO webhook_attempts VALUES ($3, $1, $2, $4, $5, $6, $7)");
        let insert = insert.bind(&attempt.id).bind(nanoseconds(attempt.at)).bind(attempt.error.is_some());
        insert.bind(attempt.millis).bind(serde_json::to_string(attempt)?).run(&mut transaction).await?;
        transaction.commit().await
    }
}

impl ProjectCatalog {
    /// Returns a page of the events that have such an attempt, each with all of its attempts.
    pub async fn attempts(
        &self,
        webhook: &str,
        wanted: AttemptQuery,
    ) -> Result<Vec<(LifecycleEvent, Vec<Attempt>)>> {
        let query =
            sql("SELECT record FROM events WHERE project = $1 AND EXISTS (SELECT 1 FROM webhook_attempts \
             WHERE event = events.id AND webhook = $2 AND attempted_at >= $3 AND attempted_at < $4");
        let mut query = self.bind_period(query, webhook, &wanted.times);
        if let Some(has_failed) = wanted.has_failed {
            query.push(" AND has_failed = ").push_value(has_failed);
        }
        query.push(")");
        if !wanted.kinds.is_empty() {
            query.push(" AND kind").push_in(wanted.kinds.iter().map(|kind| kind.name()));
        }
        let events: Vec<LifecycleEvent> =
            wanted.window.finish(query, "happened_at").records(&self.database).await?;

        let mut query = sql("SELECT record FROM webhook_attempts WHERE webhook = $1 AND event").bind(webhook);
        query.push_in(events.iter().map(|event| &event.id)).push(" ORDER BY attempted_at");
        let mut attempts: Vec<Attempt> = query.records(&self.database).await?;
        let with_attempts = |event: LifecycleEvent| {
            let own = attempts.extract_if(.., |attempt| attempt.event == event.id).collect();
            (event, own)
        };
        Ok(events.into_iter().map(with_attempts).collect())
    }

    /// Leaves out the steps that have no attempt.
    pub async fn attempt_stats(
        &self,
        webhook: &str,
        times: Range<Timestamp>,
        step: Duration,
    ) -> Result<Vec<AttemptStats>> {
        let query =
            sql("SELECT attempted_at / $5 * $5, COUNT(*), COUNT(*) FILTER (WHERE has_failed), MIN(millis), \
             CAST(SUM(millis) AS BIGINT), MAX(millis) FROM webhook_attempts \
             WHERE webhook = (SELECT id FROM webhooks WHERE project = $1 AND id = $2) \
             AND attempted_at >= $3 AND attempted_at < $4 GROUP BY 1 ORDER BY 1");
        let query = self.bind_period(query, webhook, &times).bind(nanoseconds(Timestamp::UNIX_EPOCH + step));
        let describe = |(start, total, failed, min_millis, sum_millis, max_millis): (i64, _, _, _, _, _)| {
            let start = Timestamp::from_nanosecond(start.into()).unwrap_or_default();
            AttemptStats { start, total, failed, min_millis, sum_millis, max_millis }
        };
        Ok(query.rows(&self.database).await?.into_iter().map(describe).collect())
    }

    fn bind_period(&self, query: Statement, webhook: &str, times: &Range<Timestamp>) -> Statement {
        let [start, end] = [times.start, times.end].map(|time| nanoseconds(time.max(Timestamp::UNIX_EPOCH)));
        query.bind(&self.project).bind(webhook).bind(start).bind(end)
    }
}
