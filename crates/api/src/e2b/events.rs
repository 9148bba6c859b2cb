//! Routes that list lifecycle events.

use aenv_control::webhooks::{self, EventQuery, LifecycleKind, Payload, TYPE_PREFIX, type_of};
use aenv_types::SandboxId;
use axum::Json;
use axum::extract::RawQuery;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::extract::{Query, SandboxPath};
use crate::{Caller, Error, Result};

const MAX_LIMIT: u32 = 100;

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(list_events)).routes(routes!(list_sandbox_events))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
struct Selection {
    offset: Option<u32>,
    /// By default 10.
    #[param(minimum = 1, maximum = 100)]
    limit: Option<u32>,
    order_asc: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ListedEvent {
    id: String,
    version: &'static str,
    r#type: String,
    timestamp: Timestamp,
    event_data: Value,
    sandbox_id: String,
    sandbox_execution_id: String,
    sandbox_template_id: String,
    sandbox_build_id: String,
    sandbox_team_id: String,
}

impl From<Payload> for ListedEvent {
    fn from(event: Payload) -> Self {
        Self {
            id: event.id,
            version: event.version,
            r#type: event.r#type,
            timestamp: event.timestamp,
            event_data: event.event_data,
            sandbox_id: event.sandbox_id,
            sandbox_execution_id: event.sandbox_execution_id,
            sandbox_template_id: event.sandbox_template_id,
            sandbox_build_id: event.sandbox_build_id,
            sandbox_team_id: event.sandbox_team_id,
        }
    }
}

pub(super) fn parse_kind(text: &str) -> Result<LifecycleKind> {
    LifecycleKind::ALL.iter().copied().find(|kind| type_of(*kind) == text.trim()).ok_or_else(|| {
        let names = Vec::from_iter(LifecycleKind::ALL.iter().map(|kind| kind.name())).join(", ");
        Error::invalid(format!("{text:.200?} is no type of event: write {TYPE_PREFIX} and one of {names}"))
    })
}

/// The values of a parameter that may be repeated, and may have commas.
pub(super) fn values_of(name: &str, RawQuery(query): &RawQuery) -> Vec<String> {
    let own =
        form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes()).filter(|pair| pair.0 == name);
    own.flat_map(|(_, list)| Vec::from_iter(list.split(',').filter(|it| !it.is_empty()).map(String::from)))
        .collect()
}

pub(super) fn kinds_in(name: &str, query: &RawQuery) -> Result<Vec<LifecycleKind>> {
    values_of(name, query).iter().map(|text| parse_kind(text)).collect()
}

pub(super) fn limit(given: Option<u32>, default: u32) -> Result<u32> {
    let limit = Some(given.unwrap_or(default)).filter(|limit| (1..=MAX_LIMIT).contains(limit));
    limit.ok_or_else(|| Error::invalid(format!("the limit is out of range: ask for 1 to {MAX_LIMIT}")))
}

async fn list(
    caller: &Caller,
    sandbox: Option<SandboxId>,
    wanted: Selection,
    raw: &RawQuery,
) -> Result<Json<Vec<ListedEvent>>> {
    let query = EventQuery {
        sandbox,
        kinds: kinds_in("types", raw)?,
        oldest_first: wanted.order_asc == Some(true),
        offset: wanted.offset.unwrap_or(0),
        limit: limit(wanted.limit, 10)?,
    };
    Ok(Json(webhooks::events(caller, query).await?.iter().map(|event| Payload::from(event).into()).collect()))
}

/// List the last week's lifecycle events
#[utoipa::path(get, path = "/events/sandboxes", params(Selection, ("types" = Option<Vec<String>>, Query)),
    responses((status = 200, description = "By default the newest first", body = Vec<ListedEvent>)))]
async fn list_events(
    caller: Caller,
    Query(wanted): Query<Selection>,
    raw: RawQuery,
) -> Result<Json<Vec<ListedEvent>>> {
    list(&caller, None, wanted, &raw).await
}

/// List one sandbox's lifecycle events, also after it has ended
#[utoipa::path(get, path = "/events/sandboxes/{id}", params(Selection, ("types" = Option<Vec<String>>, Query)),
    responses((status = 200, description = "By default the newest first", body = Vec<ListedEvent>)))]
async fn list_sandbox_events(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Query(wanted): Query<Selection>,
    raw: RawQuery,
) -> Result<Json<Vec<ListedEvent>>> {
    list(&caller, Some(id), wanted, &raw).await
}
