//! The routes of `process.Process`, and the one for commands with keys.

use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::keyed::{self, Command, Ending, Progress};
use aenv_guest_protocol::process::{
    Blob, Event, Input, Output, Report, Select, SendInput, SendSignal, Start, StreamInput, Update,
};
use axum::body::Body;
use axum::extract::{ConnectInfo, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::keys::Once;
use super::output::{Listener, News};
use super::receipts::Link;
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
        .route(keyed::PATH, post(poll))
}

async fn start(
    State(agent): Shared,
    ConnectInfo(link): ConnectInfo<Link>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let starting = async {
        let (mut request, identity) = (Incoming::only::<Start>(body).await?, agent.identity());
        let limit = number(&headers, "connect-timeout-ms").map(Duration::from_millis);
        let caller = Caller::of_rpc(&headers, &identity)?;
        if let Some(key) = request.process.envs.remove(keyed::VARIABLE) {
            return Once { key, request, caller, limit, may_start: true }.find_or_start(agent).await;
        }
        let process = agent.processes.spawn(request, None, &caller, &identity.env, limit)?;
        Ok((process.pid(), process.transcript.clone()))
    };
    starting
        .await
        .map_or_else(failure, |(pid, transcript)| reports(pid, transcript.listen(0, link), &headers))
}

/// With the output that no client has had.
async fn connect(
    State(agent): Shared,
    ConnectInfo(link): ConnectInfo<Link>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let process = Incoming::only(body).await.and_then(|it: Select| agent.processes.find(&it.process));
    process.map_or_else(failure, |process| {
        let transcript = &process.transcript;
        reports(process.pid(), transcript.listen(transcript.delivered(), link), &headers)
    })
}

async fn poll(State(agent): Shared, Unary(command): Unary<Command>) -> Result<Json<Progress>> {
    let Command { key, process, user, limit, offset } = command;
    let caller = Caller::named(user.as_deref(), &agent.identity())?;
    let request = Start { process, stdin: Some(false), ..Start::default() };
    let (pid, transcript) =
        Once { key, request, caller, limit, may_start: offset.is_none() }.find_or_start(agent).await?;
    // The disk alone does not know how much a command that it cut short had written.
    if pid != 0 && offset > Some(transcript.length()) {
        let message = "the command has not written that much, perhaps since a rollback: ask from offset 0";
        return Err(Error::new(Code::FailedPrecondition, message));
    }
    let patience = if offset.is_some() { keyed::MAX_WAIT } else { keyed::FIRST_WAIT };
    Ok(Json(transcript.poll(offset.unwrap_or(0), patience).await))
}

fn failure(error: Error) -> Response {
    outgoing(Ok(stream::iter([Err::<Empty, _>(error)])))
}

fn reports(pid: u32, (listener, dropped): (Listener, u64), headers: &HeaderMap) -> Response {
    let (keepalive, listener) = (keepalive_interval(headers), Arc::new(listener));
    let notice = (dropped > 0).then(|| {
        let text =
            format!("[aenv: {dropped} bytes of output are missing here, because they are no longer kept]\n");
        Event::Data(Output::Stderr(Blob(text.into())))
    });
    let rest = stream::unfold(Some(listener.clone()), move |listener| async move {
        Some(match listener.as_ref()?.next(keepalive).await {
            None => (Ok(Event::Keepalive {}), listener),
            Some(News::Output(output)) => (Ok(Event::Data(output)), listener),
            Some(News::Ending(Ending { exit, timed_out: false })) => (Ok(Event::End(exit)), None),
            Some(News::Ending(_)) => (
                Err(Error::new(Code::DeadlineExceeded, "the command ran past its timeout and was killed")),
                None,
            ),
        })
    });
    let first = [Event::Start { pid }].into_iter().chain(notice).map(Ok);
    let response = outgoing(Ok(stream::iter(first).chain(rest).map_ok(|event| Report { event })));
    response.map(|body| {
        Body::from_stream(body.into_data_stream().inspect_ok(move |it| listener.note_sent(it.len())))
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
