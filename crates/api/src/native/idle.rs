//! A sandbox's idle policy.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_api_types::units;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::extract::{Body, SandboxId};
use crate::{Caller, Error, Result};

const METADATA_KEY: &str = "aenv.idle";

/// The field wins over the metadata.
pub(crate) fn at_create(field: Option<u32>, metadata: &BTreeMap<String, String>) -> Result<Option<Duration>> {
    let parse = |text: &String| {
        units::seconds(text).map_err(|remedy| Error::invalid(format!("{METADATA_KEY} is {text:?}: {remedy}")))
    };
    policy(field.map(Ok).or_else(|| metadata.get(METADATA_KEY).map(parse)).transpose()?)
}

fn policy(seconds: Option<u32>) -> Result<Option<Duration>> {
    match seconds {
        Some(0) => Err(Error::invalid("the idle time is 0: ask for a second or more, or for none")),
        seconds => Ok(seconds.map(|seconds| Duration::from_secs(seconds.into()))),
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewIdle {
    /// With null, it never sleeps for being idle.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required, minimum = 1)]
    idle_seconds: Option<u32>,
}

/// Set how long a sandbox must be idle before it sleeps
#[utoipa::path(put, path = "/aenv/v1/sandboxes/{id}/idle", params(("id" = String, Path)), request_body = NewIdle,
    responses((status = 204, description = "It is set")))]
pub(super) async fn set_idle(
    caller: Caller,
    SandboxId(id): SandboxId,
    Body(request): Body<NewIdle>,
) -> Result<StatusCode> {
    caller.sandboxes.set_idle(&id, policy(request.idle_seconds)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
