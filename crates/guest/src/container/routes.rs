//! The host's requests about containers.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use aenv_guest_protocol::archive::{Listing, list};
use aenv_guest_protocol::container::*;
use aenv_guest_protocol::process::Size;
use aenv_guest_protocol::service::{EXPOSE_PATH, LIST_PATH, UP_PATH};
use aenv_sync::blocking;
use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Query, Request, State};
use axum::http::header::UPGRADE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;

use super::lifecycle::Container;
use super::{archive, stack, streams, top, volumes};
use crate::account::Accounts;
use crate::agent::Agent;
use crate::rpc::{Error, Result, Unary, consume};
use crate::tunnel;

type Shared = State<Agent>;

/// The container that the request's query names.
struct Named(Arc<Container>);

impl FromRequestParts<Agent> for Named {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, agent: &Agent) -> Result<Self> {
        #[derive(Deserialize)]
        struct Selection {
            container: String,
        }
        let Query(Selection { container }) = Query::try_from_uri(&parts.uri).map_err(Error::invalid)?;
        Ok(Self(agent.containers.get(&container)))
    }
}

pub(crate) fn routes() -> Router<Agent> {
    Router::new()
        .route(ACT_PATH, post(act))
        .route(STATUS_PATH, post(statuses))
        .route(ATTACH_PATH, post(attach))
        .route(LOGS_PATH, post(logs))
        .route(EXEC_CREATE_PATH, post(create_exec))
        .route(EXEC_START_PATH, post(start_exec))
        .route(EXEC_STATUS_PATH, post(exec_status))
        .route(EXEC_RESIZE_PATH, post(resize_exec))
        .route(TOP_PATH, post(processes))
        .route(STATS_PATH, post(stats))
        .route(PORT_PATH, post(open_port))
        .route(STAT_PATH, post(stat))
        .route(PACK_PATH, post(pack))
        .route(UNPACK_PATH, post(unpack))
        .route(VOLUME_LIST_PATH, post(list_volume))
        .route(VOLUME_PACK_PATH, post(pack_volume))
        .route(VOLUME_REMOVE_PATH, post(remove_from_volume))
        .route(VOLUME_UNPACK_PATH, post(unpack_volume))
        .route(SCRUB_PATH, post(scrub))
        .route(UP_PATH, post(up))
        .route(LIST_PATH, post(list_services))
        .route(EXPOSE_PATH, post(expose))
}

/// The ID under which the host records the run that an action starts.
#[derive(Deserialize)]
struct Recorded {
    command: Option<String>,
}

async fn act(
    State(agent): Shared,
    Named(container): Named,
    Query(Recorded { command }): Query<Recorded>,
    Unary(action): Unary<Action>,
) -> Result<Json<Outcome>> {
    // The action goes on if the host hangs up.
    let acting = tokio::spawn(async move { agent.containers.act(container, action, command).await });
    acting.await.map_err(io::Error::other)?.map(Json)
}

async fn statuses(State(agent): Shared, Unary(revision): Unary<u64>) -> Json<Statuses> {
    Json(agent.containers.statuses_after(revision).await)
}

async fn attach(Named(container): Named, mut request: Request) -> Result<Response> {
    let upgrade = hyper::upgrade::on(&mut request);
    let Unary(attach) = Unary::<Attach>::from_request(request, &()).await?;
    let attached = container.attach();
    Ok(streams::serve(upgrade, attach, async { attached.await.ok_or_else(String::new) }, || None))
}

async fn logs(Named(container): Named, Unary(request): Unary<Logs>) -> Result<Body> {
    Ok(Body::from_stream(container.read_log(request).await?))
}

async fn create_exec(Named(container): Named, Unary((id, exec)): Unary<(String, Exec)>) -> Result<Json<()>> {
    container.running()?;
    container.execs.add(id, exec);
    Ok(Json(()))
}

