//! All of a node's sandboxes, whichever their project, and the tasks that own them.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_sync::lock;
use aenv_template::Templates;
use aenv_types::{Id, Sandbox, State};
use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::actor::{self, Context};
use crate::lifecycle::Request;
use crate::limits::MAX_WAITING;
use crate::orders::{Inbox, Inboxes, Order, Outcome};
use crate::{Agent, Error, Node, Result};

/// How long a paused sandbox may outlast its retention.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(2);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// One sweep in this many also asks the volume server what it has.
const THOROUGH_SWEEPS: u32 = 10;
const WAKE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Sandboxes {
    pub(crate) context: Arc<Context>,
    pub(crate) actors: TaskTracker,
}

impl Sandboxes {
    /// In the background, this adopts the sandboxes that still run, records as lost those whose VM is gone, and ends VMs
    /// that belong to none. So no sandbox can keep the server from starting.
    pub fn open(node: Arc<Node>, catalog: Catalog, templates: Templates, keep_ended: Duration) -> Self {
        let (inboxes, endings, closing, retired) = Default::default();
        let context = Arc::new(Context { node, catalog, templates, inboxes, endings, closing, retired });
        let sandboxes = Self { context, actors: TaskTracker::new() };
        let closing = &sandboxes.context.closing;
        for watch in [
            sandboxes.clone().recover_running().boxed(),
            sandboxes.clone().keep_sweeping().boxed(),
            sandboxes.clone().expire(keep_ended).boxed(),
            sandboxes.clone().watch_volumes().boxed(),
            sandboxes.clone().relieve_pressure().boxed(),
            sandboxes.clone().watch_idleness().boxed(),
            sandboxes.context.node.clone().keep_trimming_blanks().boxed(),
        ] {
            tokio::spawn(closing.clone().run_until_cancelled_owned(watch));
        }
        sandboxes.actors.spawn(sandboxes.context.node.clone().keep_spares(closing.clone()));
        sandboxes
    }

    /// See [`Self::retire`].
    pub fn is_retired(&self) -> bool {
        self.context.retired.is_cancelled()
    }

    pub fn is_closing(&self) -> bool {
        self.context.closing.is_cancelled()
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
        lock(&self.context.inboxes).get(id)?.running.clone()
    }

    /// Waits for any transition under way. To its user a sleeping sandbox runs, so this also waits for whatever it needs
    /// to wake.
    pub async fn agent(&self, id: &Id) -> Result<Agent> {
        loop {
            match self.apply(id, Request::Traffic).await {
                Err(Error::Full | Error::StoreAway(_)) => sleep(WAKE_RETRY_INTERVAL).await,
                outcome => return outcome?.agent.ok_or_else(|| Error::NotFound(id.to_string())),
            }
        }
    }

    /// Parks every running sandbox. Any that cannot be captured is left running, and named in the error.
    pub async fn shut_down(&self) -> anyhow::Result<()> {
        let mut failures = Vec::new();
        // Some may not have been adopted yet.
        let vms = self.context.node.directories().unwrap_or_default();
        for (reply, id) in self.close_with(vms, || Order::Apply(Request::Shutdown)) {
            if let Ok(Err(error)) = reply.await
                && error.is_failure()
            {
                failures.push(format!("{id} ({error})"));
            }
        }
        match self.context.catalog.is_shared() {
            true => self.release_all().await,
            false => self.park_sleepers().await,
        }
        self.leave().await;
        anyhow::ensure!(
            failures.is_empty(),
            "these sandboxes could not be paused and still run: {}",
            failures.join(", ")
        );
        Ok(())
    }

    /// The cluster would take a sandbox for lost if its node left before its capture was in the store. So this waits
    /// out an outage of any length.
    async fn release_all(&self) {
        let Node { store, volumes, .. } = &*self.context.node;
        while !self.is_empty()
            && let Err(error) = tokio::select! {
                flushed = store.flush(RELEASE_TIMEOUT) => flushed,
                _ = volumes.lost() => return,
            }
        {
            tracing::warn!("not stopping until the sandboxes are in the store: {error}");
        }
        // Each task lets go of its sandbox once that is in the store.
        self.actors.close();
        let _ = timeout(RELEASE_TIMEOUT, self.actors.wait()).await;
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
        self.close_with(Vec::new(), || Order::Leave);
        self.finish().await;
    }

