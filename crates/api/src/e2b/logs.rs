//! A sandbox's log: its transitions, and the commands that its agent ran. Commands' output is not in it.

use std::collections::BTreeMap;

use aenv_types::SandboxId;
use axum::Json;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use crate::extract::{Query, SandboxPath};
use crate::{Caller, Result};

const PAGE: usize = 1000;

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

#[derive(Serialize, ToSchema)]
struct LogEntry {
    timestamp: Timestamp,
    level: Level,
    message: String,
    /// `logger` is `server` or `agent`. A guest can forge what its agent says.
    fields: BTreeMap<&'static str, &'static str>,
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Filter {
    /// Where to start, in Unix milliseconds.
    cursor: Option<i64>,
    limit: Option<usize>,
    #[param(inline)]
    direction: Option<Direction>,
    /// The lowest to show.
    #[param(inline)]
    level: Option<Level>,
    /// Text that a message must hold.
    search: Option<String>,
}

impl Filter {
    async fn apply(&self, caller: &Caller, id: &SandboxId) -> Result<Vec<LogEntry>> {
        let entries = caller.sandboxes.log(id).await?.into_iter().map(|entry| LogEntry {
            timestamp: entry.at,
            level: if entry.is_warning { Level::Warn } else { Level::Info },
            message: entry.message,
            fields: [("logger", if entry.from_guest { "agent" } else { "server" })].into(),
        });
        let is_backward = self.direction == Some(Direction::Backward);
        let is_wanted = |entry: &LogEntry| {
            let time = entry.timestamp.as_millisecond();
            self.cursor.is_none_or(|cursor| if is_backward { time <= cursor } else { time >= cursor })
                && self.level.is_none_or(|lowest| entry.level >= lowest)
                && self.search.as_ref().is_none_or(|text| entry.message.contains(text))
        };
        let mut entries: Vec<_> = entries.filter(is_wanted).collect();
        if is_backward {
            entries.reverse();
        }
        entries.truncate(self.limit.unwrap_or(PAGE));
        Ok(entries)
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Logs {
    logs: Vec<LogEntry>,
}

/// Read a sandbox's log
#[utoipa::path(get, path = "/v2/sandboxes/{id}/logs", params(Filter),
    responses((status = 200, description = "Its entries", body = Logs)))]
pub(super) async fn logs(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Query(filter): Query<Filter>,
) -> Result<Json<Logs>> {
    Ok(Json(Logs { logs: filter.apply(&caller, &id).await? }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct FilterV1 {
    /// In Unix milliseconds.
    start: Option<i64>,
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct LogLine {
    timestamp: Timestamp,
    /// A JSON object with `level`, `logger` and `message`.
    line: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct LogsV1 {
    logs: Vec<LogLine>,
    log_entries: Vec<LogEntry>,
}

/// Read a sandbox's log, as lines and as entries
#[utoipa::path(get, path = "/sandboxes/{id}/logs", params(FilterV1),
    responses((status = 200, description = "Its entries, oldest first", body = LogsV1)))]
pub(super) async fn logs_v1(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Query(filter): Query<FilterV1>,
) -> Result<Json<LogsV1>> {
    let log_entries =
        Filter { cursor: filter.start, limit: filter.limit, ..Filter::default() }.apply(&caller, &id).await?;
    let line = |LogEntry { timestamp, level, message, fields }: &LogEntry| LogLine {
        timestamp: *timestamp,
        line: json!({"level": level, "logger": fields["logger"], "message": message}).to_string(),
    };
    Ok(Json(LogsV1 { logs: log_entries.iter().map(line).collect(), log_entries }))
}
