//! All of a node's sandboxes, whichever their project, and the tasks that own them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Catalog, Sandbox, State};
use aenv_store::Id;
use aenv_template::Templates;
use jiff::Timestamp;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::actor::{Actor, Context};
use crate::lifecycle::Request;
use crate::limits::MOST_WAITING;
use crate::orders::{Inbox, Inboxes, Order, Outcome};
use crate::{Agent, Error, Node, Result, lock};

/// How long a paused sandbox may outlast its retention.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(2);
const RELEASE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Sandboxes {
    pub(crate) context: Arc<Context>,
    pub(crate) actors: TaskTracker,
}

impl Sandboxes {
    /// Adopts the sandboxes that still run, records as lost those whose VM is gone, and ends VMs that belong to none.
    pub async fn open(
        node: Arc<Node>,
        catalog: Catalog,
        templates: Templates,
        keep_ended: Duration,
    ) -> Result<Self> {
        let context = Arc::new(Context {
            node,
            catalog,
            templates,
            inboxes: Default::default(),
            endings: Default::default(),
        });
        let (Context { node, catalog, .. }, mut machines) = (&*context, Vec::new());
        for sandbox in catalog.own_sandboxes().await? {
            if !matches!(sandbox.state, State::Running { .. }) {
                continue;
            }
            match node.adopt(&sandbox).await? {
                Some(machine) => machines.push((sandbox, machine)),
                None => {
                    context.record_loss(&sandbox, "its VM or its volumes ended while no server ran").await?
                }
            }
        }
        let adopted: HashSet<Id> = machines.iter().map(|(sandbox, _)| sandbox.id.clone()).collect();
        node.sweep(|id| adopted.contains(id)).await?;

        let sandboxes = Self { context, actors: TaskTracker::new() };
        for (sandbox, machine) in machines {
            let id = sandbox.id.clone();
            // Not awaited: one guest that never answers must not hold up the server.
            drop(sandboxes.post(
                &mut lock(&sandboxes.context.inboxes),
                &id,
                Order::Adopt(Box::new((sandbox, machine))),
            ));
        }
        tokio::spawn(sandboxes.clone().expire(keep_ended));
        tokio::spawn(sandboxes.clone().watch_volumes());
        tokio::spawn(sandboxes.clone().relieve_pressure());
        tokio::spawn(sandboxes.clone().watch_idleness());
        tokio::spawn(sandboxes.context.node.clone().keep_spares());
        Ok(sandboxes)
    }

    /// Of one that runs here, this asks the catalog nothing.
    pub async fn get(&self, id: &Id) -> Result<Sandbox> {
        if let Some(sandbox) = self.running(id) {
            return Ok(sandbox);
        }
        match self.context.catalog.sandbox(id).await? {
            Some(sandbox) => Ok(sandbox),
            None => Err(self.context.missing(id).await),
        }
    }

    /// If it runs on this node.
    pub fn running(&self, id: &Id) -> Option<Sandbox> {
        lock(&self.context.inboxes).by_id.get(id)?.running.clone()
    }

    /// The ID of the sandbox whose access token `fits`.
    pub async fn find_by_token(&self, fits: impl Fn(&str) -> bool) -> Result<Option<String>> {
        let running =
            |inbox: &Inbox| inbox.running.as_ref().map(|it| (it.id.to_string(), it.access_token.clone()));
        let near: Vec<_> = lock(&self.context.inboxes).by_id.values().filter_map(running).collect();
        if let Some((id, _)) = near.into_iter().find(|(_, token)| fits(token)) {
            return Ok(Some(id));
        }
        Ok(self
            .context
            .catalog
            .access_tokens()
            .await?
            .into_iter()
            .find(|(_, token)| fits(token))
            .map(|(id, _)| id))
    }

    /// Waits for any transition under way.
    pub async fn agent(&self, id: &Id) -> Result<Agent> {
        self.apply(id, Request::Traffic).await?.agent.ok_or_else(|| Error::NotFound(id.to_string()))
    }

