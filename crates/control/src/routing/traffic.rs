//! Getting a request to a guest, on whichever node it runs. Once a running sandbox has been found, that takes no query.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use aenv_machine::Agent;
use aenv_sync::lock;
use aenv_types::{NodeId, Sandbox, SandboxId, State};
use axum::extract::Request;
use axum::response::Response;

use super::forward::Reply;
use super::router::{PassedOn, RETRY_TIMEOUT, Route, Router};
use crate::lookups::Lookups;
use crate::{Error, Result, peers};

const MAX_CACHED_OWNERS: usize = 1 << 18;

pub struct Traffic {
    router: Arc<Router>,
    lookups: Arc<Lookups>,
    /// The node that last answered for each sandbox that is not this node's.
    owners: Mutex<HashMap<SandboxId, NodeId>>,
}

/// A port of a guest that runs on this node, and the means to reach it.
pub struct Guest {
    pub sandbox: Sandbox,
    pub agent: Agent,
    pub port: u16,
}

enum Location {
    Local(Box<Sandbox>),
    Remote(NodeId),
}

impl Traffic {
    pub(crate) fn new(router: Arc<Router>, lookups: Arc<Lookups>) -> Self {
        Self { router, lookups, owners: Mutex::default() }
    }

    /// Forwards `request` to the sandbox's node, or wakes the sandbox here and gives the request back. Before any guest
    /// is woken, `intercept` may answer in its place, for example to refuse a wrong token.
    pub async fn deliver(
        &self,
        id: &SandboxId,
        port: u16,
        mut request: Request,
        intercept: impl Fn(&Sandbox, &Request) -> Option<Response>,
    ) -> Result<Reply<(Guest, Request)>> {
        let route = self.router.route(request.extensions(), None);
        loop {
            let error = match self.locate(&route, id).await? {
                Location::Remote(node) => {
                    let outcome = route.send(&node, Some((id.clone(), port)), request).await;
                    let is_owner = matches!(&outcome, Ok(Ok(response))
                        if matches!(response.extensions().get(), Some(PassedOn { by_detour: false })));
                    self.remember(id, is_owner.then_some(&node));
                    match outcome? {
                        Ok(response) => return Ok(Reply::Answered(response)),
                        Err(unsent) => request = *unsent,
                    }
                    Error::unreachable(&node)
                }
                Location::Local(sandbox) => {
                    if let Some(response) = intercept(&sandbox, &request) {
                        return Ok(Reply::Answered(response));
                    }
                    match self.router.sandboxes.agent(id).await {
                        Ok(agent) => {
                            return Ok(Reply::Done((Guest { sandbox: *sandbox, agent, port }, request)));
                        }
                        Err(error) if !error.is_misrouted() => return Err(error.into()),
                        Err(_) if self.router.is_replaced() => {
                            return self.router.to_successor(request).await.map(Reply::Answered);
                        }
                        Err(error) => error.into(),
                    }
                }
            };
            if !route.back_off().await {
                return Err(error);
            }
        }
    }

    async fn locate(&self, route: &Route<'_>, id: &SandboxId) -> Result<Location> {
        let sandboxes = &self.router.sandboxes;
        if let Some(sandbox) = sandboxes.running(id) {
            return Ok(Location::Local(sandbox.into()));
        }
        let Some(cluster) = self.router.cluster() else {
            return Ok(Location::Local(self.lookups.run(sandboxes.get(id)).await??.into()));
        };
        // A forwarded request followed another node's cache, and following ours might send it back there.
        if let Some(node) = lock(&self.owners).get(id).filter(|_| !route.was_forwarded()) {
            return Ok(Location::Remote(node.clone()));
        }
        let sandbox = match sandboxes.get(id).await {
            Err(error @ aenv_sandbox::Error::Unavailable(_)) => {
                let node = tokio::time::timeout(RETRY_TIMEOUT, peers::find_running(cluster, id)).await;
                return node.ok().flatten().map(Location::Remote).ok_or(error.into());
            }
            outcome => outcome?,
        };
        let may_wake =
            !matches!(sandbox.state, State::Paused { .. }) || sandbox.settings.auto_resume.is_some();
        let node = route.node_for(&sandbox, may_wake).await;
        Ok(node.map_or_else(|| Location::Local(sandbox.into()), Location::Remote))
    }

    fn remember(&self, sandbox: &SandboxId, owner: Option<&NodeId>) {
        let mut owners = lock(&self.owners);
        if owners.len() >= MAX_CACHED_OWNERS {
            owners.clear();
        }
        match owner {
            Some(owner) => owners.insert(sandbox.clone(), owner.clone()),
            None => owners.remove(sandbox),
        };
    }
}
