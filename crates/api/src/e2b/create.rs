//! Routes that make sandboxes.

use std::collections::BTreeMap;

use aenv_api_types::Resources;
use aenv_control::Call;
use aenv_machine::{MAX_ADDITIONS, PhaseTimer};
use aenv_types::{OnTimeout, Sandbox};
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::extract::{Body, Buffered, SandboxPath, parse_json};
use crate::idempotency::{KeyHeader, key_of};
use crate::wire::network::NetworkOptions;
use crate::wire::options::{
    V1_TIMEOUT, V2_TIMEOUT, Version, idle_time, is_set, refuse_unsupported, retention, seconds,
};
use crate::wire::sandbox::SandboxView;
use crate::{Caller, Error, Result};

/// E2B's SDKs cannot send our own fields, so keys of the metadata stand in for them. A field wins over its key.
const LAYERS_KEY: &str = "aenv.layers";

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
    fn parse(self, version: Version) -> Result<aenv_control::NewSandbox> {
        self.refuse_what_is_lacking()?;
        let timeout = self.timeout.unwrap_or(if version == Version::V1 { V1_TIMEOUT } else { V2_TIMEOUT });
        let resumes = self.auto_resume.is_some_and(|option| option.enabled);
        let on_timeout = match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) if resumes => {
                return Err(Error::invalid(
                    "autoResume needs the memory that autoPauseMemory=false drops: choose one",
                ));
            }
            (Some(true), Some(false)) => OnTimeout::PauseDiskOnly,
            (Some(true), _) => OnTimeout::Pause,
            _ => OnTimeout::Kill,
        };
        let metadata = self.metadata.unwrap_or_default();
        Ok(aenv_control::NewSandbox {
            template: self.template,
            resources: self.resources,
            network: self.network.unwrap_or_default().parse(self.has_internet, version)?,
            retention: retention(self.paused_retention_seconds)?,
            idle: idle_time(self.idle_seconds, &metadata)?,
            layers: layers(self.layers, &metadata)?,
            metadata,
            env: self.env_vars.unwrap_or_default(),
            timeout: seconds(timeout),
            on_timeout,
            is_container: false,
            auto_resume: resumes.then(|| seconds(timeout.max(V2_TIMEOUT))),
        })
    }

    fn refuse_what_is_lacking(&self) -> Result<()> {
        let given = |option| self.others.get(option).filter(|value| !value.is_null());
        refuse_unsupported("mcp", given("mcp").is_some())?;
        for option in ["iam", "volumeMounts"] {
            refuse_unsupported(option, given(option).is_some_and(is_set))?;
        }
        for option in ["allowOut", "denyOut", "allowPublicTraffic"] {
            if given(option).is_some() {
                return Err(Error::invalid(format!("{option} has no effect there: put it in network")));
            }
        }
        Ok(())
    }
}

fn layers(field: Option<Vec<String>>, metadata: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let listed = metadata.get(LAYERS_KEY).into_iter().flat_map(|list| list.split(','));
    let layers = field.unwrap_or_else(|| listed.filter(|it| !it.trim().is_empty()).map(Into::into).collect());
    if layers.len() > MAX_ADDITIONS {
        let message = format!("the layers are over the limit of {MAX_ADDITIONS}: join some in one image");
        return Err(Error::invalid(message));
    }
    Ok(layers)
}

/// Create a sandbox, by default for 300 seconds
#[utoipa::path(post, path = "/v2/sandboxes", params(KeyHeader), request_body = NewSandbox,
    responses((status = 201, description = "It runs, and its agent answers", body = SandboxView)))]
pub(super) async fn create(caller: Caller, Buffered(call): Buffered) -> Result<Response> {
    create_for(&caller, call, Version::V2).await
}

/// Create a sandbox, by default for 15 seconds
#[utoipa::path(post, path = "/sandboxes", params(KeyHeader), request_body = NewSandbox,
    responses((status = 201, description = "It runs, and its agent answers", body = SandboxView)))]
pub(super) async fn create_v1(caller: Caller, Buffered(call): Buffered) -> Result<Response> {
    create_for(&caller, call, Version::V1).await
}

async fn create_for(caller: &Caller, call: Call, version: Version) -> Result<Response> {
    let key = key_of(&call)?;
    let new = parse_json::<NewSandbox>(call.body())?.parse(version)?;
    let domain = caller.domain().to_owned();
    let record =
        move |sandbox: &Sandbox| serde_json::to_string(&SandboxView::detailed(sandbox.clone(), &domain)).ok();
    Ok(aenv_control::create(caller, new, call, key, record).await?.respond(|(sandbox, timer)| {
        let view = Json(SandboxView::detailed(sandbox, caller.domain()));
        caller.timed("create", &timer, (StatusCode::CREATED, view))
    }))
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
#[utoipa::path(post, path = "/sandboxes/{id}/fork", params(KeyHeader), request_body = Fork,
    responses((status = 201, description = "Each copy, or why it failed", body = Vec<Child>)))]
pub(super) async fn fork(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<Fork>,
) -> Result<Response> {
    // E2B's schema says 15 seconds, which is over before a caller has looked at sixteen children.
    let timeout = seconds(request.timeout.unwrap_or(V2_TIMEOUT));
    let timer = &mut PhaseTimer::start();
    let children = aenv_control::fork(&caller, &id, request.count.unwrap_or(1), timeout, timer).await?;
    let views = children.into_iter().map(|child| match child {
        Ok(sandbox) => Child::Sandbox(Box::new(SandboxView::detailed(sandbox, caller.domain()))),
        Err(error) => Child::Error(error.into()),
    });
    Ok(caller.timed("fork", timer, (StatusCode::CREATED, Json(views.collect::<Vec<_>>()))))
}
