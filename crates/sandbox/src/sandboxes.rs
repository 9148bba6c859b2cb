//! Every operation on sandboxes, as an order to the task that owns the one concerned.

use std::collections::HashSet;

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Catalog, Egress, Keep, Sandbox, Settings, State, Window};
use aenv_store::{Holder, Id, Root, Snapshot, random_hex};
use anyhow::Context as _;
use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;

use crate::actor::{Actor, Context, Inboxes, Order, Outcome, Source};
use crate::lifecycle::{Request, Step};
use crate::limits::check_settings;
use crate::{Agent, Error, Laps, Node, Result, lock};

/// How long a paused sandbox may outlast its retention.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Sandboxes {
    pub(crate) context: Arc<Context>,
    actors: TaskTracker,
}

pub struct Connected {
    pub sandbox: Sandbox,
    pub was_restored: bool,
}

impl Sandboxes {
    /// Adopts the sandboxes that still run, forgets those whose VM is gone, and ends VMs that belong to none.
    pub async fn open(node: Arc<Node>, catalog: Catalog) -> Result<Self> {
        let context = Arc::new(Context { node, catalog, inboxes: Default::default() });
        let (Context { node, catalog, .. }, mut machines) = (&*context, Vec::new());
        for sandbox in
            catalog.sandboxes().await?.iter().filter(|sandbox| matches!(sandbox.state, State::Running { .. }))
        {
            if let Some(machine) = node.adopt(sandbox).await? {
                machines.push((sandbox.id.clone(), machine));
            } else {
                tracing::warn!("the VM of sandbox {} ended while no server ran", sandbox.id);
                context.forget(sandbox).await?;
            }
        }
        let adopted: HashSet<Id> = machines.iter().map(|(id, _)| id.clone()).collect();
        node.sweep(|id| adopted.contains(id)).await?;

        let sandboxes = Self { context, actors: TaskTracker::new() };
        for (id, machine) in machines {
            // Not awaited: one guest that never answers must not hold up the server.
            drop(sandboxes.post(&mut lock(&sandboxes.context.inboxes), &id, Order::Adopt(Box::new(machine))));
        }
        tokio::spawn(sandboxes.clone().expire());
        tokio::spawn(sandboxes.clone().relieve_pressure());
        tokio::spawn(sandboxes.context.node.clone().keep_spares());
        Ok(sandboxes)
    }

    pub async fn create(
        &self,
        template: &Id,
        settings: Settings,
        timeout: Duration,
        laps: &mut Laps,
    ) -> Result<Sandbox> {
        let node = &self.context.node;
        let captured = node.manifest(template).await?;
        check_settings(&settings, &captured)?;
        laps.end("store");
        if captured.memory.is_some() {
            return self.start(template, captured, settings, timeout, laps).await;
        }
        if let Some((manifest, warm)) = node.warm.find(template, settings.shape) {
            let sandbox = self.start(&manifest, warm.clone(), settings, timeout, laps).await?;
            node.want_standby(manifest, warm);
            return Ok(sandbox);
        }
        let cold = Snapshot { shape: settings.shape, ..captured };
        let sandbox = self.start(template, cold.clone(), settings, timeout, laps).await?;
        if node.warm.has_become_hot(template, cold.shape) {
            self.actors.spawn(node.clone().warm_up(template.clone(), cold));
        }
        Ok(sandbox)
    }

    async fn start(
        &self,
        snapshot: &Id,
        captured: Snapshot,
        settings: Settings,
        timeout: Duration,
        laps: &mut Laps,
    ) -> Result<Sandbox> {
        let standby = self.context.node.take_standby(snapshot).await;
        let (id, now) = (standby.as_ref().map_or_else(Id::random, |it| it.id.clone()), Timestamp::now());
        let sandbox = Sandbox {
            id: id.clone(),
            snapshot: snapshot.clone(),
            state: State::Paused { since: now, kept: Keep::Everything },
            access_token: random_hex(32),
            traffic_token: settings.ingress.is_private.then(|| random_hex(32)),
            history: Vec::new(),
            captures: Default::default(),
            started_at: now,
            settings,
        };
        let source = standby.map_or(Source::Snapshot(captured), Source::Standby);
        Ok(self.order(&id, Order::Create(Box::new((sandbox, source)), timeout)).await?.timed(laps).sandbox)
    }

