//! The routes of `process.Process`, and the one for commands with keys.

use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::keyed::{self, Command, Ending, Limits, Progress};
use aenv_guest_protocol::process::{
    Blob, Config, Event, Input, Output, Report, Select, SendInput, SendSignal, Start, StreamInput, Update,
};
use aenv_guest_protocol::{results, service};
use axum::body::Body;
use axum::extract::{ConnectInfo, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::acks::Socket;
use super::output::Next;
use super::results::ResultLog;
use super::running::Process;
use super::table::{Job, Processes, Started};
use crate::agent::Agent;
use crate::caller::Caller;
use crate::rpc::{
    Empty, Error, Incoming, Result, Unary, keepalive_interval, number, outgoing, outgoing_with,
};

const TIMED_OUT: &str = "the command ran past its timeout and was killed";

type Shared = State<Arc<Processes>>;
type Peer = ConnectInfo<Socket>;

pub(crate) fn routes(processes: Arc<Processes>) -> Router<Agent> {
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
        .route(keyed::LIMITED_PATH, post(poll))
        .route(keyed::KILL_PATH, post(kill))
        .with_state(processes)
}

async fn start(State(processes): Shared, peer: Peer, headers: HeaderMap, body: Body) -> Response {
    let log = processes.agent.results.clone();
    let starting = async {
        let mut request = Incoming::only::<Start>(body).await?;
        let key = request.process.envs.remove(keyed::VARIABLE);
        let time = number(&headers, "connect-timeout-ms").map(Duration::from_millis);
        let caller = Caller::of_rpc(&processes.agent, &headers, service_of(&request.process))?;
        let id = headers.get(results::ID_HEADER).and_then(|id| id.to_str().ok()).map(Into::into);
        let job = Job { request, caller, time, limits: Limits::default(), id };
        match key {
            Some(key) => processes.run_once(key, job, true).await,
            None => processes.spawn(job, None),
        }
    };
    starting.await.map_or_else(failure, |started| reports(started, 0, log, peer.0, &headers))
}

/// Attaches to a process, starting with the output that no client has received.
async fn connect(State(processes): Shared, peer: Peer, headers: HeaderMap, body: Body) -> Response {
    let process = Incoming::only(body).await.and_then(|it: Select| processes.find(&it.process));
    process.map_or_else(failure, |process| {
        let offset = process.transcript.delivered();
        reports(Started::from(&*process), offset, processes.agent.results.clone(), peer.0, &headers)
    })
}

async fn poll(State(processes): Shared, Unary(command): Unary<Command>) -> Result<Json<Progress>> {
    let Command { key, process, user, limit: time, offset, limits, id } = command;
    let caller = Caller::named(&processes.agent, user.as_deref(), service_of(&process))?;
    let request = Start { process, stdin: Some(false), ..Start::default() };
    let job = Job { request, caller, time, limits, id };
    let Started { pid, id, transcript } = processes.clone().run_once(key, job, offset.is_none()).await?;
    // A PID of 0 is exempt: the disk does not record how much an interrupted command had written.
    if pid != 0 && offset > Some(transcript.length()) {
        let message = "the command has not written that much, perhaps since a rollback: ask from offset 0";
        return Err(Error::new(Code::FailedPrecondition, message));
    }
    let max_wait = if offset.is_some() { keyed::MAX_WAIT } else { keyed::FIRST_WAIT };
    let mut progress = transcript.poll(offset.unwrap_or(0), max_wait).await;
    progress.results = progress.ending.is_some().then(|| processes.agent.results.of(id));
    Ok(Json(progress))
}

async fn kill(State(processes): Shared, Unary(key): Unary<String>) -> Result<Json<bool>> {
    processes.kill(&key).await.map(Json)
}

fn service_of(command: &Config) -> Option<&str> {
    command.envs.get(service::VARIABLE).map(String::as_str)
}

fn failure(error: Error) -> Response {
    outgoing(Ok(stream::iter([Err::<Empty, _>(error)])))
}

fn reports(started: Started, offset: u64, log: ResultLog, socket: Socket, headers: &HeaderMap) -> Response {
    let Started { pid, id, transcript } = started;
    let (listener, dropped) = transcript.listen(offset, socket);
    let keepalive = keepalive_interval(headers);
    let listener = Arc::new(listener);
    let notice = (dropped > 0).then(|| {
        let text =
            format!("[aenv: {dropped} bytes of output are missing here, because they are no longer kept]\n");
        Event::Data(Output::Stderr(Blob(text.into())))
    });
    let rest = stream::unfold(Some(listener.clone()), move |listener| async move {
        Some(match listener.as_ref()?.next(keepalive).await {
            None => (Ok(Event::Keepalive {}), listener),
            Some(Next::Output(output)) => (Ok(Event::Data(output)), listener),
            Some(Next::Ending(ending @ Ending { timed_out: false, .. })) => {
                (Ok(Event::End(ending.effective_exit())), None)
            }
            Some(Next::Ending(_)) => (Err(Error::new(Code::DeadlineExceeded, TIMED_OUT)), None),
        })
    });
    let first = [Event::Start { pid }].into_iter().chain(notice).map(Ok);
    let reports = stream::iter(first).chain(rest).map_ok(|event| Report { event });
    let response = outgoing_with(Ok(reports), move || Some(log.of(id)));
    response.map(|body| {
        Body::from_stream(body.into_data_stream().inspect_ok(move |it| listener.note_sent(it.len())))
    })
}

async fn list(State(processes): Shared, _: Unary<Value>) -> Json<Value> {
    let describe = |process: &Arc<Process>| json!({"config": process.config, "pid": process.shown_pid, "tag": process.tag});
    Json(json!({"processes": processes.running().iter().map(describe).collect::<Vec<_>>()}))
}

async fn update(State(processes): Shared, Unary(request): Unary<Update>) -> Result<Json<Empty>> {
    let process = processes.find_running(&request.process)?;
    request.pty.map(|pty| process.resize(pty.size)).transpose()?;
    Ok(Json(Empty {}))
}

async fn send_input(State(processes): Shared, Unary(request): Unary<SendInput>) -> Result<Json<Empty>> {
    let (Input::Stdin(bytes) | Input::Pty(bytes)) = request.input;
    processes.find_running(&request.process)?.write(&bytes.0).await?;
    Ok(Json(Empty {}))
}

async fn stream_input(State(processes): Shared, body: Body) -> Response {
    let mut incoming = Incoming::new(body);
    let mut target = None;
    let forwarded = async {
        while let Some(message) = incoming.next().await? {
            match message {
                StreamInput::Start { process } => target = Some(processes.find_running(&process)?),
                StreamInput::Data { input: Input::Stdin(bytes) | Input::Pty(bytes) } => {
                    let process = target.as_ref().ok_or_else(|| Error::invalid("select a process first"))?;
                    process.write(&bytes.0).await?;
                }
                StreamInput::Keepalive {} => {}
            }
        }
        Ok(stream::iter([Ok(Empty {})]))
    };
    outgoing(forwarded.await)
}

async fn send_signal(State(processes): Shared, Unary(request): Unary<SendSignal>) -> Result<Json<Empty>> {
    processes.find_running(&request.process)?.signal(request.signal);
    Ok(Json(Empty {}))
}

async fn close_stdin(State(processes): Shared, Unary(request): Unary<Select>) -> Result<Json<Empty>> {
    processes.find_running(&request.process)?.close_input().await;
    Ok(Json(Empty {}))
}
