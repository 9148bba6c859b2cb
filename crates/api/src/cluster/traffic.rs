//! Finding the node for a request to a guest. Once a sandbox runs and has been found, that takes no query.

use aenv_cluster::Hop;
use aenv_types::{Id, Sandbox, State};
use axum::extract::Request;
use axum::response::Response;
use futures_util::future::select_ok;

use super::peers::SANDBOXES_PATH;
use super::{Journey, PassedOn, Routing, unreachable};
use crate::Result;

const MAX_REMEMBERED: usize = 1 << 18;

pub(crate) enum Found {
    Here(Box<Sandbox>),
    At(Id),
}

impl Journey<'_> {
    pub(crate) async fn find(&self, id: &Id) -> aenv_sandbox::Result<Found> {
        let routing = self.routing;
        if let Some(sandbox) = routing.sandboxes.running(id) {
            return Ok(Found::Here(sandbox.into()));
        }
        // Another node's memory has led here, and ours may lead back.
        if let Some(node) = routing.owners().get(id).filter(|_| self.hop.count == 0) {
            return Ok(Found::At(node.clone()));
        }
        let sandbox = match routing.sandboxes.get(id).await {
            Err(error @ aenv_sandbox::Error::Unavailable(_)) => {
                return routing.ask_around(id).await.map(Found::At).ok_or(error);
            }
            outcome => outcome?,
        };
        let may_wake_it =
            !matches!(sandbox.state, State::Paused { .. }) || sandbox.settings.auto_resume.is_some();
        Ok(self.owner_of(&sandbox, may_wake_it).await.map_or_else(|| Found::Here(sandbox.into()), Found::At))
    }

    /// Gives the request back, after a wait, if the sandbox should be looked for again.
    pub(crate) async fn pass_to_guest(
        &self,
        node: Id,
        (id, port): (&Id, u16),
        request: Request,
    ) -> Result<std::result::Result<Response, Box<Request>>> {
        let hop = Hop { guest: Some((id.clone(), port)), ..Hop::default() };
        let outcome = self.pass_on(&node, hop, request).await;
        let is_direct = |response: &Response| {
            matches!(response.extensions().get(), Some(PassedOn { by_a_detour: false }))
        };
        self.routing
            .remember(id, matches!(&outcome, Ok(Ok(response)) if is_direct(response)).then_some(&node));
        match outcome? {
            Err(_) if !self.wait().await => Err(unreachable(&node)),
            outcome => Ok(outcome),
        }
    }
}

impl Routing {
    /// While the catalog does not answer.
    async fn ask_around(&self, id: &Id) -> Option<Id> {
        let target = &format!("{SANDBOXES_PATH}/{id}");
        let ask =
            |node: Id| Box::pin(async move { self.cluster.get(&node, target).await.map(|_| node).ok_or(()) });
        let asking = select_ok(
            self.cluster.members().into_iter().map(|it| it.id).chain([self.cluster.id().clone()]).map(ask),
        );
        let (node, _) = tokio::time::timeout(super::TIMEOUT, asking).await.ok()?.ok()?;
        Some(node)
    }

    fn remember(&self, sandbox: &Id, owner: Option<&Id>) {
        let mut owners = self.owners();
        if owners.len() >= MAX_REMEMBERED {
            owners.clear();
        }
        match owner {
            Some(owner) => owners.insert(sandbox.clone(), owner.clone()),
            None => owners.remove(sandbox),
        };
    }

    fn owners(&self) -> std::sync::MutexGuard<'_, std::collections::HashMap<Id, Id>> {
        self.owners.lock().expect("no holder panics")
    }
}
