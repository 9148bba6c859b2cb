//! Whole trees, in and out, for `aenv upload` and `aenv download`.

use std::ffi::OsStr;

use aenv_guest_protocol::archive::{self, Unpacker};
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::transfer::{Reply, consume};
use super::{blocking, create_directories};

use crate::account::Caller;
use crate::server::Shared;

#[derive(Deserialize)]
pub(super) struct Target {
    path: String,
    name: Option<String>,
    username: Option<String>,
}

pub(super) async fn download(State(agent): Shared, Query(target): Query<Target>) -> Reply {
    let path = Caller::named(target.username.as_deref(), &agent.identity())?.resolve(&target.path);

    Ok(Body::from_stream(archive::stream(archive::resolve(&path)?)).into_response())
}

pub(super) async fn upload(State(agent): Shared, Query(target): Query<Target>, body: Body) -> Reply {
    let unpack = async |chunks| {
        let caller = Caller::named(target.username.as_deref(), &agent.identity())?;
        let input = SyncIoBridge::new(StreamReader::new(chunks));
        blocking(move || {
            let (destination, owner) = (caller.resolve(&target.path), &caller.account);
            let parent = destination.parent().filter(|_| !target.path.ends_with('/'));
            create_directories(parent.unwrap_or(&destination), owner.ids())?;
            let root = archive::landing(&destination, target.name.as_deref().map(OsStr::new));
            Ok(Unpacker::for_owner(root, owner.uid, owner.gid).unpack(input)?)
        })
        .await
    };
    consume(body, unpack).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
