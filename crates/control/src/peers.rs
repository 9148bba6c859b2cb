//! The requests that a node makes of another on its own behalf. Nodes of two versions meet during an upgrade, so
//! these paths and bodies must stay compatible.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_build::UploadPeers;
use aenv_catalog::Catalog;
pub use aenv_cluster::LAYERS_PATH;
use aenv_cluster::{Cluster, Hop, Undelivered};
use aenv_sandbox::ForkPoint;
use aenv_types::{Id, NodeId, Project, Sandbox, SandboxId};
use async_trait::async_trait;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use futures_util::future::{join_all, select_ok};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub const CHILDREN_PATH: &str = "/aenv/peer/children";
pub const ROOM_PATH: &str = "/aenv/peer/room";
pub const SANDBOXES_PATH: &str = "/aenv/peer/sandboxes";
pub const SECRETS_PATH: &str = "/aenv/peer/secrets";
pub const UPLOADS_PATH: &str = "/aenv/peer/uploads";

/// A child of a fork, for which its parent's node has no room.
#[derive(Serialize, Deserialize)]
pub struct NewChild {
    pub project: Project,
    pub point: ForkPoint,
    pub timeout: Duration,
}

pub(crate) async fn start_child(cluster: &Cluster, node: &NodeId, child: &NewChild) -> Result<Sandbox> {
    let body = serde_json::to_vec(child).map_err(Error::internal)?;
    let request = Request::post(CHILDREN_PATH).header("content-type", "application/json").body(body.into());
    call(cluster, node, &Hop::default(), request.map_err(Error::internal)?).await
}

pub(crate) async fn has_room(cluster: &Cluster, node: &NodeId) -> bool {
    cluster.get(node, ROOM_PATH).await.is_some()
}

pub(crate) async fn wake(cluster: &Cluster, node: &NodeId, id: &SandboxId) -> Result<()> {
    let request = Request::post(format!("{SANDBOXES_PATH}/{id}")).body(Body::empty());
    call(cluster, node, &Hop::default(), request.map_err(Error::internal)?).await
}

/// Has every other node that answers read the secrets that have changed.
pub(crate) async fn refresh_secrets(cluster: Option<&Cluster>) {
    let Some(cluster) = cluster else { return };
    let others =
        Vec::from_iter(cluster.members().into_iter().filter(|it| !it.is_silent && it.id != *cluster.id()));
    join_all(others.iter().map(|member| cluster.get(&member.id, SECRETS_PATH))).await;
}

/// Asks every node whether it runs the sandbox. This works while the catalog is down.
pub(crate) async fn find_running(cluster: &Cluster, id: &SandboxId) -> Option<NodeId> {
    let path = &format!("{SANDBOXES_PATH}/{id}");
    let ask = |node: NodeId| Box::pin(async move { cluster.get(&node, path).await.map(|_| node).ok_or(()) });
    let nodes = cluster.members().into_iter().map(|member| member.id).chain([cluster.id().clone()]);
    select_ok(nodes.map(ask)).await.ok().map(|(node, _)| node)
}

/// Sends a request whose reply is JSON.
pub(crate) async fn call<T: DeserializeOwned>(
    cluster: &Cluster,
    node: &NodeId,
    hop: &Hop,
    request: Request,
) -> Result<T> {
    let (head, body) = match cluster.send(node, hop, request).await {
        Ok(response) => response.into_parts(),
        Err(Undelivered::Unsent) => return Err(Error::Declined(Error::unreachable(node).to_string())),
        Err(Undelivered::Unanswered(cause)) => return Err(Error::unanswered(node, &cause)),
    };
    let body = axum::body::to_bytes(body, usize::MAX).await;
    let body = body.map_err(|error| Error::unanswered(node, &error.to_string()))?;
    if !head.status.is_success() {
        return Err(Error::remote(head.status, &body));
    }
    serde_json::from_slice(&body).map_err(Error::internal)
}

/// Builds' uploads in a cluster. Each stays on the node that received it, and the catalog names that node.
pub struct ClusterUploads {
    pub cluster: Arc<Cluster>,
    pub catalog: Catalog,
}

impl ClusterUploads {
    /// The other nodes that answer, in an order that all nodes agree on.
    fn others(&self) -> Vec<NodeId> {
        let answering = self.cluster.members().into_iter().filter(|member| !member.is_silent);
        let mut nodes: Vec<_> =
            answering.map(|member| member.id).filter(|id| id != self.cluster.id()).collect();
        nodes.sort();
        nodes
    }
}

#[async_trait]
impl UploadPeers for ClusterUploads {
    async fn announce(&self, name: &Id, lifetime: Duration) -> aenv_build::Result<()> {
        Ok(self.catalog.hold_upload(name, lifetime).await?)
    }

    async fn read(&self, name: &Id) -> aenv_build::Result<Option<BoxStream<'static, io::Result<Bytes>>>> {
        let Some(holder) = self.catalog.holder_of_upload(name).await? else { return Ok(None) };
        // The catalog names only the node that used the upload last. If that one has died, another may have a copy.
        let mut nodes = self.others();
        nodes.retain(|node| *node != holder);
        nodes.splice(0..0, Some(holder).filter(|holder| holder != self.cluster.id()));
        for node in nodes {
            if let Some(body) = self.cluster.get(&node, &format!("{UPLOADS_PATH}/{name}")).await {
                return Ok(Some(body.into_data_stream().map_err(io::Error::other).boxed()));
            }
        }
        Ok(None)
    }

    async fn replicate(&self, name: &Id, project: &Project) {
        for node in self.others() {
            if self.cluster.get(&node, &format!("{UPLOADS_PATH}/{name}/copy/{project}")).await.is_some() {
                return;
            }
        }
    }
}
