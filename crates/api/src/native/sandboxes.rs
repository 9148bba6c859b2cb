//! What E2B's routes lack for sandboxes: those that have ended, and going back.

use aenv_sandbox::PhaseTimer;
use aenv_types::{Ended, Reason};
use axum::Json;
use axum::response::Response;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use crate::e2b::listing::{Filter, chosen};
use crate::e2b::wire::{ListedSandbox, SandboxView};
use crate::extract::{Body, Query, SandboxId};
use crate::paging::{Paging, gather};
use crate::{Caller, Result};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Reasons {
    /// Only those that have ended for one of these, with commas between.
    reason: Option<String>,
}

/// List sandboxes, those that have ended too
#[utoipa::path(get, path = "/aenv/v1/sandboxes", params(Filter, Reasons, Paging),
    responses((status = 200, description = "One page", body = Vec<ListedSandbox>,
        headers(("X-Next-Token" = String, description = "Absent on the last page")))))]
pub(super) async fn list_all(
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(Reasons { reason }): Query<Reasons>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let (states, window) = (filter.states(&["running", "paused", "ended"])?, paging.window()?);
    let reasons = chosen("reason", reason.as_deref(), &Reason::ALL.map(Reason::name))?;
    // In this order, one that ends meanwhile is found twice and not missed.
    let mut found = std::collections::BTreeMap::new();
    if reason.is_none() {
        let living = filter.living(&caller, &states, window.clone()).await?;
        found.extend(living.into_iter().map(|sandbox| (sandbox.position(), ListedSandbox::from(sandbox))));
    }
    if states.contains(&"ended") {
        let (position, matches) = (|ended: &Ended| ended.sandbox.position(), filter.matcher());
        let matches =
            |ended: &Ended| matches(&ended.sandbox) && reasons.contains(&ended.termination.reason.name());
        let ended =
            gather(window.clone(), |window| caller.catalog.ended_in(window), position, matches).await?;
        found.extend(ended.into_iter().map(|ended| (position(&ended), ended.into())));
    }
    let mut found = Vec::from_iter(found);
    if !window.oldest_first {
        found.reverse();
    }
    Ok(paging.cut(found, |(position, _)| position.clone()).reply(|(_, sandbox)| sandbox))
}

/// Describe a sandbox, and why it ended if it has
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The sandbox", body = ListedSandbox)))]
pub(super) async fn describe_any(caller: Caller, SandboxId(id): SandboxId) -> Result<Json<ListedSandbox>> {
    Ok(Json(match caller.sandboxes.get(&id).await {
        Ok(sandbox) => sandbox.into(),
        Err(error) => caller.catalog.ended(&id).await?.ok_or(error)?.into(),
    }))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Rollback {
    /// The ID or name of any snapshot or template that fits the sandbox's size.
    #[serde(rename = "snapshotID")]
    snapshot: String,
}

/// Put a sandbox back to a snapshot, in place
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/rollback", params(("id" = String, Path)), request_body = Rollback,
    responses((status = 200, description = "It has the same ID, tokens, settings, deadline and state", body = SandboxView)))]
pub(super) async fn roll_back(
    caller: Caller,
    SandboxId(id): SandboxId,
    Body(request): Body<Rollback>,
) -> Result<Response> {
    let timer = &mut PhaseTimer::start();
    // Of the two, a missing sandbox is the one to name.
    caller.sandboxes.get(&id).await?;
    let target = caller.templates.take_into_use(&request.snapshot).await?;
    timer.end("catalog");
    let sandbox = caller.sandboxes.roll_back(&id, target, timer).await?;
    Ok(caller.timings().reply("rollback", timer, Json(SandboxView::detailed(sandbox, caller.domain()))))
}
