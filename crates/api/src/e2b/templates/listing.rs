//! Listing, describing and deleting templates and their builds.

use aenv_api_types::{BuildStatus, Resources};
use aenv_control::{Build, Progress, TemplateQuery, Window};
use aenv_template::{Family, as_uuid, split_name};
use aenv_types::Template;
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::{Body, Query, Segment};
use crate::paging::{Page, Paging};
use crate::wire::sandbox::AGENT_VERSION;
use crate::wire::template::status_of;
use crate::{Caller, Result};

/// The limit for the builds of one family, and for a list that has no pages.
const MAX_LISTED: u32 = 10_000;

/// A template, with the fields of both versions of E2B's API.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ListedTemplate {
    #[serde(rename = "maxCpuCount", skip_serializing_if = "Option::is_none")]
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    max_memory_mib: Option<u32>,
    #[serde(rename = "templateID")]
    id: String,
    names: Vec<String>,
    aliases: Vec<String>,
    public: bool,
    is_default: bool,
    /// The status of the latest build under the default tag, whether or not it has succeeded.
    build_status: BuildStatus,
    build_count: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_build: Option<ListedBuild>,
    /// The default build, or else the latest that is ready. The sizes are of the same build.
    #[serde(rename = "buildID")]
    build: String,
    #[serde(flatten)]
    resources: Resources,
    envd_version: &'static str,
    created_at: Timestamp,
    updated_at: Timestamp,
    /// These three are not tracked, and are null, null and 0.
    created_by: Option<String>,
    last_spawned_at: Option<String>,
    spawn_count: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    builds: Option<Vec<ListedBuild>>,
}

impl ListedTemplate {
    async fn of(Family { name, member }: Family, caller: &Caller) -> Result<Self> {
        let mut default = Some(member.clone());
        let mut created_at = member.created_at;
        let mut build_status = BuildStatus::Ready;
        let mut names = member.names.clone();
        if member.family().is_some() {
            names = vec![name.clone()];
            default =
                caller.templates.look_up(&name).await?.filter(|default| default.family() == Some(&name));
            let first = TemplateQuery {
                family: Some(name.clone()),
                window: Window { oldest_first: true, after: None, limit: 1 },
                ..Default::default()
            };
            created_at =
                caller.templates.list(first).await?.pop().map_or(created_at, |first| first.created_at);
            let latest =
                caller.builds.of_family(&name).await?.into_iter().rfind(|build| build.names.contains(&name));
            build_status = latest.map_or(build_status, |build| status_of(&build.progress));
        }
        let shown = default.as_ref().unwrap_or(&member);
        Ok(Self {
            id: member.public_id().into(),
            aliases: names.clone(),
            names,
            public: caller.templates.is_published(&name).await?,
            is_default: name == "base",
            build_status,
            build_count: caller.templates.count_builds(&name).await?.max(1),
            build: as_uuid(&shown.id),
            resources: aenv_types::Size::within(shown.size, shown.shape).into(),
            max_cpu_count: shown.size.map(|_| shown.shape.vcpus),
            max_memory_mib: shown.size.map(|_| shown.shape.memory_mib),
            envd_version: AGENT_VERSION,
            created_at,
            updated_at: member.created_at.max(shown.created_at),
            default_build: default.map(Into::into),
            created_by: None,
            last_spawned_at: None,
            spawn_count: 0,
            builds: None,
        })
    }

    async fn all(templates: Vec<Template>, caller: &Caller) -> Result<Vec<Self>> {
        try_join_all(templates.into_iter().map(|template| Self::of(template.into(), caller))).await
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ListedBuild {
    #[serde(rename = "buildID")]
    id: String,
    status: BuildStatus,
    tags: Vec<String>,
    #[serde(flatten)]
    resources: Resources,
    created_at: Timestamp,
    updated_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<Timestamp>,
}

impl From<Build> for ListedBuild {
    fn from(Build { id, names, shape, progress, created_at, updated_at, .. }: Build) -> Self {
        Self {
            id: as_uuid(&id),
            status: status_of(&progress),
            tags: names.iter().map(|name| split_name(name).1.into()).collect(),
            resources: shape.into(),
            created_at,
            updated_at,
            finished_at: progress.has_ended().then_some(updated_at),
        }
    }
}

impl From<Template> for ListedBuild {
    fn from(Template { id, names, shape, created_at, .. }: Template) -> Self {
        Self {
            id: as_uuid(&id),
            status: BuildStatus::Ready,
            tags: names.iter().map(|name| split_name(name).1.into()).collect(),
            resources: shape.into(),
            created_at,
            updated_at: created_at,
            finished_at: Some(created_at),
        }
    }
}

/// Newest first. A build that succeeded is listed for as long as its template exists.
async fn builds_of(Family { name, member }: &Family, caller: &Caller) -> Result<Vec<ListedBuild>> {
    if member.family().is_none() {
        return Ok(vec![member.clone().into()]);
    }
    let ready = caller.templates.latest_builds(name, MAX_LISTED).await?;
    let mut others = caller.builds.of_family(name).await?;
    others.retain(|build| build.progress != Progress::Ready && ready.iter().all(|own| own.id != build.id));
    let mut builds: Vec<ListedBuild> =
        ready.into_iter().map(Into::into).chain(others.into_iter().map(Into::into)).collect();
    builds.sort_by_key(|build| std::cmp::Reverse(build.created_at));
    Ok(builds)
}

fn one_per_family() -> TemplateQuery {
    TemplateQuery { one_per_family: true, window: Window::newest(MAX_LISTED), ..TemplateQuery::default() }
}

/// List the newest 10,000 templates, with no pages
#[utoipa::path(get, path = "/templates",
    responses((status = 200, description = "Without snapshots", body = Vec<ListedTemplate>)))]
