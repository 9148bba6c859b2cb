//! Lifecycle events, and the webhooks that they are sent to.

mod delivery;
mod payload;

use std::ops::Range;
use std::time::Duration;

pub use aenv_catalog::{
    Attempt, AttemptQuery, AttemptStats, EventQuery, LifecycleEvent, LifecycleKind, Webhook,
};
use jiff::Timestamp;

pub use self::delivery::deliver;
pub use self::payload::{Payload, TYPE_PREFIX, type_of};
use crate::{Error, ProjectControl, Result, address};

const MAX_WEBHOOKS: usize = 100;
const MAX_TEXT: usize = 2048;

/// What is `None` stays as it is.
pub struct WebhookChange {
    pub name: Option<String>,
    pub url: Option<String>,
    pub kinds: Option<Vec<LifecycleKind>>,
    pub secret: Option<String>,
    pub is_enabled: Option<bool>,
}

pub async fn events(project: &ProjectControl, query: EventQuery) -> Result<Vec<LifecycleEvent>> {
    Ok(project.records.catalog.lifecycle_events(query).await?)
}

pub async fn create(project: &ProjectControl, new: WebhookChange) -> Result<Webhook> {
    check(project, &new).await?;
    let WebhookChange {
        name: Some(name),
        url: Some(url),
        kinds: Some(kinds),
        secret: Some(secret),
        is_enabled,
    } = new
    else {
        return Err(Error::Invalid(
            "a webhook needs name, url, events and signatureSecret: give all four".into(),
        ));
    };
    if list(project).await?.len() >= MAX_WEBHOOKS {
        return Err(Error::Invalid(format!(
            "the project is at the limit of {MAX_WEBHOOKS} webhooks: delete some"
        )));
    }
    let webhook = Webhook {
        id: uuid::Uuid::new_v4().to_string(),
        project: project.records.project().clone(),
        name,
        url,
        kinds,
        is_enabled: is_enabled.unwrap_or(true),
        created_at: Timestamp::now(),
    };
    project.records.catalog.add_webhook(&webhook, &project.encrypt(secret)).await?;
    Ok(webhook)
}

pub async fn list(project: &ProjectControl) -> Result<Vec<Webhook>> {
    let mut webhooks = project.records.catalog.webhooks().await?;
    webhooks.sort_by_key(|webhook| webhook.created_at);
    Ok(webhooks)
}

pub async fn get(project: &ProjectControl, id: &str) -> Result<Webhook> {
    list(project).await?.into_iter().find(|webhook| webhook.id == id).ok_or_else(|| missing(id))
}

pub async fn update(project: &ProjectControl, id: &str, change: WebhookChange) -> Result<Webhook> {
    let old = get(project, id).await?;
    check(project, &change).await?;
    let new = Webhook {
        name: change.name.unwrap_or(old.name),
        url: change.url.unwrap_or(old.url),
        kinds: change.kinds.unwrap_or(old.kinds),
        is_enabled: change.is_enabled.unwrap_or(old.is_enabled),
        ..old
    };
    let secret = change.secret.map(|secret| project.encrypt(secret));
    project
        .records
        .catalog
        .update_webhook(&new, secret.as_ref())
        .await?
        .then_some(new)
        .ok_or_else(|| missing(id))
}

pub async fn delete(project: &ProjectControl, id: &str) -> Result<()> {
    project.records.catalog.delete_webhook(id).await?.then_some(()).ok_or_else(|| missing(id))
}

pub async fn attempts(
    project: &ProjectControl,
    id: &str,
    query: AttemptQuery,
) -> Result<Vec<(LifecycleEvent, Vec<Attempt>)>> {
    Ok(project.records.catalog.attempts(&get(project, id).await?.id, query).await?)
}

/// Has a row for each hour with an attempt.
pub async fn stats(project: &ProjectControl, id: &str, times: Range<Timestamp>) -> Result<Vec<AttemptStats>> {
    Ok(project
        .records
        .catalog
        .attempt_stats(&get(project, id).await?.id, times, Duration::from_secs(3600))
        .await?)
}

async fn check(
    project: &ProjectControl,
    WebhookChange { name, url, kinds, secret, .. }: &WebhookChange,
) -> Result<()> {
    for (field, text) in [("name", name), ("url", url), ("signatureSecret", secret)] {
        if text.as_ref().is_some_and(|text| !(1..=MAX_TEXT).contains(&text.len())) {
            return Err(Error::Invalid(format!("{field} must have 1 to {MAX_TEXT} bytes")));
        }
    }
    if kinds.as_ref().is_some_and(Vec::is_empty) {
        return Err(Error::Invalid("events is empty: name at least one type, or disable the webhook".into()));
    }
    let Some(url) = url else { return Ok(()) };
    // A name that does not resolve now may do so later, and each delivery checks again.
    match address::of_url(project.control.machines.network().config(), url).await {
        Ok(_) | Err(address::Unreachable::Unresolved(_)) => Ok(()),
        Err(refusal) => Err(Error::Invalid(refusal.to_string())),
    }
}

fn missing(id: &str) -> Error {
    Error::NotFound(format!("the webhook {id:.200?} was not found: see GET /events/webhooks"))
}