async fn start_exec(State(agent): Shared, Named(container): Named, mut request: Request) -> Result<Response> {
    let upgrade = request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut request));
    let Unary(id) = Unary::<String>::from_request(request, &()).await?;
    let started = container.execs.start(&id, &*container.running()?, &agent.results)?;
    let attach = Attach { has_input: true, closes_input: true };
    Ok(match upgrade {
        Some(upgrade) => {
            streams::serve(upgrade, attach, async { started }, move || Some(agent.results.of([id])))
        }
        None => Json(()).into_response(),
    })
}

async fn exec_status(Named(container): Named, Unary(id): Unary<String>) -> Result<Json<ExecStatus>> {
    container.execs.status(&id).map(Json)
}

async fn resize_exec(Named(container): Named, Unary((id, size)): Unary<(String, Size)>) -> Result<Json<()>> {
    container.execs.resize(&id, size).map(Json)
}

async fn processes(Named(container): Named, _: Unary<()>) -> Result<Json<Vec<ProcessInfo>>> {
    let run = container.current()?;
    let accounts = run.files.blocking(|| io::Result::Ok(Accounts::load())).await?;
    blocking(move || Ok(Json(top::list(run.process.pid(), &accounts)))).await
}

async fn stats(Named(container): Named, _: Unary<()>) -> Json<Stats> {
    Json(container.cgroup().stats(container.current().map_or(0, |run| run.process.pid())))
}

async fn open_port(Named(container): Named, request: Request) -> Result<Response> {
    tunnel::open(request, |port| container.connect(port, false)).await
}

async fn stat(Named(container): Named, Unary(path): Unary<String>) -> Result<Json<PathStat>> {
    Ok(Json(container.files()?.enter(|| archive::stat(&path))?))
}

async fn pack(Named(container): Named, Unary(path): Unary<String>) -> Result<Body> {
    Ok(Body::from_stream(archive::pack(container.files()?, &path)?))
}

async fn unpack(Named(container): Named, Query(request): Query<Unpack>, tar: Body) -> Result<Json<()>> {
    let files = container.files()?;
    Ok(Json(consume(tar, |tar| archive::unpack(files, tar, request)).await?))
}

async fn list_volume(State(agent): Shared, Unary(volume): Unary<Volume>) -> Result<Json<Listing>> {
    let directory = volumes::directory(&agent.disk.path().await?, &volume);
    blocking(move || Ok(Json(list(&directory)?))).await
}

async fn pack_volume(State(agent): Shared, Unary(files): Unary<VolumeFiles>) -> Result<Body> {
    let directory = volumes::directory(&agent.disk.path().await?, &files.volume);
    Ok(Body::from_stream(volumes::pack(directory, files.paths)))
}

async fn remove_from_volume(State(agent): Shared, Unary(files): Unary<VolumeFiles>) -> Result<Json<()>> {
    let directory = volumes::directory(&agent.disk.path().await?, &files.volume);
    blocking(move || Ok(Json(volumes::remove(directory, files.paths)?))).await
}

async fn unpack_volume(State(agent): Shared, Query(volume): Query<Volume>, tar: Body) -> Result<Json<()>> {
    let directory = volumes::directory(&agent.disk.path().await?, &volume);
    Ok(Json(consume(tar, |tar| volumes::unpack(tar, directory)).await?))
}

async fn scrub(State(agent): Shared, Unary(key): Unary<Option<String>>) -> Result<Json<Vec<Range<u64>>>> {
    let disk = agent.disk.path().await?;
    blocking(move || volumes::remove_all(&disk, key)).await?;
    Ok(Json(agent.disk.scrub().await?))
}

async fn up(State(agent): Shared, Unary(specs): Unary<Vec<Spec>>) -> Result<Json<()>> {
    stack::up(&agent.containers, specs, &Err).await.map(Json)
}

async fn list_services(State(agent): Shared, _: Unary<()>) -> Result<Json<Vec<Spec>>> {
    Ok(Json(volumes::stored_specs(&agent.disk.path().await?)?))
}

async fn expose(State(agent): Shared, Unary(specs): Unary<Vec<Spec>>) -> Result<Json<()>> {
    Ok(Json(stack::expose(&agent.containers, specs).await?))
}
