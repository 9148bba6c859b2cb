//! Routes for webhooks, and for what has been sent to them.

use std::ops::Range;
use std::time::Duration;

use aenv_control::Window;
use aenv_control::webhooks::{
    self, Attempt, AttemptQuery, AttemptStats, LifecycleEvent, Payload, Webhook, WebhookChange, type_of,
};
use axum::Json;
use axum::extract::RawQuery;
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::events::{kinds_in, limit, parse_kind, values_of};
use crate::extract::{Body, Query, Segment};
use crate::{Caller, Error, Result};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(create_webhook, list_webhooks))
        .routes(routes!(get_webhook, update_webhook, delete_webhook))
        .routes(routes!(list_deliveries))
        .routes(routes!(webhook_stats))
}

/// A new webhook needs all but `enabled`.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct WebhookOptions {
    name: Option<String>,
    url: Option<String>,
    /// Such as `sandbox.lifecycle.killed`.
    events: Option<Vec<String>>,
    signature_secret: Option<String>,
    enabled: Option<bool>,
}

impl WebhookOptions {
    fn parse(self) -> Result<WebhookChange> {
        let kinds =
            self.events.map(|types| types.iter().map(|text| parse_kind(text)).collect()).transpose()?;
        Ok(WebhookChange {
            name: self.name,
            url: self.url,
            kinds,
            secret: self.signature_secret,
            is_enabled: self.enabled,
        })
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct WebhookView {
    id: String,
    /// The project's name.
    team_id: String,
    name: String,
    created_at: Timestamp,
    url: String,
    enabled: bool,
    events: Vec<String>,
}

impl From<Webhook> for WebhookView {
    fn from(Webhook { id, project, name, url, kinds, is_enabled, created_at }: Webhook) -> Self {
        let events = kinds.into_iter().map(type_of).collect();
        Self { id, team_id: project.to_string(), name, created_at, url, enabled: is_enabled, events }
    }
}

/// Add a webhook
#[utoipa::path(post, path = "/events/webhooks", request_body = WebhookOptions,
    responses((status = 201, description = "It gets the events from now on", body = WebhookView)))]
async fn create_webhook(
    caller: Caller,
    Body(new): Body<WebhookOptions>,
) -> Result<(StatusCode, Json<WebhookView>)> {
    Ok((StatusCode::CREATED, Json(webhooks::create(&caller, new.parse()?).await?.into())))
}

/// List webhooks
#[utoipa::path(get, path = "/events/webhooks", responses((status = 200, description = "All", body = Vec<WebhookView>)))]
async fn list_webhooks(caller: Caller) -> Result<Json<Vec<WebhookView>>> {
    Ok(Json(webhooks::list(&caller).await?.into_iter().map(Into::into).collect()))
}

/// Describe a webhook
#[utoipa::path(get, path = "/events/webhooks/{id}", responses((status = 200, description = "It", body = WebhookView)))]
async fn get_webhook(caller: Caller, Segment(id): Segment) -> Result<Json<WebhookView>> {
    Ok(Json(webhooks::get(&caller, &id).await?.into()))
}

/// Change a webhook
#[utoipa::path(patch, path = "/events/webhooks/{id}", request_body = WebhookOptions,
    responses((status = 200, description = "It has what was given", body = WebhookView)))]
async fn update_webhook(
    caller: Caller,
    Segment(id): Segment,
    Body(new): Body<WebhookOptions>,
) -> Result<Json<WebhookView>> {
    Ok(Json(webhooks::update(&caller, &id, new.parse()?).await?.into()))
}

