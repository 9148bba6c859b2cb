//! The routes of `process.Process`.

use std::sync::Arc;
use std::time::Duration;

use aenv_protocol::connect::Code;
use aenv_protocol::process::{Event, Input, Report, Select, SendInput, SendSignal, StreamInput, Update};
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{Stream, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::running::Process;
use crate::account::Caller;
use crate::rpc::{Empty, Error, Incoming, Result, Unary, keepalive_interval, number, outgoing};
use crate::server::{Agent, Shared};

pub(crate) fn routes() -> Router<Arc<Agent>> {
    Router::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(connect))
        .route("/process.Process/List", post(list))
        .route("/process.Process/Update", post(update))
        .route("/process.Process/SendInput", post(send_input))
        .route("/process.Process/StreamInput", post(stream_input))
        .route("/process.Process/SendSignal", post(send_signal))
        .route("/process.Process/CloseStdin", post(close_stdin))
}

async fn start(State(agent): Shared, headers: HeaderMap, body: Body) -> Response {
    outgoing(Incoming::only(body).await.and_then(|request| {
        let identity = agent.identity();
        let limit = number(&headers, "connect-timeout-ms").map(Duration::from_millis);
        let (process, events) =
            agent.processes.spawn(request, &Caller::of_rpc(&headers, &identity)?, &identity.env, limit)?;
        Ok(reports(process, events, &headers))
    }))
}

async fn connect(State(agent): Shared, headers: HeaderMap, body: Body) -> Response {
    outgoing(Incoming::only(body).await.and_then(|request: Select| {
        let process = agent.processes.find(&request.process)?;
        let events = process.listen();
        Ok(reports(process, events, &headers))
    }))
}

fn reports(
    process: Arc<Process>,
    events: mpsc::Receiver<Event>,
    headers: &HeaderMap,
) -> impl Stream<Item = Result<Report>> + use<> {
    let keepalive = keepalive_interval(headers);
    stream::unfold(Some((process, events)), move |state| async move {
        let (process, mut events) = state?;
        let event =
            tokio::time::timeout(keepalive, events.recv()).await.unwrap_or(Some(Event::Keepalive {}))?;
        Some(match event {
            Event::End(_) if process.timed_out() => (
                Err(Error::new(Code::DeadlineExceeded, "the command ran past its timeout and was killed")),
                None,
            ),
            Event::End(_) => (Ok(Report { event }), None),
            _ => (Ok(Report { event }), Some((process, events))),
        })
    })
}

async fn list(State(agent): Shared, _: Unary<Value>) -> Json<Value> {
    let describe =
        |process: &Arc<Process>| json!({"config": process.config, "pid": process.pid(), "tag": process.tag});
    Json(json!({"processes": agent.processes.running().iter().map(describe).collect::<Vec<_>>()}))
}

async fn update(State(agent): Shared, Unary(request): Unary<Update>) -> Result<Json<Empty>> {
    let process = agent.processes.find_running(&request.process)?;
    request.pty.map(|pty| process.resize(pty.size)).transpose()?;
    Ok(Json(Empty {}))
}

async fn send_input(State(agent): Shared, Unary(request): Unary<SendInput>) -> Result<Json<Empty>> {
    let (Input::Stdin(bytes) | Input::Pty(bytes)) = request.input;
    agent.processes.find_running(&request.process)?.write(&bytes.0).await?;
    Ok(Json(Empty {}))
}

async fn stream_input(State(agent): Shared, body: Body) -> Response {
    let (mut incoming, mut target) = (Incoming::new(body), None);
    let forwarded = async {
        while let Some(message) = incoming.next().await? {
            match message {
                StreamInput::Start { process } => target = Some(agent.processes.find_running(&process)?),
                StreamInput::Data { input: Input::Stdin(bytes) | Input::Pty(bytes) } => {
                    target
                        .as_ref()
                        .ok_or_else(|| Error::invalid("select a process first"))?
                        .write(&bytes.0)
                        .await?;
                }
                StreamInput::Keepalive {} => {}
            }
        }
        Ok(stream::iter([Ok(Empty {})]))
    };
    outgoing(forwarded.await)
}

async fn send_signal(State(agent): Shared, Unary(request): Unary<SendSignal>) -> Result<Json<Empty>> {
    agent.processes.find_running(&request.process)?.signal(request.signal);
    Ok(Json(Empty {}))
}

async fn close_stdin(State(agent): Shared, Unary(request): Unary<Select>) -> Result<Json<Empty>> {
    agent.processes.find_running(&request.process)?.close_input().await;
    Ok(Json(Empty {}))
}
