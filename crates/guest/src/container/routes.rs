//! The host's requests about the container.

use std::ops::Range;
use std::sync::Arc;

use aenv_guest_protocol::archive::{Listing, list};
use aenv_guest_protocol::container::*;
use aenv_guest_protocol::process::Size;
use aenv_sync::blocking;
use axum::body::Body;
use axum::extract::{FromRequest, Query, Request, State};
use axum::http::header::UPGRADE;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};

use super::exec::Execs;
use super::lifecycle::Container;
use super::{archive, cgroup, streams, top, volumes};
use crate::agent::Agent;
use crate::rpc::{Result, Unary, consume};

#[derive(Clone)]
struct Service {
    agent: Agent,
    container: Arc<Container>,
    execs: Arc<Execs>,
}

type Shared = State<Service>;

pub(crate) fn routes(agent: Agent, container: Arc<Container>) -> Router<Agent> {
    Router::new()
        .route(ACT_PATH, post(act))
        .route(STATUS_PATH, post(status))
        .route(ATTACH_PATH, post(attach))
        .route(LOGS_PATH, post(logs))
        .route(EXEC_CREATE_PATH, post(create_exec))
        .route(EXEC_START_PATH, post(start_exec))
        .route(EXEC_STATUS_PATH, post(exec_status))
        .route(EXEC_RESIZE_PATH, post(resize_exec))
        .route(TOP_PATH, post(processes))
        .route(STATS_PATH, post(async |_: Unary<()>| Json(cgroup::stats())))
        .route(STAT_PATH, post(async |Unary(path): Unary<String>| Result::Ok(Json(archive::stat(&path)?))))
        .route(
            PACK_PATH,
            post(async |Unary(path): Unary<String>| Result::Ok(Body::from_stream(archive::pack(&path)?))),
        )
        .route(UNPACK_PATH, post(unpack))
        .route(VOLUME_LIST_PATH, post(list_volume))
        .route(VOLUME_PACK_PATH, post(pack_volume))
        .route(VOLUME_REMOVE_PATH, post(remove_from_volume))
        .route(VOLUME_UNPACK_PATH, post(unpack_volume))
        .route(SCRUB_PATH, post(scrub))
        .with_state(Service { agent, container, execs: Arc::default() })
}

async fn act(State(service): Shared, Unary(action): Unary<Action>) -> Result<Json<Outcome>> {
    // The action goes on if the host hangs up.
    let acting = tokio::spawn(service.container.act(action));
    acting.await.map_err(std::io::Error::other)?.map(Json)
}

async fn status(State(service): Shared, Unary(revision): Unary<u64>) -> Json<Status> {
    Json(service.container.status_after(revision).await)
}

async fn attach(State(service): Shared, mut request: Request) -> Result<Response> {
    let upgrade = hyper::upgrade::on(&mut request);
    let Unary(attach) = Unary::<Attach>::from_request(request, &()).await?;
    let attached = service.container.attach();
    Ok(streams::serve(upgrade, attach, async { attached.await.ok_or_else(String::new) }))
}

async fn logs(State(service): Shared, Unary(request): Unary<Logs>) -> Result<Body> {
    let directory = volumes::container_directory(&service.agent.disk.path().await?, &request.key);
    Ok(Body::from_stream(service.container.log().read(&directory, request)))
}

async fn create_exec(State(service): Shared, Unary((id, exec)): Unary<(String, Exec)>) -> Result<Json<()>> {
    service.container.running()?;
    service.execs.add(id, exec);
    Ok(Json(()))
}

async fn start_exec(State(service): Shared, mut request: Request) -> Result<Response> {
    let upgrade = request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut request));
    let Unary(id) = Unary::<String>::from_request(request, &()).await?;
    let started = service.execs.start(&id, &*service.container.running()?)?;
    let attach = Attach { has_input: true, closes_input: true };
    Ok(match upgrade {
        Some(upgrade) => streams::serve(upgrade, attach, async { started }),
        None => Json(()).into_response(),
    })
}

async fn exec_status(State(service): Shared, Unary(id): Unary<String>) -> Result<Json<ExecStatus>> {
    service.execs.status(&id).map(Json)
}

async fn resize_exec(State(service): Shared, Unary((id, size)): Unary<(String, Size)>) -> Result<Json<()>> {
    service.execs.resize(&id, size).map(Json)
}

async fn processes(State(service): Shared, _: Unary<()>) -> Result<Json<Vec<ProcessInfo>>> {
    let init = service.container.current()?.process.pid();
    blocking(move || Ok(Json(top::list(init)))).await
}

async fn unpack(Query(request): Query<Unpack>, tar: Body) -> Result<Json<()>> {
    Ok(Json(consume(tar, |tar| archive::unpack(tar, request)).await?))
}

async fn list_volume(State(service): Shared, Unary(volume): Unary<Volume>) -> Result<Json<Listing>> {
    let directory = volumes::directory(&service.agent.disk.path().await?, &volume);
    blocking(move || Ok(Json(list(&directory)?))).await
}

async fn pack_volume(State(service): Shared, Unary(files): Unary<VolumeFiles>) -> Result<Body> {
    let directory = volumes::directory(&service.agent.disk.path().await?, &files.volume);
    Ok(Body::from_stream(volumes::pack(directory, files.paths)))
}

async fn remove_from_volume(State(service): Shared, Unary(files): Unary<VolumeFiles>) -> Result<Json<()>> {
    let directory = volumes::directory(&service.agent.disk.path().await?, &files.volume);
    blocking(move || Ok(Json(volumes::remove(&directory, files.paths)?))).await
}

async fn unpack_volume(State(service): Shared, Query(volume): Query<Volume>, tar: Body) -> Result<Json<()>> {
    let directory = volumes::directory(&service.agent.disk.path().await?, &volume);
    Ok(Json(consume(tar, |tar| volumes::unpack(tar, directory)).await?))
}

async fn scrub(State(service): Shared, _: Unary<()>) -> Result<Json<Vec<Range<u64>>>> {
    let disk = service.agent.disk.path().await?;
    blocking(move || volumes::remove_all(&disk)).await?;
    Ok(Json(service.agent.disk.scrub().await?))
}