/// Delete a webhook, and drop what it is still owed
#[utoipa::path(delete, path = "/events/webhooks/{id}", responses((status = 200, description = "It is gone")))]
async fn delete_webhook(caller: Caller, Segment(id): Segment) -> Result<()> {
    Ok(webhooks::delete(&caller, &id).await?)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Period {
    start: Option<Timestamp>,
    end: Option<Timestamp>,
}

impl Period {
    fn times(&self, default_start: Timestamp) -> Range<Timestamp> {
        self.start.unwrap_or(default_start)..self.end.unwrap_or(Timestamp::MAX)
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
struct Cursor {
    /// The last page's `nextCursor`.
    cursor: Option<String>,
    /// By default 25.
    #[param(minimum = 1, maximum = 100)]
    limit: Option<u32>,
    order_asc: Option<bool>,
}

/// List the attempts to deliver to a webhook, grouped by event
#[utoipa::path(get, path = "/events/webhooks/{id}/deliveries",
    params(Cursor, Period, ("deliveryStatus" = Option<Vec<String>>, Query), ("eventType" = Option<Vec<String>>, Query)),
    responses((status = 200, description = "`data`, and `nextCursor` unless it is the last page", body = Value)))]
async fn list_deliveries(
    caller: Caller,
    Segment(id): Segment,
    Query(page): Query<Cursor>,
    Query(period): Query<Period>,
    raw: RawQuery,
) -> Result<Json<Value>> {
    let parse =
        |text: String| text.split_once('_').and_then(|(time, id)| Some((time.parse().ok()?, id.into())));
    let malformed = || Error::invalid("the cursor is malformed: pass the last page's nextCursor");
    let after =
        page.cursor.filter(|it| !it.is_empty()).map(|text| parse(text).ok_or_else(malformed)).transpose()?;
    let statuses = values_of("deliveryStatus", &raw);
    if statuses.iter().any(|status| status != "success" && status != "failed") {
        return Err(Error::invalid("deliveryStatus is unknown: ask for success or failed"));
    }
    let limit = limit(page.limit, 25)?;
    let query = AttemptQuery {
        window: Window { oldest_first: page.order_asc == Some(true), after, limit: limit + 1 },
        times: period.times(Timestamp::UNIX_EPOCH),
        kinds: kinds_in("eventType", &raw)?,
        has_failed: statuses
            .first()
            .filter(|first| statuses.iter().all(|it| it == *first))
            .map(|it| it == "failed"),
    };
    let found = webhooks::attempts(&caller, &id, query).await?;
    let (shown, rest) = found.split_at(found.len().min(limit as usize));
    let next = shown
        .last()
        .filter(|_| !rest.is_empty())
        .map(|(it, _)| format!("{}_{}", it.at.as_nanosecond(), it.id));
    let data = Vec::from_iter(shown.iter().map(|(event, attempts)| group(&id, event, attempts)));
    Ok(Json(json!({"data": data, "nextCursor": next})))
}

fn group(webhook: &str, event: &LifecycleEvent, attempts: &[Attempt]) -> Value {
    let (kind, body) =
        (type_of(event.kind), serde_json::to_string(&Payload::from(event)).unwrap_or_default());
    let describe = |attempt: &Attempt| {
        json!({
            "id": attempt.id,
            "teamId": event.project,
            "webhookId": webhook,
            "eventId": event.id,
            "sandboxId": event.sandbox,
            "eventType": kind,
            "status": if attempt.error.is_some() { "failed" } else { "success" },
            "timestamp": attempt.at,
            "durationMs": attempt.millis,
            "requestUrl": attempt.url,
            "requestBody": body,
            "responseHttpStatusCode": attempt.status,
            "errorMessage": attempt.error,
        })
    };
    let attempts = Vec::from_iter(attempts.iter().map(describe));
    json!({"eventId": event.id, "eventType": kind, "sandboxId": event.sandbox, "attempts": attempts})
}

/// Count the attempts to deliver to a webhook, by default for the last day
#[utoipa::path(get, path = "/events/webhooks/{id}/stats", params(Period),
    responses((status = 200, description = "`total`, `failed` and `durationMs`, and `buckets` with those for each hour", body = Value)))]
async fn webhook_stats(
    caller: Caller,
    Segment(id): Segment,
    Query(period): Query<Period>,
) -> Result<Json<Value>> {
    let hours =
        webhooks::stats(&caller, &id, period.times(Timestamp::now() - Duration::from_secs(24 * 3600)))
            .await?;
    let bucket = |hour: &AttemptStats| {
        let mut bucket = totals(std::slice::from_ref(hour));
        bucket["timestamp"] = json!(hour.start);
        bucket
    };
    let mut reply = totals(&hours);
    reply["buckets"] = hours.iter().map(bucket).collect();
    Ok(Json(reply))
}

fn totals(hours: &[AttemptStats]) -> Value {
    let each = |field: fn(&AttemptStats) -> i64| hours.iter().map(field);
    let total: i64 = each(|it| it.total).sum();
    json!({
        "total": total,
        "failed": each(|it| it.failed).sum::<i64>(),
        "durationMs": {
            "minimum": each(|it| it.min_millis).min().unwrap_or(0),
            "average": each(|it| it.sum_millis).sum::<i64>() / total.max(1),
            "maximum": each(|it| it.max_millis).max().unwrap_or(0),
        },
    })
}
