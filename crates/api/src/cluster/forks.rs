//! A fork's children start beside their source, whose pages they share, for as long as its node has room.

use std::time::Duration;

use aenv_cluster::{Hop, Need};
use aenv_sandbox::ForkPoint;
use aenv_types::{Project, Sandbox};
use axum::extract::Request;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};

use super::peers::CHILDREN_PATH;
use super::{MAX_DECLINES, Routing};
use crate::Result;

#[derive(Serialize, Deserialize)]
pub(super) struct NewChild {
    pub(super) project: Project,
    pub(super) point: ForkPoint,
    pub(super) timeout: Duration,
}

impl Routing {
    /// How many can start here without a wait.
    pub(crate) fn places(&self) -> usize {
        self.node.places().try_into().unwrap_or(usize::MAX)
    }

    /// Starts a child on another node, unless none will have it.
    pub(crate) async fn spill(
        &self,
        project: &Project,
        point: &ForkPoint,
        timeout: Duration,
    ) -> Option<Result<Sandbox>> {
        self.store.flush(Duration::ZERO).await.ok()?;
        let need = Need { not_on: Some(self.cluster.id().clone()), ..Need::of(&point.captured) };
        let child =
            serde_json::to_vec(&NewChild { project: project.clone(), point: point.clone(), timeout }).ok()?;
        for _ in 0..MAX_DECLINES {
            let node = self.cluster.place(&need)?;
            let request = Request::post(CHILDREN_PATH).header("content-type", "application/json");
            match self.call::<Sandbox>(&node, &Hop::default(), request.body(child.clone().into()).ok()?).await
            {
                Err(error) if error.status() == StatusCode::MISDIRECTED_REQUEST => {}
                outcome => return Some(outcome.map(|child| Sandbox { node: Some(node), ..child })),
            }
        }
        None
    }
}
