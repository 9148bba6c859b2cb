//! Moving sandboxes away from this node: capture here, restore there.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aenv_cluster::{Hop, Member, Need};
use aenv_sandbox::Error::{Elsewhere, Ended, Interrupted, NotFound};
use aenv_types::{Id, Sandbox, State};
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

use super::peers::{ROOM_PATH, SANDBOXES_PATH};
use super::{MAX_DECLINES, Routing, UPLOAD_TIMEOUT};
use crate::{Error, Result};

/// Each stands still until it is uploaded, so more at once only make each wait longer.
const MOVES_AT_ONCE: usize = 4;
/// For the starts that were under way when a drain began.
const START_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Default, Serialize, ToSchema)]
pub(crate) struct Drained {
    moved: usize,
    /// Why, by the ID of each sandbox that did not move.
    failed: BTreeMap<String, String>,
}

impl Routing {
    /// By its ID, the start of that, or its name. `self` is this one.
    pub(crate) async fn find_node(&self, name: &str) -> Result<Member> {
        self.cluster.read_peers().await?;
        let wanted = name.trim().to_ascii_lowercase();
        let wanted = if wanted == "self" { self.cluster.id().as_str() } else { &wanted };
        let (mut found, others): (Vec<_>, Vec<_>) = self
            .cluster
            .members()
            .into_iter()
            .partition(|node| node.report.profile.name.eq_ignore_ascii_case(wanted));
        if found.is_empty() && !wanted.is_empty() {
            found.extend(others.into_iter().filter(|node| node.id.as_str().starts_with(wanted)));
        }
        match (found.pop(), found.is_empty()) {
            (Some(node), true) => Ok(node),
            (Some(_), false) => {
                Err(Error::invalid(format!("{name:?} fits several nodes: give the whole ID")))
            }
            (None, _) => Err(Error::new(
                StatusCode::NOT_FOUND,
                format!("node {name:?} was not found: see `aenv node list`"),
            )),
        }
    }

    pub(crate) async fn move_to(&self, id: &Id, target: &Member) -> Result<()> {
        let (sandbox, profile) = (self.sandboxes.get(id).await?, &target.report.profile);
        let refuse = |why: String| Err(Error::new(StatusCode::CONFLICT, why));
        if matches!(sandbox.state, State::Paused { .. }) {
            return refuse(format!("sandbox {id} is paused, and will resume on any node: resume it first"));
        }
        if target.id == *self.cluster.id() {
            return Ok(self.sandboxes.wake(id).await?);
        }
        if let Some(own) =
            self.need_to_move(&sandbox).await.platform.filter(|own| !profile.platform.can_restore(own))
        {
            return refuse(format!(
                "its memory is of {own}, and {} runs {}: choose another node",
                profile.name,
                profile.platform.compared_to(&own)
            ));
        }
        if self.cluster.get(&target.id, ROOM_PATH).await.is_none() {
            return refuse(format!(
                "{} is full, draining or out of reach: choose another node",
                profile.name
            ));
        }
        self.sandboxes.migrate(id, &target.id).await?;
        self.wake_at(id, &target.id).await
    }

    pub(crate) async fn set_draining(&self, is_draining: bool) -> Result<()> {
        self.node.set_draining(is_draining);
        Ok(self.cluster.announce().await?)
    }

    /// If nothing has failed, this node then has nothing that the others lack.
    pub(crate) async fn drain(&self) -> Result<Drained> {
        self.set_draining(true).await?;
        let (mut drained, began) = (Drained::default(), Instant::now());
        loop {
            let mut running = self.sandboxes.running_here();
            running.retain(|id| !drained.failed.contains_key(id.as_str()));
            if running.is_empty() {
                self.store.flush(UPLOAD_TIMEOUT).await.map_err(Error::unavailable)?;
                if self.sandboxes.is_empty() || !drained.failed.is_empty() || began.elapsed() > START_TIMEOUT
                {
                    self.node.drop_spares().await;
                    return Ok(drained);
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            let moves = stream::iter(running).map(|id| async move { (self.move_away(&id).await, id) });
            for (outcome, id) in moves.buffer_unordered(MOVES_AT_ONCE).collect::<Vec<_>>().await {
                match outcome {
                    Ok(has_moved) => drained.moved += usize::from(has_moved),
                    Err(error) => _ = drained.failed.insert(id.to_string(), error.into_message()),
                }
            }
        }
    }

    /// Says whether it was still there to move.
    async fn move_away(&self, id: &Id) -> Result<bool> {
        let Some(sandbox) = self.sandboxes.running(id) else { return Ok(false) };
        let need = Need { not_on: Some(self.cluster.id().clone()), ..self.need_to_move(&sandbox).await };
        for target in std::iter::from_fn(|| self.cluster.place(&need)).take(MAX_DECLINES.into()) {
            if self.cluster.get(&target, ROOM_PATH).await.is_some() {
                return match self.sandboxes.migrate(id, &target).await {
                    Err(NotFound(_) | Ended(..) | Interrupted(_) | Elsewhere(_)) => Ok(false),
                    Err(error) => Err(error.into()),
                    Ok(()) => self.wake_at(id, &target).await.map(|()| true),
                };
            }
        }
        Err(Error::unavailable(format!("no other node that runs {} has room: add one", self.node.platform())))
    }

    async fn need_to_move(&self, sandbox: &Sandbox) -> Need {
        let mut need = self.need_for(&sandbox.snapshot).await;
        if matches!(sandbox.state, State::Running { .. }) {
            need.platform = Some(self.node.platform().clone());
        }
        need
    }

    async fn wake_at(&self, id: &Id, target: &Id) -> Result<()> {
        let request =
            Request::post(format!("{SANDBOXES_PATH}/{id}")).body(Body::empty()).map_err(Error::internal)?;
        self.call(target, &Hop::default(), request).await.map_err(|error| {
            let cause = error.into_message();
            Error::unavailable(format!(
                "sandbox {id} is stored, and sleeps until its next call: it did not wake: {cause}"
            ))
        })
    }
}
