//! Pages of lists. A token is the time and ID of the last item, so changes between pages skip nothing.

use std::num::NonZeroU32;

use aenv_catalog::{Sandbox, Template, TemplateQuery};
use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::{Api, Error, Result};

const USUAL_PAGE: u32 = 100;
const LONGEST_PAGE: u32 = 1000;

type Position = (i64, String);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Paging {
    /// By default 100. No page has more than 1000.
    #[param(value_type = Option<u32>, minimum = 1)]
    limit: Option<NonZeroU32>,
    /// The last page's `X-Next-Token`.
    next_token: Option<String>,
    /// `desc`, newest first, or `asc`.
    order: Option<String>,
}

impl Paging {
    pub(crate) fn sandboxes<V: Serialize>(
        &self,
        mut sandboxes: Vec<Sandbox>,
        view: impl Fn(Sandbox) -> V,
    ) -> Result<Response> {
        let position = |sandbox: &Sandbox| {
            (sandbox.started_at.as_nanosecond().try_into().unwrap_or(0), sandbox.id.to_string())
        };
        let oldest_first = self.oldest_first()?;
        sandboxes.sort_by_cached_key(position);
        if !oldest_first {
            sandboxes.reverse();
        }
        if let Some(last) = self.after()? {
            sandboxes.retain(
                |sandbox| if oldest_first { position(sandbox) > last } else { position(sandbox) < last },
            );
        }
        Ok(self.reply(sandboxes, position, view))
    }

    pub(crate) async fn templates<V: Serialize>(
        &self,
        api: &Api,
        filter: TemplateQuery,
        view: impl Fn(Template) -> V,
    ) -> Result<Response> {
        let query = TemplateQuery {
            oldest_first: self.oldest_first()?,
            after: self.after()?,
            limit: self.limit() + 1,
            ..filter
        };
        Ok(self.reply(api.templates.list(query).await?, TemplateQuery::position_of, view))
    }

    /// `items` starts with this page.
    fn reply<T, V: Serialize>(
        &self,
        items: Vec<T>,
        position: impl Fn(&T) -> Position,
        view: impl Fn(T) -> V,
    ) -> Response {
        let limit = self.limit() as usize;
        let next = (items.len() > limit)
            .then(|| position(&items[limit - 1]))
            .map(|(time, id)| ("x-next-token", format!("{time:020}{id}")));
        (AppendHeaders(next), Json(items.into_iter().take(limit).map(view).collect::<Vec<_>>()))
            .into_response()
    }

    fn limit(&self) -> u32 {
        self.limit.map_or(USUAL_PAGE, u32::from).min(LONGEST_PAGE)
    }

    fn oldest_first(&self) -> Result<bool> {
        match self.order.as_deref().map(str::to_ascii_lowercase).as_deref() {
            None | Some("desc") => Ok(false),
            Some("asc") => Ok(true),
            Some(other) => Err(Error::invalid(format!("the order {other:?} is unknown: use asc or desc"))),
        }
    }

    fn after(&self) -> Result<Option<Position>> {
        let Some(token) = self.next_token.as_ref().filter(|token| !token.is_empty()) else { return Ok(None) };
        let position =
            token.split_at_checked(20).and_then(|(time, id)| Some((time.parse().ok()?, id.into())));
        position
            .map(Some)
            .ok_or_else(|| Error::invalid("nextToken is malformed: pass the last page's X-Next-Token"))
    }
}
