//! Lists of sandboxes, and their filters.

use aenv_catalog::{Sandbox, Window};
use axum::Json;
use axum::response::Response;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use utoipa::IntoParams;

use super::wire::ListedSandbox;
use crate::extract::Query;
use crate::paging::Paging;
use crate::{Caller, Error, Result};

/// How many records are read at once, while a filter leaves a page short.
const BATCH: u32 = 1000;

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
    async fn apply(&self, caller: &Caller, mut window: Window) -> Result<Vec<Sandbox>> {
        let states = self.state.as_deref().unwrap_or_default().to_ascii_lowercase();
        let states: Vec<_> = states.split(',').filter(|state| !state.is_empty()).collect();
        if let Some(unknown) = states.iter().find(|state| !matches!(**state, "running" | "paused")) {
            return Err(Error::invalid(format!("the state {unknown:?} is unknown: use running or paused")));
        }
        // Clients encode each key and value, then the pairs as a form, and then that as a parameter.
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs = form_urlencoded::parse(self.metadata.as_deref().unwrap_or_default().as_bytes());
        let metadata: Vec<_> = pairs.map(|(key, value)| (decode(&key), decode(&value))).collect();

        let matches = |Sandbox { id, started_at, settings, .. }: &Sandbox| {
            let is_its_template = |wanted: &String| {
                [settings.template.as_str(), settings.public_template_id()].contains(&wanted.as_str())
                    || settings.template_name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(wanted))
            };
            metadata.iter().all(|(key, value)| settings.metadata.get(key) == Some(value))
                && self
                    .prefix
                    .as_ref()
                    .is_none_or(|prefix| id.as_str().starts_with(&prefix.to_ascii_lowercase()))
                && self.template.as_ref().is_none_or(is_its_template)
                && self.started_after.is_none_or(|time| *started_at > time)
        };

        let is_paused = states.first().filter(|first| states.iter().all(|state| state == *first));
        let (wanted, mut found) = (window.limit as usize, Vec::new());
        window.limit = window.limit.min(BATCH);
        while found.len() < wanted {
            let batch =
                caller.sandboxes.list(window.clone(), is_paused.map(|state| *state == "paused")).await?;
            let Some(last) = batch.last() else { break };
            window = Window { after: Some(last.position()), limit: BATCH, ..window };
            found.extend(batch.into_iter().filter(matches));
        }
        Ok(found)
    }
}

/// List sandboxes
#[utoipa::path(get, path = "/v2/sandboxes", params(Filter, Paging),
    responses((status = 200, description = "One page", body = Vec<ListedSandbox>,
        headers(("X-Next-Token" = String, description = "Absent on the last page")))))]
pub(super) async fn list(
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    Ok(paging
        .cut(filter.apply(&caller, paging.window()?).await?, Sandbox::position)
        .reply(ListedSandbox::from))
}

/// List the sandboxes that run, with no pages
#[utoipa::path(get, path = "/sandboxes", params(Filter),
    responses((status = 200, description = "All of them", body = Vec<ListedSandbox>)))]
pub(super) async fn list_running(
    caller: Caller,
    Query(filter): Query<Filter>,
) -> Result<Json<Vec<ListedSandbox>>> {
    let sandboxes =
        Filter { state: Some("running".into()), ..filter }.apply(&caller, Window::newest(u32::MAX)).await?;
    Ok(Json(sandboxes.into_iter().map(ListedSandbox::from).collect()))
}
