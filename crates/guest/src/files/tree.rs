//! Copies whole directory trees, for `aenv upload` and `aenv download`.

use std::ffi::OsStr;

use aenv_guest_protocol::archive::{self, Unpacker};
use aenv_sync::blocking;
use axum::Router;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::get;
use serde::Deserialize;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::transfer::Reply;
use crate::caller::Callers;
use crate::os::create_directories;
use crate::rpc::{Result, consume};

pub(super) fn routes(callers: Callers) -> Router {
    Router::new().route(archive::PATH, get(download).put(upload)).with_state(callers)
}

#[derive(Deserialize)]
struct Target {
    path: String,
    name: Option<String>,
    username: Option<String>,
}

async fn download(State(callers): State<Callers>, Query(target): Query<Target>) -> Reply {
    let path = callers.named(target.username.as_deref())?.resolve(&target.path);
    Ok(Body::from_stream(archive::stream(archive::resolve(&path)?)).into_response())
}

async fn upload(State(callers): State<Callers>, Query(target): Query<Target>, body: Body) -> Reply {
    let unpack = async |chunks| {
        let caller = callers.named(target.username.as_deref())?;
        let input = SyncIoBridge::new(StreamReader::new(chunks));
        blocking(move || {
            let destination = caller.resolve(&target.path);
            let owner = &caller.account;
            let parent = destination.parent().filter(|_| !target.path.ends_with('/'));
            create_directories(parent.unwrap_or(&destination), owner.ids())?;
            let root = archive::target_path(&destination, target.name.as_deref().map(OsStr::new));
            Result::Ok(Unpacker::for_owner(root, owner.uid, owner.gid).unpack(input)?)
        })
        .await
    };
    consume(body, unpack).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
