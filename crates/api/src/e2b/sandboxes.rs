//! Routes that act on one sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_catalog::{OnTimeout, Settings};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::wire::{SandboxView, refuse_unsupported};
use crate::extract::{Body, SandboxId};
use crate::native::Resources;
use crate::{Error, Result, Shared};

const MOST_FORKS: usize = 100;
/// E2B's schema says 15 seconds, which is over before a caller has looked at sixteen children.
const FORK_TIMEOUT: u32 = 300;

type Reply<T> = Result<(StatusCode, Json<T>)>;

fn seconds(timeout: u32) -> Duration {
    Duration::from_secs(timeout.into())
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    #[serde(flatten)]
    resources: Resources,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

/// Whether a JSON option says more than its absence would.
fn is_set(option: &Value) -> bool {
    match option {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
        _ => true,
    }
}

pub(super) async fn create<const TIMEOUT: u32>(
    State(api): Shared,
    Body(request): Body<NewSandbox>,
) -> Reply<SandboxView> {
    // A sandbox has no route in or out, so a network option that is off or empty holds already.
    let lacking = ["network", "mcp", "iam", "volumeMounts", "autoResume", "pausedRetentionSeconds"];
    refuse_unsupported(&lacking.map(|option| (option, request.others.get(option).is_some_and(is_set))))?;
    refuse_unsupported(&[("autoPauseMemory=false", request.auto_pause_memory == Some(false))])?;

    let template = api.templates.find(&request.template).await?;
    let settings = Settings {
        template: template.id,
        template_name: template.names.into_iter().next(),
        shape: request.resources.or(template.shape)?,
        metadata: request.metadata.unwrap_or_default(),
        env: request.env_vars.unwrap_or_default(),
        on_timeout: if request.auto_pause == Some(true) { OnTimeout::Pause } else { OnTimeout::Kill },
    };
    let sandbox = api
        .sandboxes
        .create(&template.snapshot, settings, seconds(request.timeout.unwrap_or(TIMEOUT)))
        .await?;
    Ok((StatusCode::CREATED, Json(SandboxView::detailed(sandbox, &api.domain))))
}

#[derive(Deserialize)]
pub(super) struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    resources: Resources,
}

pub(super) async fn connect<const TIMEOUT: u32>(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(request): Body<Connect>,
) -> Reply<SandboxView> {
    let shape = api.sandboxes.get(&id).await?.settings.shape;
    refuse_unsupported(&[("changing a sandbox's size", request.resources.or(shape)? != shape)])?;
    let connected = api
        .sandboxes
        .connect(&id, seconds(request.timeout.unwrap_or(TIMEOUT)), request.memory != Some(false))
        .await?;
    let status = if connected.was_restored { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(SandboxView::detailed(connected.sandbox, &api.domain))))
}

pub(super) async fn get(State(api): Shared, SandboxId(id): SandboxId) -> Result<Json<SandboxView>> {
    Ok(Json(SandboxView::detailed(api.sandboxes.get(&id).await?, &api.domain)))
}

pub(super) async fn kill(State(api): Shared, SandboxId(id): SandboxId) -> Result<StatusCode> {
    api.sandboxes.kill(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub(super) struct NewTimeout {
    timeout: u32,
}

pub(super) async fn set_timeout(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(request): Body<NewTimeout>,
) -> Result<StatusCode> {
    api.sandboxes.set_timeout(&id, seconds(request.timeout)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
}

pub(super) async fn pause(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(request): Body<Pause>,
) -> Result<StatusCode> {
    refuse_unsupported(&[
        ("memory=false", request.memory == Some(false)),
        ("requireHealthyGuest", request.require_healthy_guest == Some(true)),
    ])?;
    api.sandboxes.pause(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub(super) struct Fork {
    timeout: Option<u32>,
    count: Option<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Child {
    Sandbox(Box<SandboxView>),
    Error(Error),
}

pub(super) async fn fork(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(request): Body<Fork>,
) -> Reply<Vec<Child>> {
    let count = request.count.unwrap_or(1);
    if !(1..=MOST_FORKS).contains(&count) {
        return Err(Error::invalid(format!("a count of {count} is out of range: ask for 1 to {MOST_FORKS}")));
    }
    let children = api.sandboxes.fork(&id, count, seconds(request.timeout.unwrap_or(FORK_TIMEOUT))).await?;
    let views = children.into_iter().map(|child| match child {
        Ok(sandbox) => Child::Sandbox(Box::new(SandboxView::detailed(sandbox, &api.domain))),
        Err(error) => Child::Error(error.into()),
    });
    Ok((StatusCode::CREATED, Json(views.collect())))
}
