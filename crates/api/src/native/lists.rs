//! Searching and counting sandboxes, those that have ended too.

use std::collections::BTreeMap;

use aenv_control::{Fragment, Prefilter, Search};
use aenv_types::{Ended, Reason, Sandbox};
use axum::Json;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::Query;
use crate::paging::Paging;
use crate::wire::filter::{Filter, chosen, is_paused};
use crate::wire::sandbox::ListedSandbox;
use crate::{Caller, Result};

/// Counting what passes a filter means reading it.
const MAX_FILTERED_COUNT: u64 = 10_000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Wanted {
    /// Only those that have ended for one of these, with commas between.
    reason: Option<String>,
    /// Terms that must all match, in any letter case, with commas or spaces between. `KEY=VALUE` matches metadata, and
    /// also a `state`, `reason`, `template` or `node`. Other text matches part of the metadata or of the template's name,
    /// or the start of an ID.
    search: Option<String>,
}

/// All that a request asks for.
struct Selection<F> {
    /// See [`is_paused`].
    living: Option<Option<bool>>,
    /// It is empty if no ended sandbox is wanted.
    reasons: Vec<&'static str>,
    passes_filter: F,
    search: Search,
    prefilter: Prefilter,
    is_by_state_alone: bool,
}

fn select<'a>(filter: &'a Filter, wanted: &Wanted) -> Result<Selection<impl Fn(&Sandbox) -> bool + use<'a>>> {
    let states = filter.states(&Sandbox::STATE_NAMES)?;
    let mut reasons = chosen("reason", wanted.reason.as_deref(), &Reason::ALL.map(Reason::name))?;
    reasons.retain(|_| states.contains(&"ended"));
    let search = Search::parse(wanted.search.as_deref().unwrap_or_default())?;
    let by_reason =
        reasons.iter().filter(|_| wanted.reason.is_some()).map(|name| [Fragment::Pair("reason", name)]);
    Ok(Selection {
        living: is_paused(&states).filter(|_| wanted.reason.is_none()),
        passes_filter: filter.matcher(),
        prefilter: search.narrow(filter.prefilter()).and_any(by_reason),
        is_by_state_alone: filter.is_empty() && search.is_empty() && wanted.reason.is_none(),
        reasons,
        search,
    })
}

impl<F: Fn(&Sandbox) -> bool> Selection<F> {
    fn has(&self, sandbox: &Sandbox) -> bool {
        (self.passes_filter)(sandbox) && self.search.matches(sandbox, None)
    }

    fn has_ended(&self, Ended { sandbox, termination }: &Ended) -> bool {
        self.reasons.contains(&termination.reason.name())
            && (self.passes_filter)(sandbox)
            && self.search.matches(sandbox, Some(termination.reason))
    }
}

/// List sandboxes, those that have ended too
#[utoipa::path(get, path = "/aenv/v1/sandboxes", params(Filter, Wanted, Paging),
    responses((status = 200, description = "One page", body = Vec<ListedSandbox>)))]
pub(super) async fn list_all(
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(wanted): Query<Wanted>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let selection = select(&filter, &wanted)?;
    let prefilter = &selection.prefilter;
    let window = paging.window()?;
    // The living are read first, so that a sandbox that ends in between is found twice rather than missed.
    let mut found = BTreeMap::new();
    if let Some(is_paused) = selection.living {
        let living =
            caller.records.sandboxes(window.clone(), is_paused, prefilter, |it| selection.has(it)).await?;
        found.extend(living.into_iter().map(|sandbox| (sandbox.position(), ListedSandbox::from(sandbox))));
    }
    if !selection.reasons.is_empty() {
        let ended = caller.records.ended_sandboxes(window, prefilter, |it| selection.has_ended(it)).await?;
        found.extend(ended.into_iter().map(|ended| (ended.sandbox.position(), ended.into())));
    }
    let page = paging.among(Vec::from_iter(found), |(position, _)| position.clone())?;
    Ok(page.reply(|(_, sandbox)| sandbox))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Count {
    count: u64,
    /// Whether there may be more. With any filter but `state`, counting stops at 10,000.
    truncated: bool,
}

/// Count the sandboxes that a list would have
#[utoipa::path(get, path = "/aenv/v1/sandboxes/count", params(Filter, Wanted),
    responses((status = 200, description = "Their number", body = Count)))]
pub(super) async fn count_all(
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(wanted): Query<Wanted>,
) -> Result<Json<Count>> {
    let selection = select(&filter, &wanted)?;
    let Selection { prefilter, is_by_state_alone, .. } = &selection;
    let records = &caller.records;
    let mut count = 0;
    let add = |count: &mut u64, matches: bool| {
        *count = MAX_FILTERED_COUNT.min(*count + u64::from(matches));
        *count < MAX_FILTERED_COUNT
    };
    match selection.living {
        Some(is_paused) if *is_by_state_alone => count += records.count_sandboxes(is_paused).await?,
        Some(is_paused) => {
            records.each_sandbox(is_paused, prefilter, |it| add(&mut count, selection.has(&it))).await?
        }
        None => {}
    }
    match selection.reasons[..] {
        [] => {}
        _ if *is_by_state_alone => count += records.count_ended().await?,
        _ => records.each_ended(prefilter, |it| add(&mut count, selection.has_ended(&it))).await?,
    }
    Ok(Json(Count { count, truncated: !is_by_state_alone && count == MAX_FILTERED_COUNT }))
}
