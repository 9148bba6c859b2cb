//! Routes that make sandboxes.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use aenv_api_types::Resources;
use aenv_sandbox::PhaseTimer;
use aenv_types::{NetworkRules, OnTimeout, Retention, Settings};
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::network::NetworkOptions;
use super::options::{V1_TIMEOUT, V2_TIMEOUT, is_set, refuse_unsupported, retention, seconds};
use super::wire::SandboxView;
use crate::extract::{Body, SandboxId};
use crate::idempotency::KeyHeader;
use crate::native::{self, idle, layers};
use crate::{Caller, Error, Result, Routing};

const MAX_FORKS: usize = 256;
/// More would only wait, and might give up on memory that those before them merely hold while they start.
const CHILDREN_AT_ONCE: usize = 32;

/// Of the route. E2B's CLI and its older SDKs use the first.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Version {
    V1,
    V2,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewSandbox {
    /// The ID or name of a template or a snapshot, or the reference of an image with its tag.
    #[serde(rename = "templateID")]
    template: String,
    /// In seconds.
    timeout: Option<u32>,
    /// `aenv.layers`, with commas between, and `aenv.idle`, such as `30s`, stand for the two fields that follow.
    metadata: Option<BTreeMap<String, String>>,
    /// Images to add, lowest first, each as `IMAGE` or `IMAGE:/path`.
    layers: Option<Vec<String>>,
    /// Sleep after this long with no call and no work. The next call wakes it.
    #[schema(minimum = 1)]
    idle_seconds: Option<u32>,
    env_vars: Option<BTreeMap<String, String>>,
    /// Pause at the deadline, instead of ending.
    auto_pause: Option<bool>,
    /// If false, that pause keeps only the disk.
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    has_internet: Option<bool>,
    /// For what this and `allow_internet_access` leave out, the rules that a snapshot was taken under hold.
    network: Option<NetworkOptions>,
    #[serde(flatten)]
    resources: Resources,
    #[serde(flatten)]
    #[schema(ignore)]
    others: BTreeMap<String, Value>,
}

/// Whether traffic resumes the sandbox from a pause.
#[derive(Deserialize, ToSchema)]
struct AutoResume {
    enabled: bool,
}

impl NewSandbox {
    fn refuse_what_is_lacking(&self) -> Result<()> {
        let given = |option| self.others.get(option).filter(|value| !value.is_null());
        refuse_unsupported("mcp", given("mcp").is_some())?;
        for option in ["iam", "volumeMounts"] {
            refuse_unsupported(option, given(option).is_some_and(is_set))?;
        }
        match ["allowOut", "denyOut", "allowPublicTraffic"].into_iter().find(|option| given(option).is_some())
        {
            Some(misplaced) => {
                Err(Error::invalid(format!("{misplaced} has no effect there: put it in network")))
            }
            None => Ok(()),
        }
    }
}

/// Create a sandbox, by default for 300 seconds
#[utoipa::path(post, path = "/v2/sandboxes", params(KeyHeader), request_body = NewSandbox,
    responses((status = 201, description = "It runs, and its agent answers", body = SandboxView)))]
pub(super) async fn create(caller: Caller, Body(request): Body<NewSandbox>) -> Result<Response> {
    create_for(&caller, request, Version::V2).await
}

/// Create a sandbox, by default for 15 seconds
#[utoipa::path(post, path = "/sandboxes", params(KeyHeader), request_body = NewSandbox,
    responses((status = 201, description = "It runs, and its agent answers", body = SandboxView)))]
pub(super) async fn create_v1(caller: Caller, Body(request): Body<NewSandbox>) -> Result<Response> {
    create_for(&caller, request, Version::V1).await
}