    pub async fn get(&self, id: &Id) -> Result<Sandbox> {
        self.context.catalog.sandbox(id).await?.ok_or_else(|| Error::NotFound(id.to_string()))
    }

    /// The ID of the sandbox whose access token `fits`.
    pub async fn find_by_token(&self, fits: impl Fn(&str) -> bool) -> Result<Option<String>> {
        Ok(self
            .context
            .catalog
            .access_tokens()
            .await?
            .into_iter()
            .find(|(_, token)| fits(token))
            .map(|(id, _)| id))
    }

    pub async fn list(&self, window: Window, is_paused: Option<bool>) -> Result<Vec<Sandbox>> {
        Ok(self.context.catalog.sandboxes_in(window, is_paused).await?)
    }

    /// From its disk alone, a sandbox that was paused with its memory starts as after a power cut.
    pub async fn connect(
        &self,
        id: &Id,
        timeout: Duration,
        keep: Keep,
        laps: &mut Laps,
    ) -> Result<Connected> {
        let Outcome { sandbox, step, .. } =
            self.apply(id, Request::Connect(timeout, keep)).await?.timed(laps);
        Ok(Connected { sandbox, was_restored: matches!(step, Step::Restore { .. }) })
    }

    /// Unlike [`Self::connect`], refuses a sandbox that runs.
    pub async fn resume(&self, id: &Id, timeout: Duration, keep: Keep, laps: &mut Laps) -> Result<Sandbox> {
        Ok(self.apply(id, Request::Resume(timeout, keep)).await?.timed(laps).sandbox)
    }

    /// Waits for any transition under way.
    pub async fn agent(&self, id: &Id) -> Result<Agent> {
        self.apply(id, Request::Traffic).await?.agent.ok_or_else(|| Error::NotFound(id.to_string()))
    }

    pub async fn set_timeout(&self, id: &Id, timeout: Duration) -> Result<()> {
        self.apply(id, Request::SetTimeout(timeout)).await.map(drop)
    }

    /// Unlike [`Self::set_timeout`], never brings the deadline closer.
    pub async fn extend(&self, id: &Id, timeout: Duration) -> Result<()> {
        self.apply(id, Request::Extend(timeout)).await.map(drop)
    }

    /// When this returns, the connections that the new rules forbid are cut.
    pub async fn set_egress(&self, id: &Id, egress: Egress) -> Result<()> {
        self.order(id, Order::SetEgress(egress)).await.map(drop)
    }

    pub async fn set_retention(&self, id: &Id, time: Option<Duration>) -> Result<()> {
        self.order(id, Order::SetRetention(time)).await.map(drop)
    }

    pub async fn pause(&self, id: &Id, keep: Keep, laps: &mut Laps) -> Result<()> {
        self.capture(id, keep, Request::Pause(keep)).await.map(|outcome| drop(outcome.timed(laps)))
    }

    /// Fails if the sandbox runs and its agent does not answer.
    pub async fn check_health(&self, id: &Id) -> Result<()> {
        match self.apply(id, Request::Look).await?.agent {
            Some(agent) => agent.health().await.map_err(|error| Error::Unresponsive(id.clone(), error)),
            None => Ok(()),
        }
    }

    pub async fn kill(&self, id: &Id) -> Result<()> {
        self.apply(id, Request::Kill).await.map(drop)
    }

    /// Returns a manifest that stands without the sandbox, with the variables that it was created with.
    pub async fn checkpoint(&self, id: &Id, keep: Keep, laps: &mut Laps) -> Result<Snapshot> {
        let Outcome { sandbox, snapshot, .. } =
            self.capture(id, keep, Request::Capture(keep)).await?.timed(laps);
        let mut snapshot = self.context.node.manifest(&snapshot).await?;
        snapshot.image.defaults.env.extend(sandbox.settings.env);
        Ok(snapshot)
    }

