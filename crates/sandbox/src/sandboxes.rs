//! Every operation on sandboxes, as an order to the task that owns the one concerned.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Catalog, Sandbox, Settings, State};
use aenv_store::{Id, Shape, random_hex};
use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;

use crate::actor::{Actor, Context, Inboxes, Order, Outcome};
use crate::lifecycle::{Request, Step};
use crate::{Agent, Error, Node, Result, lock};

const VCPUS: RangeInclusive<u32> = 1..=32;
const MEMORY_MIB: RangeInclusive<u32> = 192..=256 << 10;
const DISK_MIB: RangeInclusive<u32> = 64..=1 << 20;
/// Half of the 2 MiB that Linux gives a program's arguments and environment together.
const LARGEST_ENV: usize = 1 << 20;

#[derive(Clone)]
pub struct Sandboxes {
    context: Arc<Context>,
    actors: TaskTracker,
}

pub struct Connected {
    pub sandbox: Sandbox,
    pub was_restored: bool,
}

pub fn check_shape(shape: Shape) -> Result<()> {
    let limits = [
        (shape.vcpus, VCPUS, "vCPUs"),
        (shape.memory_mib, MEMORY_MIB, "MiB of memory"),
        (shape.disk_mib, DISK_MIB, "MiB of disk"),
    ];
    match limits.into_iter().find(|(asked, allowed, _)| !allowed.contains(asked)) {
        Some((asked, allowed, unit)) => Err(Error::Invalid(format!(
            "{asked} {unit} is out of range: ask for {} to {}",
            allowed.start(),
            allowed.end()
        ))),
        None => Ok(()),
    }
}

fn check_env(settings: &Settings) -> Result<()> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    if let Some((name, _)) = settings.env.iter().find(is_bad) {
        return Err(Error::Invalid(format!(
            "the variable {name:?} needs a name without '=', and must hold no NUL"
        )));
    }
    if settings.env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > LARGEST_ENV {
        return Err(Error::Invalid(
            "the environment is over the limit of 1 MiB: pass large values as files".into(),
        ));
    }
    Ok(())
}

impl Sandboxes {
    /// Adopts the sandboxes that still run, forgets those whose VM is gone, and ends VMs that belong to none.
    pub async fn open(node: Arc<Node>, catalog: Catalog) -> Result<Self> {
        let mut machines = Vec::new();
        for sandbox in
            catalog.sandboxes().await?.iter().filter(|sandbox| matches!(sandbox.state, State::Running { .. }))
        {
            if let Some(machine) = node.adopt(sandbox).await? {
                machines.push((sandbox.id.clone(), machine));
            } else {
                tracing::warn!("the VM of sandbox {} ended while no server ran", sandbox.id);
                catalog.delete_sandbox(&sandbox.id).await?;
            }
        }
        let adopted: HashSet<Id> = machines.iter().map(|(id, _)| id.clone()).collect();
        node.sweep(|id| adopted.contains(id)).await?;

        let sandboxes = Self {
            context: Arc::new(Context { node, catalog, inboxes: Default::default() }),
            actors: TaskTracker::new(),
        };
        for (id, machine) in machines {
            // Not awaited: one guest that never answers must not hold up the server.
            drop(sandboxes.post(&mut lock(&sandboxes.context.inboxes), &id, Order::Adopt(Box::new(machine))));
        }
        Ok(sandboxes)
    }

    pub async fn create(&self, snapshot: &Id, settings: Settings, timeout: Duration) -> Result<Sandbox> {
        check_shape(settings.shape)?;
        check_env(&settings)?;
        let captured = self.context.node.manifest(snapshot)?;
        if captured.memory.is_some() && captured.shape != settings.shape {
            let Shape { vcpus, memory_mib, .. } = captured.shape;
            return Err(Error::Invalid(format!(
                "the snapshot holds a running machine with {vcpus} vCPUs and {memory_mib} MiB: ask for the same, or for nothing"
            )));
        }
        let (id, now) = (Id::random(), Timestamp::now());
        let sandbox = Sandbox {
            id: id.clone(),
            snapshot: snapshot.clone(),
            state: State::Paused { since: now },
            access_token: random_hex(32),
            started_at: now,
            settings,
        };
        Ok(self.order(&id, Order::Create(Box::new((sandbox, captured)), timeout)).await?.sandbox)
    }

    pub async fn get(&self, id: &Id) -> Result<Sandbox> {
        self.context.catalog.sandbox(id).await?.ok_or_else(|| Error::NotFound(id.to_string()))
    }

    pub async fn list(&self) -> Result<Vec<Sandbox>> {
        Ok(self.context.catalog.sandboxes().await?)
    }

    /// Without memory, a paused sandbox starts from its disk as after a power cut.
    pub async fn connect(&self, id: &Id, timeout: Duration, with_memory: bool) -> Result<Connected> {
        let order = if with_memory {
            Order::Apply(Request::Connect(timeout))
        } else {
            Order::ConnectWithoutMemory(timeout)
        };
        let Outcome { sandbox, step, .. } = self.order(id, order).await?;
        Ok(Connected { sandbox, was_restored: matches!(step, Step::Restore { .. }) })
    }

    /// Waits for any transition under way.
    pub async fn agent(&self, id: &Id) -> Result<Agent> {
        self.order(id, Order::Apply(Request::Traffic))
            .await?
            .agent
            .ok_or_else(|| Error::NotFound(id.to_string()))
    }

    pub async fn set_timeout(&self, id: &Id, timeout: Duration) -> Result<()> {
        self.order(id, Order::Apply(Request::SetTimeout(timeout))).await.map(drop)
    }

    pub async fn pause(&self, id: &Id) -> Result<()> {
        self.order(id, Order::Apply(Request::Pause)).await.map(drop)
    }

    pub async fn kill(&self, id: &Id) -> Result<()> {
        self.order(id, Order::Apply(Request::Kill)).await.map(drop)
    }

    /// Returns a manifest that stands without the sandbox, with the variables that it was created with.
    pub async fn checkpoint(&self, id: &Id) -> Result<aenv_store::Snapshot> {
        let Outcome { sandbox, snapshot, .. } = self.order(id, Order::Apply(Request::Capture)).await?;
        let mut snapshot = self.context.node.manifest(&snapshot)?;
        snapshot.image.defaults.env.extend(sandbox.settings.env);
        Ok(snapshot)
    }

    /// One capture, and then `count` restores, each of which may fail alone.
    pub async fn fork(&self, id: &Id, count: usize, timeout: Duration) -> Result<Vec<Result<Sandbox>>> {
        let Outcome { sandbox, snapshot, .. } = self.order(id, Order::Apply(Request::Capture)).await?;
        Ok(join_all((0..count).map(|_| self.create(&snapshot, sandbox.settings.clone(), timeout))).await)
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
    }

    /// Refuses callers from now on, and gives every task an order.
    fn close_with(&self, order: impl Fn() -> Order) -> Vec<(oneshot::Receiver<Result<Outcome>>, Id)> {
        let mut inboxes = lock(&self.context.inboxes);
        inboxes.closed = true;
        let ids: Vec<Id> = inboxes.by_id.keys().cloned().collect();
        ids.into_iter().map(|id| (self.post(&mut inboxes, &id, order()), id)).collect()
    }

    async fn order(&self, id: &Id, order: Order) -> Result<Outcome> {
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
