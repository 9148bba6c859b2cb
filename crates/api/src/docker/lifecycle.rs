//! Starts, stops and removes containers, and waits for them.

use std::convert::Infallible;
use std::time::Duration;

use aenv_api_types::docker::{PublishedPort, RELAY_HEADER, values};
use aenv_control::containers::{self, Container, WaitFor};
use aenv_guest_protocol::container::Stop;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use futures_util::stream;
use serde_json::json;

use super::request::{Named, Parameters, conflict};
use crate::{Caller, Error, Result};

const DONE: Result<StatusCode> = Ok(StatusCode::NO_CONTENT);

fn done_if(has_acted: bool) -> Result<StatusCode> {
    if has_acted { DONE } else { Ok(StatusCode::NOT_MODIFIED) }
}

pub(super) async fn start(caller: Caller, Named(container): Named, headers: HeaderMap) -> Result<StatusCode> {
    let ports = open_ports(&container, &headers)?;
    done_if(containers::start(&caller, container, ports).await?)
}

pub(super) async fn restart(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
    headers: HeaderMap,
) -> Result<StatusCode> {
    let (stop, ports) = (how_to_stop(&container, &parameters)?, open_ports(&container, &headers)?);
    containers::restart(&caller, container, stop, ports).await?;
    DONE
}

fn open_ports(container: &Container, headers: &HeaderMap) -> Result<Vec<PublishedPort>> {
    match headers.get(RELAY_HEADER) {
        Some(ports) => serde_json::from_slice(ports.as_bytes()).map_err(Error::invalid),
        None if container.record.has_binds || container.record.has_ports => Err(conflict(format!(
            "the container {} has bind mounts or ports on the machine that created it: start it there, as the same user",
            container.name
        ))),
        None => Ok(Vec::new()),
    }
}

pub(super) async fn stop(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<StatusCode> {
    let stop = how_to_stop(&container, &parameters)?;
    done_if(containers::stop(&caller, container, stop).await?)
}

fn how_to_stop(container: &Container, parameters: &Parameters) -> Result<Stop> {
    let own = container.record.stop;
    let timeout =
        parameters.number::<i64>("t")?.map(|seconds| seconds.try_into().ok().map(Duration::from_secs));
    Ok(Stop {
        signal: parameters.text("signal").map_or(Ok(own.signal), values::signal).map_err(Error::invalid)?,
        timeout: timeout.unwrap_or(own.timeout),
    })
}

pub(super) async fn kill(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<StatusCode> {
    let signal = values::signal(parameters.text("signal").unwrap_or("KILL")).map_err(Error::invalid)?;
    containers::kill(&caller, container, signal).await?;
    DONE
}

pub(super) async fn pause(caller: Caller, Named(container): Named) -> Result<StatusCode> {
    containers::freeze(&caller, container, true).await?;
    DONE
}

pub(super) async fn unpause(caller: Caller, Named(container): Named) -> Result<StatusCode> {
    containers::freeze(&caller, container, false).await?;
    DONE
}

pub(super) async fn rename(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<StatusCode> {
    let name = parameters.text("name").unwrap_or_default();
    containers::rename(&caller, container, name.strip_prefix('/').unwrap_or(name)).await?;
    DONE
}

pub(super) async fn remove(caller: Caller, parameters: Parameters) -> Result<StatusCode> {
    if parameters.flag("link") {
        return Err(super::config::unsupported("links"));
    }
    containers::remove(&caller, parameters.segment("name"), parameters.flag("force")).await?;
    DONE
}

/// The head of the reply goes out at once, because a client waits for it before it starts the container.
pub(super) async fn wait(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<impl IntoResponse> {
    let condition = match parameters.text("condition").unwrap_or("not-running") {
        "not-running" => WaitFor::NotRunning,
        "next-exit" => WaitFor::NextExit,
        "removed" => WaitFor::Removed,
        other => return Err(Error::invalid(format!("invalid condition: {other:?}"))),
    };
    let body = stream::once(async move {
        Ok::<_, Infallible>(match containers::wait((*caller).clone(), container, condition).await {
            Ok(code) => format!("{}\n", json!({"StatusCode": code})),
            // Clients report a body that is not JSON as an error. Any JSON would give them an exit code to score.
            Err(error) => format!("aenv: {error}\n"),
        })
    });
    Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(body)))
}
