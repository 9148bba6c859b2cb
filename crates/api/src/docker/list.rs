//! Lists containers, and removes those that have stopped.

use aenv_control::containers::{self, Container, State, long_id};
use axum::Json;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::filters::Filters;
use super::image_names::{self, image_id};
use super::inspect::{Description, health, network_mode, networks, time};
use super::request::Parameters;
use crate::{Caller, Error, Result};

const FILTERS: &[&str] = &[
    "ancestor", "before", "exited", "health", "id", "label", "name", "network", "since", "status", "volume",
];
const STATES: [&str; 7] = ["created", "restarting", "running", "removing", "paused", "exited", "dead"];

pub(super) async fn list(caller: Caller, parameters: Parameters) -> Result<Json<Vec<Value>>> {
    let filters = Filters::parse(&parameters, FILTERS)?;
    if let Some(unknown) = filters.values("status").iter().find(|state| !STATES.contains(&state.as_str())) {
        return Err(Error::invalid(format!("invalid filter 'status={unknown}'")));
    }
    let limit = parameters
        .number::<i64>("limit")?
        .and_then(|limit| usize::try_from(limit).ok())
        .filter(|limit| *limit > 0);
    let wants_stopped = parameters.flag("all") || limit.is_some() || !filters.values("status").is_empty();
    let mut images = Vec::new();
    for name in filters.values("ancestor") {
        images.push(image_names::look_up_usable(&caller, name).await?.map(|image| image.id));
    }
    let created_at = async |filter| match filters.values(filter).first() {
        Some(name) => Result::Ok(Some(containers::find(&caller, name).await?.record.created_at)),
        None => Ok(None),
    };
    let (before, since) = (created_at("before").await?, created_at("since").await?);

    let mut all = containers::list(&caller).await?;
    all.retain(|container| {
        let record = &container.record;
        (wants_stopped || !container.is_stopped())
            && passes(container, &filters)
            && (images.is_empty() || images.contains(&record.template))
            && before.is_none_or(|before| record.created_at < before)
            && since.is_none_or(|since| record.created_at > since)
    });
    Ok(Json(all.iter().take(limit.unwrap_or(usize::MAX)).map(summary).collect()))
}

fn passes(container: &Container, filters: &Filters) -> bool {
    let Container { name, record, status, .. } = container;
    let has_mount = |wanted: &str| {
        let is_it =
            |mount: &Value| ["Name", "Source", "Destination"].iter().any(|field| mount[field] == wanted);
        Description::of(container).mounts.iter().any(is_it)
    };
    filters.allows_labels(&record.labels)
        && (filters.allows_name(name) || filters.allows_name(&format!("/{name}")))
        && filters.allows("id", |prefix| long_id(container.id()).starts_with(prefix))
        && filters.allows_value("status", container.state().into())
        && filters.allows_value("health", health(container))
        && filters.allows("exited", |code| {
            container.state() == State::Exited && code == status.exit_code.to_string()
        })
        && filters.allows("network", |network| networks(container).contains_key(network))
        && filters.allows("volume", has_mount)
}

fn summary(container: &Container) -> Value {
    let Container { name, record, .. } = container;
    let quoted = |word: &String| if word.contains(' ') { format!("'{word}'") } else { word.clone() };
    let published = record.ports.iter().filter(|_| !container.is_stopped()).map(|published| {
        json!({"IP": published.host.ip(), "PrivatePort": published.port, "PublicPort": published.host.port(), "Type": "tcp"})
    });
    json!({
        "Id": long_id(container.id()), "Names": [format!("/{name}")], "Created": record.created_at.as_second(),
        "Image": record.image, "ImageID": record.template.as_ref().map(image_id),
        "Command": Vec::from_iter(record.spec.program.argv.iter().map(quoted)).join(" "),
        "State": <&str>::from(container.state()), "Status": status_text(container),
        "Labels": record.labels, "Ports": Vec::from_iter(published), "Mounts": Description::of(container).mounts,
        "HostConfig": {"NetworkMode": network_mode(container)}, "NetworkSettings": {"Networks": networks(container)},
    })
}

fn status_text(container: &Container) -> String {
    let status = &container.status;
    let (up, ago, code) = (age(time(status.started_at)), age(time(status.finished_at)), status.exit_code);
    match (container.state(), health(container)) {
        (State::Created, _) => "Created".into(),
        (State::Exited, _) => format!("Exited ({code}) {ago} ago"),
        (State::Restarting, _) => format!("Restarting ({code}) {ago} ago"),
        (State::Paused, _) => format!("Up {up} (Paused)"),
        (State::Running, "none") => format!("Up {up}"),
        (State::Running, "starting") => format!("Up {up} (health: starting)"),
        (State::Running, health) => format!("Up {up} ({health})"),
    }
}

fn age(time: Option<Timestamp>) -> String {
    match time.map_or(0, |time| Timestamp::now().duration_since(time).as_secs()) {
        ..1 => "Less than a second".into(),
        1 => "1 second".into(),
        seconds @ 2..60 => format!("{seconds} seconds"),
        60..120 => "About a minute".into(),
        seconds @ 120..3600 => format!("{} minutes", seconds / 60),
        3600..7200 => "About an hour".into(),
        seconds @ 7200..172_800 => format!("{} hours", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

pub(super) async fn prune(caller: Caller, parameters: Parameters) -> Result<Json<Value>> {
    let filters = Filters::parse(&parameters, &["label", "label!", "until"])?;
    let mut stopped = containers::list(&caller).await?;
    stopped.retain(|it| {
        it.is_stopped()
            && filters.allows_labels(&it.record.labels)
            && filters.allows_age(it.record.created_at)
    });
    let removed = containers::prune(&caller, stopped).await?;
    Ok(Json(json!({"ContainersDeleted": removed, "SpaceReclaimed": 0})))
}
