//! Lists: their filters and their pages.

use aenv_catalog::Sandbox;
use aenv_store::Id;
use axum::Json;
use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Response};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use super::wire::{ListedSandbox, state_name};
use crate::extract::Query;
use crate::{Api, Error, Result, Shared};

const PAGE: usize = 100;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
pub(super) struct Paging {
    /// By default 100.
    #[param(value_type = Option<usize>, minimum = 1)]
    limit: Option<std::num::NonZeroUsize>,
    /// The last page's `X-Next-Token`.
    next_token: Option<String>,
    /// `desc`, newest first, or `asc`.
    order: Option<String>,
}

impl Paging {
    /// One page, newest first unless asked otherwise. The token is the last key, so changes between pages skip nothing.
    pub(super) fn page<T, V: Serialize>(
        &self,
        mut items: Vec<T>,
        key: impl Fn(&T) -> (Timestamp, &Id),
        view: impl Fn(T) -> V,
    ) -> Result<Response> {
        let token = |item: &T| {
            let (time, id) = key(item);
            format!("{:020}{id}", time.as_nanosecond())
        };
        let ascending = match self.order.as_deref().map(str::to_ascii_lowercase).as_deref() {
            None | Some("desc") => false,
            Some("asc") => true,
            Some(other) => {
                return Err(Error::invalid(format!("the order {other:?} is unknown: use asc or desc")));
            }
        };
        if let Some(last) = self.next_token.as_ref().filter(|last| !last.is_empty()) {
            if last.get(..20).is_none_or(|time| time.parse::<u128>().is_err()) {
                return Err(Error::invalid("nextToken is malformed: pass the last page's X-Next-Token"));
            }
            items.retain(|item| if ascending { token(item) > *last } else { token(item) < *last });
        }
        items.sort_by(|a, b| if ascending { key(a).cmp(&key(b)) } else { key(b).cmp(&key(a)) });
        let limit = self.limit.map_or(PAGE, usize::from);
        let next = (items.len() > limit).then(|| ("x-next-token", token(&items[limit - 1])));
        Ok((AppendHeaders(next), Json(items.into_iter().take(limit).map(view).collect::<Vec<_>>()))
            .into_response())
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    /// Pairs that must all match, as a form: `key=value&other=value`.
    metadata: Option<String>,
    /// `running`, `paused`, or both with a comma between.
    state: Option<String>,
    template: Option<String>,
    #[param(value_type = Option<String>, format = DateTime)]
    started_after: Option<Timestamp>,
    /// What the ID starts with.
    prefix: Option<String>,
}

impl Filter {
    async fn apply(&self, api: &Api) -> Result<Vec<Sandbox>> {
        let states = self.state.as_deref().unwrap_or_default().to_ascii_lowercase();
        let states: Vec<_> = states.split(',').filter(|state| !state.is_empty()).collect();
        if let Some(unknown) = states.iter().find(|state| !matches!(**state, "running" | "paused")) {
            return Err(Error::invalid(format!("the state {unknown:?} is unknown: use running or paused")));
        }
        // Clients encode each key and value, then the pairs as a form, and then that as a parameter.
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs = form_urlencoded::parse(self.metadata.as_deref().unwrap_or_default().as_bytes());
        let metadata: Vec<_> = pairs.map(|(key, value)| (decode(&key), decode(&value))).collect();

        let mut sandboxes = api.sandboxes.list().await?;
        sandboxes.retain(|Sandbox { id, state, started_at, settings, .. }| {
            let is_its_template = |wanted: &String| {
                wanted == settings.template.as_str()
                    || settings.template_name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(wanted))
            };
            (states.is_empty() || states.contains(&state_name(*state)))
                && metadata.iter().all(|(key, value)| settings.metadata.get(key) == Some(value))
                && self
                    .prefix
                    .as_ref()
                    .is_none_or(|prefix| id.as_str().starts_with(&prefix.to_ascii_lowercase()))
                && self.template.as_ref().is_none_or(is_its_template)
                && self.started_after.is_none_or(|time| *started_at > time)
        });
        Ok(sandboxes)
    }
}

/// List sandboxes
#[utoipa::path(get, path = "/v2/sandboxes", params(Filter, Paging),
    responses((status = 200, description = "One page", body = Vec<ListedSandbox>,
        headers(("X-Next-Token" = String, description = "Absent on the last page")))))]
pub(super) async fn list(
    State(api): Shared,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    paging.page(filter.apply(&api).await?, |sandbox| (sandbox.started_at, &sandbox.id), ListedSandbox::from)
}

/// List the sandboxes that run, with no pages
#[utoipa::path(get, path = "/sandboxes", params(Filter),
    responses((status = 200, description = "All of them", body = Vec<ListedSandbox>)))]
pub(super) async fn list_running(
    State(api): Shared,
    Query(filter): Query<Filter>,
) -> Result<Json<Vec<ListedSandbox>>> {
    let sandboxes = Filter { state: Some("running".into()), ..filter }.apply(&api).await?;
    Ok(Json(sandboxes.into_iter().map(ListedSandbox::from).collect()))
}
