//! The steps of a build that are not commands. The image may have no `cp`, `tar` or `useradd`.

mod copy;
mod gather;
mod mounts;
mod users;

use std::io::{self, BufRead, BufReader};
use std::sync::{Arc, Mutex};

use aenv_guest_protocol::build::{COPY_PATH, DEFAULT_USER, GATHER_PATH, Gather, OPERATION_PATH, Operation};
use aenv_sync::{blocking, lock};
use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::routing::post;
use flate2::bufread::MultiGzDecoder;
use tokio_util::io::{StreamReader, SyncIoBridge};

use self::gather::Selection;
use self::mounts::Mounts;
use crate::account::Accounts;
use crate::agent::Agent;
use crate::error::Context;
use crate::os::create_directories;
use crate::rpc::{Result, Unary, consume};

pub(crate) fn routes(agent: Agent) -> Router<Agent> {
    Router::new()
        .route(OPERATION_PATH, post(operation))
        .route(COPY_PATH, post(copy))
        .route(GATHER_PATH, post(gather))
        .with_state((agent, Arc::default()))
}

type Shared = State<(Agent, Arc<Mutex<Mounts>>)>;

async fn operation(State((agent, mounts)): Shared, Unary(operation): Unary<Operation>) -> Result<()> {
    let disk = agent.disk.path().await?;
    Ok(match operation {
        Operation::MakeDirectory { path, owner } => {
            // A missing account fails the first command, as it does in Docker.
            let owner = owner.and_then(|owner| Accounts::load().find(&owner));
            create_directories(path.as_ref(), owner.map_or((0, 0), |owner| owner.ids()))
        }
        Operation::AddUser { name } => users::add(&name),
        Operation::AddDefaultUser if Accounts::load().find(DEFAULT_USER).is_some() => Ok(()),
        Operation::AddDefaultUser => users::add(DEFAULT_USER),
        Operation::GrowDisk { bytes } => agent.disk.grow(bytes).await.context("grow the disk"),
        Operation::OpenStaging => lock(&mounts).open_staging(&disk),
        Operation::Mount(requests) => requests.iter().try_for_each(|request| {
            lock(&mounts).add(&disk, request).context(format!("mount {}", request.path))
        }),
        Operation::Unmount => blocking(move || lock(&mounts).remove_all(&disk)).await,
        Operation::DropCaches => blocking(move || mounts::drop_caches(&disk)).await,
    }?)
}

async fn copy(body: Body) -> Result<()> {
    let unpack = async |chunks| {
        let mut input = BufReader::with_capacity(128 << 10, SyncIoBridge::new(StreamReader::new(chunks)));
        blocking(move || {
            let mut line = String::new();
            input.read_line(&mut line)?;
            let request = serde_json::from_str(&line).map_err(io::Error::other)?;
            // No name starts with the first byte of gzip's mark.
            Ok(match input.fill_buf()? {
                [0x1F, ..] => copy::unpack(&request, MultiGzDecoder::new(input)),
                _ => copy::unpack(&request, input),
            }?)
        })
        .await
    };
    consume(body, unpack).await
}

async fn gather(Unary(request): Unary<Gather>) -> Result<Body> {
    Ok(Body::from_stream(blocking(move || Selection::of(&request)).await?.pack()))
}