pub(super) async fn list_templates_v1(caller: Caller) -> Result<Json<Vec<ListedTemplate>>> {
    Ok(Json(ListedTemplate::all(caller.templates.list(one_per_family()).await?, &caller).await?))
}

/// List templates
#[utoipa::path(get, path = "/v2/templates", params(Paging),
    responses((status = 200, description = "One page, without snapshots", body = Vec<ListedTemplate>)))]
pub(super) async fn list_templates(caller: Caller, Query(paging): Query<Paging>) -> Result<Response> {
    let Page { items, next } = paging.templates(&caller, one_per_family()).await?;
    Ok(Page { items: ListedTemplate::all(items, &caller).await?, next }.reply(|view| view))
}

/// Describe a template and its builds
#[utoipa::path(get, path = "/templates/{id}",
    responses((status = 200, description = "The template", body = ListedTemplate)))]
pub(super) async fn describe_template_v1(
    caller: Caller,
    Segment(name): Segment,
) -> Result<Json<ListedTemplate>> {
    let family = caller.templates.family(&name).await?;
    let builds = Some(builds_of(&family, &caller).await?);
    Ok(Json(ListedTemplate { builds, ..ListedTemplate::of(family, &caller).await? }))
}

/// Describe a template
#[utoipa::path(get, path = "/v2/templates/{id}",
    responses((status = 200, description = "The template", body = ListedTemplate)))]
pub(super) async fn describe_template(
    caller: Caller,
    Segment(name): Segment,
) -> Result<Json<ListedTemplate>> {
    Ok(Json(ListedTemplate::of(caller.templates.family(&name).await?, &caller).await?))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Publication {
    /// This is only stored: no other project sees the template either way.
    public: Option<bool>,
}

/// Mark a template as public or private
#[utoipa::path(patch, path = "/v2/templates/{id}", request_body = Publication,
    responses((status = 200, description = "The template", body = ListedTemplate)))]
pub(super) async fn publish(
    caller: Caller,
    Segment(name): Segment,
    Body(Publication { public }): Body<Publication>,
) -> Result<Json<ListedTemplate>> {
    let family = caller.templates.family(&name).await?;
    if let Some(public) = public {
        caller.templates.set_published(&family.name, public).await?;
    }
    Ok(Json(ListedTemplate::of(family, &caller).await?))
}

/// Delete a snapshot, a build, or a template with all its builds
#[utoipa::path(delete, path = "/templates/{id}",
    responses((status = 204, description = "It is gone; sandboxes made from it carry on")))]
pub(super) async fn delete_template(caller: Caller, Segment(id_or_name): Segment) -> Result<StatusCode> {
    caller.templates.delete(&id_or_name).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct BuildFilter {
    /// Any of these, with commas between.
    statuses: Option<String>,
    tags: Option<String>,
}

/// List a template's builds
#[utoipa::path(get, path = "/templates/{id}/builds", params(BuildFilter, Paging),
    responses((status = 200, description = "One page", body = Vec<ListedBuild>)))]
pub(super) async fn list_builds(
    caller: Caller,
    Segment(name): Segment,
    Query(BuildFilter { statuses, tags }): Query<BuildFilter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let allows = |list: &Option<String>, own: &[String]| match list.as_deref().unwrap_or_default() {
        "" => true,
        list => list.split(',').any(|wanted| own.iter().any(|own| own.eq_ignore_ascii_case(wanted))),
    };
    let mut builds = builds_of(&caller.templates.family(&name).await?, &caller).await?;
    builds.retain(|build| allows(&statuses, &[format!("{:?}", build.status)]) && allows(&tags, &build.tags));
    let nanos = |time: Timestamp| time.as_nanosecond().try_into().unwrap_or(0);
    Ok(paging.among(builds, |build| (nanos(build.created_at), build.id.clone()))?.reply(|view| view))
}
