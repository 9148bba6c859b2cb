//! Removing many containers, each on its own node.

use aenv_api_types::docker::PREFIX;
use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::lookup::long_id;
use super::record::Container;
use super::removal::remove;
use crate::{Error, ProjectControl, Reply, Result, Target, dispatch};

const AT_ONCE: usize = 32;

/// Returns the IDs of those that were removed. One that has started meanwhile stays.
pub async fn prune(project: &ProjectControl, stopped: Vec<Container>) -> Result<Vec<String>> {
    let removals = stream::iter(stopped).map(|container| remove_anywhere(project, long_id(container.id())));
    let removed: Vec<_> = removals.buffered(AT_ONCE).try_collect().await?;
    Ok(removed.into_iter().flatten().collect())
}

async fn remove_anywhere(project: &ProjectControl, id: String) -> Result<Option<String>> {
    let call = Request::delete(format!("{PREFIX}/containers/{id}"))
        .body(Default::default())
        .map_err(Error::internal)?;
    let target = Target::Container { name: id.clone(), may_wake: false };
    let (head, body) = match dispatch(project, &target, &call, || remove(project, &id, false)).await {
        Ok(Reply::Done(())) => return Ok(Some(id)),
        Ok(Reply::Answered(response)) => response.into_parts(),
        Err(Error::NotFound(_) | Error::Conflict(_)) => return Ok(None),
        Err(error) => return Err(error),
    };
    match head.status {
        StatusCode::NO_CONTENT => Ok(Some(id)),
        StatusCode::NOT_FOUND | StatusCode::CONFLICT => Ok(None),
        status => Err(Error::remote(
            status,
            &axum::body::to_bytes(body, usize::MAX).await.map_err(Error::unavailable)?,
        )),
    }
}
