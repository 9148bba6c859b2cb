//! The steps of a build that are not commands. The image may have no `cp`, `tar` or `useradd`.

mod copy;
mod gather;
mod users;

use std::io::{self, BufRead, BufReader};

use aenv_guest_protocol::archive;
use aenv_guest_protocol::build::{COPY_PATH, GATHER_PATH, OPERATION_PATH, Operation};
use aenv_sync::blocking;
use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::routing::post;
use flate2::bufread::MultiGzDecoder;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::account::Accounts;
use crate::agent::Agent;
use crate::error::Context;
use crate::export;
use crate::os::create_directories;
use crate::rpc::{Result, Unary, consume};

pub(crate) fn routes() -> Router<Agent> {
    Router::new()
        .route(OPERATION_PATH, post(operation))
        .route(COPY_PATH, post(copy))
        .route(GATHER_PATH, post(gather))
}

async fn operation(State(agent): State<Agent>, Unary(operation): Unary<Operation>) -> Result<()> {
    Ok(match operation {
        Operation::MakeDirectory { path, owner } => {
            // A missing account fails the first command, as it does in Docker.
            let owner = owner.and_then(|owner| Accounts::load().find(&owner));
            create_directories(path.as_ref(), owner.map_or((0, 0), |owner| owner.ids()))
        }
        Operation::AddUser { name } => users::add(&name),
        Operation::GrowDisk { bytes } => agent.disk.grow(bytes).await.context("grow the disk"),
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

async fn gather(Unary(patterns): Unary<Vec<String>>) -> Result<Body> {
    let sources = blocking(move || gather::matches(&patterns)).await?;
    Ok(Body::from_stream(archive::stream_with(sources, export::add_extras)))
}
