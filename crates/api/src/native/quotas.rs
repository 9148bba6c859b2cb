//! Setting and reading projects' quotas.

use aenv_api_types::Amounts;
use aenv_catalog::{ProjectCatalog, Quota, Usage};
use aenv_types::Project;
use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use crate::extract::{Body, Segment};
use crate::{Caller, Error, Result, Shared};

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

async fn view(catalog: &ProjectCatalog) -> Result<Json<QuotaView>> {
    let (quota, used) = (allowed(catalog.quota().await?), used(catalog.usage().await?));
    Ok(Json(QuotaView { project: catalog.project().to_string(), quota, used }))
}

/// Read the quota of the key's own project
#[utoipa::path(get, path = "/aenv/v1/quota",
    responses((status = 200, description = "The quota, and what is used", body = QuotaView)))]
pub(crate) async fn own_quota(caller: Caller) -> Result<Json<QuotaView>> {
    view(&caller.catalog).await
}

/// Read a project's quota
#[utoipa::path(get, path = "/aenv/v1/projects/{project}/quota", params(("project" = String, Path)),
    responses((status = 200, description = "The quota, and what is used", body = QuotaView)))]
pub(crate) async fn project_quota(State(api): Shared, Segment(project): Segment) -> Result<Json<QuotaView>> {
    view(&api.catalog.of(&project.try_into()?)).await
}

/// Replace a project's quota
#[utoipa::path(put, path = "/aenv/v1/projects/{project}/quota", params(("project" = String, Path)),
    request_body = Amounts,
    responses((status = 200, description = "It holds for what is admitted from now on", body = QuotaView)))]
pub(crate) async fn set_quota(
    State(api): Shared,
    Segment(project): Segment,
    Body(Amounts { running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib }): Body<Amounts>,
) -> Result<Json<QuotaView>> {
    let project = Project::try_from(project)?;
    api.catalog
        .set_quota(&project, Quota { running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib })
        .await?;
    if storage_mib.is_some() {
        // In a task of its own, because it reads manifests, which may outlast the client's patience.
        let templates = api.templates.of(&project);
        tokio::spawn(async move { templates.count_older_templates().await })
            .await
            .map_err(Error::internal)??;
    }
    view(&api.catalog.of(&project)).await
}
