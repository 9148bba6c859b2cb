//! Pages of lists. A token is the time and ID of the last item, so changes between pages skip nothing.

use std::num::NonZeroU32;

use aenv_control::{TemplateQuery, Window};
use aenv_types::Template;
use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::{Caller, Error, Result};

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;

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

pub(crate) struct Page<T> {
    pub(crate) items: Vec<T>,
    pub(crate) next: Option<String>,
}

impl<T> Page<T> {
    pub(crate) fn reply<V: Serialize>(self, view: impl Fn(T) -> V) -> Response {
        let views: Vec<_> = self.items.into_iter().map(view).collect();
        (AppendHeaders(self.next.map(|token| ("x-next-token", token))), Json(views)).into_response()
    }
}

impl Paging {
    /// Takes this page out of a list that may be in any order, and may have items of earlier pages.
    pub(crate) fn among<T>(&self, mut items: Vec<T>, position: impl Fn(&T) -> Position) -> Result<Page<T>> {
        let oldest_first = self.oldest_first()?;
        items.sort_by_cached_key(&position);
        if !oldest_first {
            items.reverse();
        }
        if let Some(last) = self.after()? {
            items.retain(|item| if oldest_first { position(item) > last } else { position(item) < last });
        }
        Ok(self.cut(items, position))
    }

    pub(crate) async fn templates(&self, caller: &Caller, filter: TemplateQuery) -> Result<Page<Template>> {
        let query = TemplateQuery { window: self.window()?, ..filter };
        Ok(self.cut(caller.templates.list(query).await?, TemplateQuery::position_of))
    }

    /// The window has one item more than the page, which tells whether another page follows.
    pub(crate) fn window(&self) -> Result<Window> {
        Ok(Window { oldest_first: self.oldest_first()?, after: self.after()?, limit: self.limit() + 1 })
    }

    /// Takes this page from the start of `items`.
    pub(crate) fn cut<T>(&self, mut items: Vec<T>, position: impl Fn(&T) -> Position) -> Page<T> {
        let limit = self.limit() as usize;
        let last = (items.len() > limit).then(|| position(&items[limit - 1]));
        items.truncate(limit);
        Page { items, next: last.map(|(time, id)| format!("{time:020}{id}")) }
    }

    fn limit(&self) -> u32 {
        self.limit.map_or(DEFAULT_PAGE, u32::from).min(MAX_PAGE)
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
        let malformed = || Error::invalid("nextToken is malformed: pass the last page's X-Next-Token");
        let (time, id) = token.split_at_checked(20).ok_or_else(malformed)?;
        Ok(Some((time.parse().map_err(|_| malformed())?, id.into())))
    }
}