    /// Parks every running sandbox. Any that cannot be captured is left running, and named in the error.
    pub async fn shut_down(&self) -> anyhow::Result<()> {
        let mut failures = Vec::new();
        for (reply, id) in self.close_with(|| Order::Apply(Request::Shutdown)) {
            if let Ok(Err(error @ (Error::Failed(_) | Error::Unavailable(_)))) = reply.await {
                failures.push(format!("{id} ({error})"));
            }
        }
        if !self.context.catalog.is_shared() {
            self.park_sleepers().await;
        } else if self.context.node.store.flush(RELEASE_PATIENCE).await.is_ok() {
            // Each task lets go of its sandbox once that is in the store.
            self.actors.close();
            let _ = tokio::time::timeout(RELEASE_PATIENCE, self.actors.wait()).await;
        }
        self.leave().await;
        anyhow::ensure!(
            failures.is_empty(),
            "these sandboxes could not be paused and still run: {}",
            failures.join(", ")
        );
        Ok(())
    }

    /// One that this fails for sleeps on.
    async fn park_sleepers(&self) {
        for sandbox in self.context.catalog.own_sandboxes().await.unwrap_or_default() {
            if matches!(sandbox.state, State::Asleep { .. }) {
                let reply =
                    self.post(&mut lock(&self.context.inboxes), &sandbox.id, Order::Apply(Request::Park));
                let _ = reply.await;
            }
        }
    }

    /// Finishes the transitions under way, and leaves every VM as it is for the next server.
    pub async fn leave(&self) {
        self.close_with(|| Order::Leave);
        self.actors.close();
        self.actors.wait().await;
        self.context.node.drop_spares().await;
        self.context.node.blanks.close().await;
    }

    /// Refuses callers from now on, and gives every task an order.
    fn close_with(&self, order: impl Fn() -> Order) -> Vec<(oneshot::Receiver<Result<Outcome>>, Id)> {
        let mut inboxes = lock(&self.context.inboxes);
        inboxes.closed = true;
        let ids: Vec<Id> = inboxes.by_id.keys().cloned().collect();
        ids.into_iter().map(|id| (self.post(&mut inboxes, &id, order()), id)).collect()
    }

    /// Paused, sleeping and ended sandboxes have no task to watch their time.
    async fn expire(self, keep_ended: Duration) {
        while !lock(&self.context.inboxes).closed {
            for sandbox in self.context.catalog.due_sandboxes(Timestamp::now()).await.unwrap_or_default() {
                // A failure is met again in the next round.
                let _ = self.apply(&sandbox.id, Request::Tick).await;
            }
            let _ = self.context.catalog.forget_endings(Timestamp::now() - keep_ended).await;
            tokio::time::sleep(EXPIRY_INTERVAL).await;
        }
    }

    pub(crate) async fn apply(&self, id: &Id, request: Request) -> Result<Outcome> {
        self.order(id, Order::Apply(request)).await
    }

    pub(crate) async fn order(&self, id: &Id, order: Order) -> Result<Outcome> {
        let (reply, doom) = {
            let mut inboxes = lock(&self.context.inboxes);
            if inboxes.closed {
                return Err(Error::Closing);
            }
            let waiting = inboxes
                .by_id
                .get(id)
                .map_or(0, |Inbox { sender, .. }| sender.max_capacity() - sender.capacity());
            if waiting >= MOST_WAITING && !order.is_kill() {
                return Err(Error::Busy(id.clone()));
            }
            (self.post(&mut inboxes, id, order), inboxes.by_id[id].doom.clone())
        };
        reply.await.map_err(|_| match doom.is_cancelled() {
            true => Error::Interrupted(id.clone()),
            false => anyhow::anyhow!("the task of sandbox {id} crashed: see the server's log").into(),
        })?
    }

    fn post(&self, inboxes: &mut Inboxes, id: &Id, order: Order) -> oneshot::Receiver<Result<Outcome>> {
        let inbox = inboxes.by_id.entry(id.clone()).or_insert_with(|| {
            // Bounded only so that it tells its length: a kill or a shutdown always gets in.
            let (sender, inbox) = mpsc::channel(Semaphore::MAX_PERMITS);
            let doom = CancellationToken::new();
            self.actors.spawn(Actor::new(self.context.clone(), id.clone()).run(inbox, doom.clone()));
            Inbox { sender, doom, running: None }
        });
        if order.is_kill() {
            inbox.doom.cancel();
        }
        let (reply, outcome) = oneshot::channel();
        let _ = inbox.sender.try_send((order, reply));
        outcome
    }
}
