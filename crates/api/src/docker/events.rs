//! The stream of what happens to a project's containers, images, networks and volumes.

use aenv_control::containers::{Event, follow_events};
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use futures_util::{TryStreamExt, future};
use jiff::Timestamp;
use serde_json::json;

use super::filters::Filters;
use super::request::Parameters;
use crate::{Caller, Result};

const FILTERS: &[&str] = &["container", "event", "image", "label", "network", "scope", "type", "volume"];

pub(super) async fn follow(caller: Caller, parameters: Parameters) -> Result<impl IntoResponse> {
    let filters = Filters::parse(&parameters, FILTERS)?;
    let events = follow_events(
        &caller,
        parameters.time("since")?.unwrap_or_else(Timestamp::now),
        parameters.time("until")?,
    );
    let lines = events.try_filter(move |event| future::ready(passes(event, &filters))).map_ok(line);
    Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(lines)))
}

fn passes(Event { kind, action, id, attributes, .. }: &Event, filters: &Filters) -> bool {
    let has = |attribute: &str, wanted: &str| attributes.get(attribute).is_some_and(|own| own == wanted);
    let is_about = |filter: &str| {
        filters.allows(filter, |wanted| kind == filter && (id.starts_with(wanted) || has("name", wanted)))
    };
    filters.allows_value("type", kind)
        && filters.allows_value("scope", "local")
        && filters.allows("event", |wanted| action == wanted || action.split(':').next() == Some(wanted))
        && filters.allows("image", |wanted| has("image", wanted) || (kind == "image" && has("name", wanted)))
        && filters.allows_labels(attributes)
        && ["container", "network", "volume"].into_iter().all(is_about)
}

fn line(Event { time, kind, action, id, attributes }: Event) -> String {
    let mut view = json!({
        "Type": kind, "Action": action, "Actor": {"ID": id, "Attributes": attributes}, "scope": "local",
        "time": time.as_second(), "timeNano": i64::try_from(time.as_nanosecond()).unwrap_or(0),
    });
    // Older clients read these.
    if kind == "container" || kind == "image" {
        view["status"] = action.into();
        view["id"] = id.into();
        view["from"] = json!(attributes.get("image"));
    }
    format!("{view}\n")
}