async fn create_for(caller: &Caller, request: NewSandbox, version: Version) -> Result<Response> {
    request.refuse_what_is_lacking()?;
    let timeout = request.timeout.unwrap_or(if version == Version::V1 { V1_TIMEOUT } else { V2_TIMEOUT });
    let resumes = request.auto_resume.is_some_and(|option| option.enabled);
    let on_timeout = match (request.auto_pause, request.auto_pause_memory) {
        (Some(true), Some(false)) if resumes => {
            return Err(Error::invalid(
                "autoResume needs the memory that autoPauseMemory=false drops: choose one",
            ));
        }
        (Some(true), Some(false)) => OnTimeout::PauseDiskOnly,
        (Some(true), _) => OnTimeout::Pause,
        _ => OnTimeout::Kill,
    };
    let network = request.network.unwrap_or_default().parse(request.has_internet, version)?;
    let retention = retention(request.paused_retention_seconds)?;
    let metadata = request.metadata.unwrap_or_default();
    let (idle, layers) =
        (idle::at_create(request.idle_seconds, &metadata)?, layers::asked(request.layers, &metadata)?);

    let timer = &mut PhaseTimer::start();
    let template = caller.templates.take_or_pull(&request.template, &caller.importer).await?;
    let additions = layers::find(caller, &layers).await?;
    timer.end("catalog");
    let NetworkRules { ingress, egress } =
        network.over(template.network.as_deref().cloned().unwrap_or_default());
    let settings = Settings {
        descent: template.as_parent(),
        template_family: template.family().map(Into::into),
        template: template.id,
        template_name: template.names.into_iter().next(),
        shape: native::shape(request.resources, template.shape)?,
        metadata,
        env: request.env_vars.unwrap_or_default(),
        on_timeout,
        auto_resume: resumes.then(|| seconds(timeout.max(V2_TIMEOUT))),
        retention: retention.map(|time| Retention { time, set_at: Timestamp::now() }),
        ingress,
        egress,
        idle,
    };
    let sandbox =
        caller.sandboxes.create((&template.snapshot, additions), settings, seconds(timeout), timer).await?;
    Ok(caller.timings().reply(
        "create",
        timer,
        (StatusCode::CREATED, Json(SandboxView::detailed(sandbox, caller.domain()))),
    ))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Fork {
    /// In seconds; by default 300.
    timeout: Option<u32>,
    #[schema(minimum = 1, maximum = 256)]
    count: Option<usize>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) enum Child {
    Sandbox(Box<SandboxView>),
    Error(Error),
}

/// Start copies of a sandbox, running or paused
#[utoipa::path(post, path = "/sandboxes/{id}/fork", params(("id" = String, Path), KeyHeader), request_body = Fork,
    responses((status = 201, description = "Each copy, or why it failed", body = Vec<Child>)))]
pub(super) async fn fork(
    caller: Caller,
    SandboxId(id): SandboxId,
    Body(request): Body<Fork>,
) -> Result<Response> {
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Error::invalid(format!("a count of {count} is out of range: ask for 1 to {MAX_FORKS}")));
    }
    // E2B's schema says 15 seconds, which is over before a caller has looked at sixteen children.
    let (timeout, timer) = (seconds(request.timeout.unwrap_or(V2_TIMEOUT)), &mut PhaseTimer::start());
    let point = caller.sandboxes.fork_point(&id, timer).await?;
    let places = caller.routing().map_or(count, Routing::places);
    // Once one has waited for room in vain, the rest do not each wait as long.
    let no_room = OnceLock::<Error>::new();
    let start = async |number| {
        no_room.get().cloned().map_or(Ok(()), Err)?;
        if let (true, Some(routing)) = (number >= places, caller.routing())
            && let Some(child) = routing.spill(caller.catalog.project(), &point, timeout).await
        {
            return child;
        }
        let child = caller.sandboxes.start_child(point.clone(), timeout).await.map_err(Error::from);
        if let Some(error) =
            child.as_ref().err().filter(|error| error.status() == StatusCode::TOO_MANY_REQUESTS)
        {
            let _ = no_room.set(error.clone());
        }
        child
    };
    let children: Vec<_> = stream::iter(0..count).map(start).buffered(CHILDREN_AT_ONCE).collect().await;
    timer.end("children");
    let views = children.into_iter().map(|child| match child {
        Ok(sandbox) => Child::Sandbox(Box::new(SandboxView::detailed(sandbox, caller.domain()))),
        Err(error) => Child::Error(error),
    });
    Ok(caller.timings().reply("fork", timer, (StatusCode::CREATED, Json(views.collect::<Vec<_>>()))))
}
