//! A node's sandboxes as a cluster sees them: which are its own, and how they get to another.

use std::collections::HashMap;
use std::time::Duration;

use aenv_sync::lock;
use aenv_types::{Id, State};
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use crate::lifecycle::Request;
use crate::orders::Order;
use crate::{Result, Sandboxes};

const AT_ONCE: usize = 16;
/// A sandbox that is stuck gets to the order later, and must not hold up the others.
const TURN_TIMEOUT: Duration = Duration::from_secs(5);

impl Sandboxes {
    /// Ends the VMs of those that this node has lost, and sees to those that it has inherited.
    pub async fn reconcile(&self) -> Result<()> {
        let rows = self.context.catalog.own_sandboxes().await?;
        let mut running: HashMap<Id, State> = {
            let inboxes = lock(&self.context.inboxes);
            inboxes.values().flat_map(|inbox| &inbox.running).map(|it| (it.id.clone(), it.state)).collect()
        };
        let differing = rows.into_iter().filter(|row| running.remove(&row.id) != Some(row.state));
        let mut doubtful: Vec<_> = differing.map(|row| row.id).collect();
        doubtful.extend(running.into_keys());

        let settle = async |id: Id| match timeout(TURN_TIMEOUT, self.order(&id, Order::Reconcile)).await {
            Ok(Err(error)) if error.is_failure() => Err(error),
            _ => Ok(()),
        };
        stream::iter(doubtful)
            .map(settle)
            .buffer_unordered(AT_ONCE)
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .collect()
    }

    /// Those that have a VM here, or soon will.
    pub fn running_here(&self) -> Vec<Id> {
        let inboxes = lock(&self.context.inboxes);
        inboxes.iter().filter(|(_, inbox)| inbox.running.is_some()).map(|(id, _)| id.clone()).collect()
    }

    /// Whether none has a task here: none runs or starts, and none waits for its upload.
    pub fn is_empty(&self) -> bool {
        lock(&self.context.inboxes).is_empty()
    }

    /// Stores it with its memory, and makes it `target`'s, where it sleeps until [`Self::wake`] or any call.
    pub async fn migrate(&self, id: &Id, target: &Id) -> Result<()> {
        self.order(id, Order::HandOver(target.clone())).await.map(drop)
    }

    /// Unless its user has paused it.
    pub async fn wake(&self, id: &Id) -> Result<()> {
        self.apply(id, Request::Unpark).await.map(drop)
    }
}