    /// One capture, and then `count` restores, each of which may fail alone.
    pub async fn fork(
        &self,
        id: &Id,
        count: usize,
        timeout: Duration,
        laps: &mut Laps,
    ) -> Result<Vec<Result<Sandbox>>> {
        let Outcome { sandbox, snapshot, .. } =
            self.apply(id, Request::Capture(Keep::Everything)).await?.timed(laps);
        // A root of its own, since the parent's may move on before the children have theirs.
        let node = &self.context.node;
        let captured = node.manifest(&snapshot).await?;
        let point = node.store.put_manifest(&captured).context("store the manifest")?;
        let root = Root {
            manifests: vec![point.clone()],
            holder: Holder::Ended { at: std::time::SystemTime::now() },
        };
        node.store.put_root(&point, &root).context("store the fork point")?;
        laps.end("store");
        let child = async |_| {
            self.start(&point, captured.clone(), sandbox.settings.clone(), timeout, &mut Laps::start()).await
        };
        let children = join_all((0..count).map(child)).await;
        laps.end("children");
        Ok(children)
    }

    /// Parks every running sandbox. Any that cannot be captured is left running, and named in the error.
    pub async fn shut_down(&self) -> anyhow::Result<()> {
        let mut failures = Vec::new();
        for (reply, id) in self.close_with(|| Order::Apply(Request::Shutdown)) {
            if let Ok(Err(Error::Failed(error))) = reply.await {
                failures.push(format!("{id} ({error:#})"));
            }
        }
        self.leave().await;
        anyhow::ensure!(
            failures.is_empty(),
            "these sandboxes could not be paused and still run: {}",
            failures.join(", ")
        );
        Ok(())
    }

    /// Finishes the transitions under way, and leaves every VM as it is for the next server.
    pub async fn leave(&self) {
        self.close_with(|| Order::Leave);
        self.actors.close();
        self.actors.wait().await;
        self.context.node.drop_spares().await;
    }

    /// Refuses callers from now on, and gives every task an order.
    fn close_with(&self, order: impl Fn() -> Order) -> Vec<(oneshot::Receiver<Result<Outcome>>, Id)> {
        let mut inboxes = lock(&self.context.inboxes);
        inboxes.closed = true;
        let ids: Vec<Id> = inboxes.by_id.keys().cloned().collect();
        ids.into_iter().map(|id| (self.post(&mut inboxes, &id, order()), id)).collect()
    }

    /// Paused and sleeping sandboxes have no task to watch their time.
    async fn expire(self) {
        while !lock(&self.context.inboxes).closed {
            for sandbox in self.context.catalog.due_sandboxes(Timestamp::now()).await.unwrap_or_default() {
                // A failure is met again in the next round.
                let _ = self.apply(&sandbox.id, Request::Tick).await;
            }
            tokio::time::sleep(EXPIRY_INTERVAL).await;
        }
    }

    /// A disk is whole without its memory only once the guest has written everything to it.
    async fn capture(&self, id: &Id, keep: Keep, request: Request) -> Result<Outcome> {
        if keep == Keep::DiskOnly {
            self.apply(id, Request::Unpark).await?;
            self.check_health(id).await?;
        }
        self.apply(id, request).await
    }

    pub(crate) async fn apply(&self, id: &Id, request: Request) -> Result<Outcome> {
        self.order(id, Order::Apply(request)).await
    }

    pub(crate) async fn order(&self, id: &Id, order: Order) -> Result<Outcome> {
        let reply = {
            let mut inboxes = lock(&self.context.inboxes);
            if inboxes.closed {
                return Err(Error::Closing);
            }
            self.post(&mut inboxes, id, order)
        };
        reply.await.map_err(|_| anyhow::anyhow!("the task of sandbox {id} crashed: see the server's log"))?
    }

    fn post(&self, inboxes: &mut Inboxes, id: &Id, order: Order) -> oneshot::Receiver<Result<Outcome>> {
        let inbox = inboxes.by_id.entry(id.clone()).or_insert_with(|| {
            let (sender, inbox) = mpsc::unbounded_channel();
            self.actors.spawn(Actor::new(self.context.clone(), id.clone()).run(inbox));
            sender
        });
        let (reply, outcome) = oneshot::channel();
        let _ = inbox.send((order, reply));
        outcome
    }
}