    /// For a reload. Each sandbox passes to the next process as soon as its own orders are done, so one that is stuck
    /// delays no other. From now on only creates are carried out here, for the requests that are still under way.
    pub fn retire(&self) {
        let _no_order_is_being_posted = lock(&self.context.inboxes);
        self.context.closing.cancel();
        self.context.retired.cancel();
    }

    /// Returns once every task has ended.
    pub async fn finish(&self) {
        self.actors.close();
        self.actors.wait().await;
        self.context.node.blanks.close().await;
    }

    /// Refuses callers from now on, and gives an order to every task and for each of `more`.
    fn close_with(
        &self,
        mut more: Vec<Id>,
        order: impl Fn() -> Order,
    ) -> Vec<(oneshot::Receiver<Result<Outcome>>, Id)> {
        let mut inboxes = lock(&self.context.inboxes);
        self.context.closing.cancel();
        more.retain(|id| !inboxes.contains_key(id));
        more.extend(inboxes.keys().cloned());
        more.into_iter().map(|id| (self.post(&mut inboxes, &id, order()), id)).collect()
    }

    /// Finds those whose VM has gone together with its directory.
    async fn recover_running(self) {
        let sandboxes = loop {
            match self.context.catalog.own_sandboxes().await {
                Ok(sandboxes) => break sandboxes,
                Err(_) => sleep(SWEEP_INTERVAL).await,
            }
        };
        for sandbox in sandboxes.iter().filter(|sandbox| matches!(sandbox.state, State::Running { .. })) {
            self.nudge(&sandbox.id, Order::Recover);
        }
    }

    /// Whatever leaves a VM behind, be it a crash, a reload, a panic or a cancelled start, this finds it.
    async fn keep_sweeping(self) {
        for round in (0..THOROUGH_SWEEPS).cycle() {
            if let Ok(Ok(ids)) = timeout(SWEEP_INTERVAL, self.context.node.unattended(round == 0)).await {
                ids.iter().for_each(|id| self.nudge(id, Order::Recover));
            }
            sleep(SWEEP_INTERVAL).await;
        }
    }

    /// Paused, sleeping and ended sandboxes have no task to watch their time.
    async fn expire(self, keep_ended: Duration) {
        loop {
            for sandbox in self.context.catalog.due_sandboxes(Timestamp::now()).await.unwrap_or_default() {
                // A failure is met again in the next round. One that is stuck must not hold up the others.
                let _ = timeout(EXPIRY_INTERVAL, self.apply(&sandbox.id, Request::Tick)).await;
            }
            let _ = self.context.catalog.forget_endings(Timestamp::now() - keep_ended).await;
            sleep(EXPIRY_INTERVAL).await;
        }
    }

    pub(crate) async fn apply(&self, id: &Id, request: Request) -> Result<Outcome> {
        self.order(id, Order::Apply(request)).await
    }

    pub(crate) async fn order(&self, id: &Id, order: Order) -> Result<Outcome> {
        let reply = self.try_post(id, order)?;
        reply.await.map_err(|_| match self.is_retired() {
            true => Error::Interrupted(id.clone()),
            false => anyhow::anyhow!("the task of sandbox {id} crashed: see the server's log").into(),
        })?
    }

    /// For an order whose outcome nobody waits for.
    fn nudge(&self, id: &Id, order: Order) {
        let _ = self.try_post(id, order);
    }

    fn try_post(&self, id: &Id, order: Order) -> Result<oneshot::Receiver<Result<Outcome>>> {
        let mut inboxes = lock(&self.context.inboxes);
        let is_late_create = self.is_retired() && matches!(order, Order::Create(..));
        if self.is_closing() && !is_late_create {
            return Err(Error::Closing);
        }
        if inboxes.get(id).is_some_and(|inbox| inbox.waiting() >= MAX_WAITING) && !order.is_kill() {
            return Err(Error::Busy(id.clone()));
        }
        Ok(self.post(&mut inboxes, id, order))
    }

    fn post(&self, inboxes: &mut Inboxes, id: &Id, order: Order) -> oneshot::Receiver<Result<Outcome>> {
        let inbox = inboxes.entry(id.clone()).or_insert_with(|| {
            let (inbox, queue) = Inbox::new();
            self.actors.spawn(actor::run(self.context.clone(), id.clone(), queue));
            inbox
        });
        inbox.post(order)
    }
}
