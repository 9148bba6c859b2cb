//! Setting and reading projects' quotas.

use aenv_api_types::Amounts;
use aenv_control::{Quota, Records, Usage};
use aenv_types::Project;
use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use crate::extract::{Body, Segment};
use crate::{Caller, Result, Shared};

fn allowed(
    Quota { running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib }: Quota,
) -> Amounts {
    Amounts { running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib }
}

fn used(Usage { running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib }: Usage) -> Amounts {
    let [running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib] =
        [running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib]
            .map(|used| Some(used.try_into().unwrap_or(u32::MAX)));
    Amounts { running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct QuotaView {
    project: String,
    quota: Amounts,
    used: Amounts,
}

async fn view(records: &Records) -> Result<Json<QuotaView>> {
    let (quota, usage) = records.quota().await?;
    Ok(Json(QuotaView { project: records.project().to_string(), quota: allowed(quota), used: used(usage) }))
}

/// Read the quota of the key's own project
#[utoipa::path(get, path = "/aenv/v1/quota",
    responses((status = 200, description = "The quota, and what is used", body = QuotaView)))]
pub(crate) async fn own_quota(caller: Caller) -> Result<Json<QuotaView>> {
    view(&caller.records).await
}

/// Read a project's quota
#[utoipa::path(get, path = "/aenv/v1/projects/{project}/quota",
    responses((status = 200, description = "The quota, and what is used", body = QuotaView)))]
pub(crate) async fn project_quota(State(api): Shared, Segment(project): Segment) -> Result<Json<QuotaView>> {
    view(&api.control.records(&project.try_into()?)).await
}

/// Replace a project's quota
#[utoipa::path(put, path = "/aenv/v1/projects/{project}/quota", request_body = Amounts,
    responses((status = 200, description = "It holds for what is admitted from now on", body = QuotaView)))]
pub(crate) async fn set_quota(
    State(api): Shared,
    Segment(project): Segment,
    Body(Amounts { running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib }): Body<Amounts>,
) -> Result<Json<QuotaView>> {
    let project = Project::try_from(project)?;
    let quota = Quota { running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib };
    api.control.set_quota(&project, quota).await?;
    view(&api.control.records(&project)).await
}
