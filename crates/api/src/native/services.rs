//! The containers and services that sandboxes hold.

use aenv_control::{Fragment, Prefilter, Search, ServiceStatus, containers};
use aenv_types::{Sandbox, SandboxId};
use axum::Json;
use axum::response::Response;
use serde::Serialize;
use utoipa::ToSchema;

use crate::extract::{Query, SandboxPath};
use crate::paging::{Page, Paging};
use crate::wire::filter::Searched;
use crate::{Caller, Result};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ServiceView {
    name: String,
    /// Null for a service of `aenv start --compose`.
    image: Option<String>,
    /// One of Docker's states. It is `ended` if its sandbox is, and `unknown` if its guest cannot be asked.
    state: &'static str,
    exit_code: Option<u8>,
    #[serde(rename = "sandboxID")]
    sandbox: String,
}

fn view(sandbox: &SandboxId, ServiceStatus { name, image, state, exit_code }: ServiceStatus) -> ServiceView {
    ServiceView { name, image, state, exit_code, sandbox: sandbox.to_string() }
}

/// List a sandbox's containers or services, also after it has ended
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}/services",
    responses((status = 200, description = "All of them. Asking wakes nothing", body = Vec<ServiceView>)))]
pub(super) async fn services(caller: Caller, SandboxPath(id): SandboxPath) -> Result<Json<Vec<ServiceView>>> {
    Ok(Json(aenv_control::services_of(&caller, &id).await?.into_iter().map(|it| view(&id, it)).collect()))
}

/// List the containers of Docker's API, a page of sandboxes at a time
#[utoipa::path(get, path = "/aenv/v1/containers", params(Searched, Paging),
    responses((status = 200, description = "Those of one page of sandboxes", body = Vec<ServiceView>)))]
pub(super) async fn list_containers(
    caller: Caller,
    Query(searched): Query<Searched>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let search = Search::parse(searched.text()?)?;
    let prefilter = search.narrow(Prefilter::default().and([Fragment::Flag("has_containers")]));
    let matches = |it: &Sandbox| it.settings.has_containers && search.matches(it, None);
    let page = paging
        .cut(caller.records.sandboxes(paging.window()?, None, &prefilter, matches).await?, Sandbox::position);
    let mut items = Vec::new();
    for Sandbox { id, .. } in &page.items {
        items.extend(containers::in_sandbox(&caller, id).await?.into_iter().map(|it| view(id, it.into())));
    }
    Ok(Page { items, next: page.next }.reply(|view| view))
}
