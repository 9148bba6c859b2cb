//! The task that owns one sandbox. It takes one request at a time, and no caller's hang-up can interrupt it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::{Catalog, Sandbox, State};
use aenv_store::{Id, Shelf, Snapshot};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};

use crate::lifecycle::{Request, Step, after, decide, time_until};
use crate::machine::{Machine, identity};
use crate::{Agent, Error, Node, Result, lock};

/// How long a sandbox runs on after it could not be paused at its deadline.
const RETRY_AFTER: Duration = Duration::from_secs(60);

pub(crate) enum Order {
    /// Make this record true, with its deadline that far from the moment it runs.
    Create(Box<(Sandbox, Snapshot)>, Duration),
    /// Take over the machine of an earlier server.
    Adopt(Box<Machine>),
    Apply(Request),
    /// Connect, and if that means a restore, start from the disk alone.
    ConnectWithoutMemory(Duration),
    /// Leave the machine running for the next server.
    Leave,
}

pub(crate) struct Outcome {
    pub(crate) step: Step,
    pub(crate) sandbox: Sandbox,
    /// The manifest of its latest capture.
    pub(crate) snapshot: Id,
    pub(crate) agent: Option<Agent>,
}

pub(crate) type Message = (Order, oneshot::Sender<Result<Outcome>>);

#[derive(Default)]
pub(crate) struct Inboxes {
    pub(crate) by_id: HashMap<Id, mpsc::UnboundedSender<Message>>,
    pub(crate) closed: bool,
}

/// What all actors share.
pub(crate) struct Context {
    pub(crate) node: Arc<Node>,
    pub(crate) catalog: Catalog,
    pub(crate) inboxes: Mutex<Inboxes>,
}

pub(crate) struct Actor {
    context: Arc<Context>,
    id: Id,
    /// The catalog's row, which only this task writes.
    record: Option<Sandbox>,
    machine: Option<Machine>,
}

impl Actor {
    pub(crate) fn new(context: Arc<Context>, id: Id) -> Self {
        Self { context, id, record: None, machine: None }
    }

    /// Returns when there is neither a machine nor a request, so a paused sandbox costs only its row.
    pub(crate) async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        loop {
            tokio::select! {
                biased;
                request = self.own_request() => self.apply_own(request).await,
                Some((order, reply)) = inbox.recv() => drop(reply.send(self.obey(order).await)),
            }
            // Senders hold this lock too, so no message can slip in between the test and the removal.
            let mut inboxes = lock(&self.context.inboxes);
            if self.machine.is_none() && inbox.is_empty() {
                inboxes.by_id.remove(&self.id);
                return;
            }
        }
    }

    async fn own_request(&self) -> Request {
        let (Some(machine), Some(Sandbox { state: State::Running { deadline }, .. })) =
            (&self.machine, &self.record)
        else {
            return std::future::pending().await;
        };
        tokio::select! {
            biased;
            () = machine.vm.exited() => Request::VmExited,
            () = tokio::time::sleep(time_until(*deadline, Timestamp::now())) => Request::Tick,
        }
    }

    async fn apply_own(&mut self, request: Request) {
        if let (Request::VmExited, Some(machine)) = (request, &self.machine) {
            tracing::warn!("the VM of sandbox {} exited. {}", self.id, machine.vm.last_words());
        }
        if let Err(error) = self.apply(request, true).await {
            tracing::error!("sandbox {}: {error}", self.id);
            if let Some(Sandbox { state: State::Running { deadline }, .. }) = &mut self.record {
                *deadline = after(Timestamp::now(), RETRY_AFTER);
            }
        }
    }

    async fn obey(&mut self, order: Order) -> Result<Outcome> {
        match order {
            Order::Create(new, timeout) => {
                let (sandbox, snapshot) = *new;
                self.restore(sandbox, snapshot, timeout).await?;
            }
            Order::Adopt(machine) => {
                self.record().await?;
                self.machine = Some(*machine);
                // The earlier server may have died in the middle of a capture.
                self.proceed().await;
            }
            Order::Apply(request) => return self.apply(request, true).await,
            Order::ConnectWithoutMemory(timeout) => {
                return self.apply(Request::Connect(timeout), false).await;
            }
            Order::Leave => self.machine = None,
        }
        let sandbox = self.record().await?;
        Ok(Outcome { step: Step::Nothing, snapshot: sandbox.snapshot.clone(), sandbox, agent: None })
    }

    async fn apply(&mut self, request: Request, with_memory: bool) -> Result<Outcome> {
        let (mut sandbox, now) = (self.record().await?, Timestamp::now());
        let step = decide(sandbox.state, sandbox.settings.on_timeout, request, now)
            .map_err(|refusal| Error::Refused(self.id.clone(), refusal))?;
        let mut checkpoint = None;
        match step {
            Step::Nothing => {}
            Step::Become(state) => self.write(Sandbox { state, ..sandbox.clone() }).await?,
            Step::Restore { deadline } => {
                let mut snapshot = self.context.node.manifest(&sandbox.snapshot)?;
                snapshot.memory = snapshot.memory.filter(|_| with_memory);
                self.restore(sandbox.clone(), snapshot, time_until(deadline, now)).await?;
            }
            Step::CaptureAndStop(state) => {
                let paused = match self.capture().await {
                    Ok(snapshot) => self.write(Sandbox { state, snapshot, ..sandbox.clone() }).await,
                    Err(error) => Err(error),
                };
                if paused.is_ok() {
                    self.stop().await
                } else {
                    self.proceed().await
                }
                paused?;
            }
            Step::CaptureAndContinue => {
                let captured = self.capture().await;
                self.proceed().await;
                checkpoint = Some(captured?);
            }
            Step::Destroy => {
                self.stop().await;
                self.record = None;
                self.context.catalog.delete_sandbox(&self.id).await?;
            }
        }
        if let (Request::Traffic | Request::Connect(_), Some(machine)) = (request, &mut self.machine) {
            machine.proceed().await?;
        }
        sandbox = self.record.clone().unwrap_or(sandbox);
        let agent = self.machine.as_ref().map(|machine| machine.agent.clone());
        Ok(Outcome { step, snapshot: checkpoint.unwrap_or(sandbox.snapshot.clone()), sandbox, agent })
    }

    async fn restore(
        &mut self,
        mut sandbox: Sandbox,
        mut snapshot: Snapshot,
        timeout: Duration,
    ) -> Result<()> {
        snapshot.shape = sandbox.settings.shape;
        let identity = identity(&sandbox, &snapshot);
        self.machine = Some(self.context.node.restore(&self.id, snapshot, identity).await?);
        // A slow start must not use up the sandbox's time.
        sandbox.state = State::Running { deadline: after(Timestamp::now(), timeout) };
        let written = self.write(sandbox).await;
        if written.is_err() {
            self.stop().await;
        }
        written
    }

    async fn capture(&mut self) -> Result<Id> {
        let (node, id) = (&self.context.node, Id::random());
        let machine = self.machine.as_mut().ok_or_else(|| Error::NotFound(self.id.to_string()))?;
        let snapshot = node.capture(machine).await?;
        node.store.put_document(Shelf::Manifests, &id, &snapshot).map_err(anyhow::Error::from)?;
        Ok(id)
    }

    /// A failure here takes nothing from the capture before it, so it is only logged. The next caller tries again.
    async fn proceed(&mut self) {
        if let Some(machine) = &mut self.machine
            && let Err(error) = machine.proceed().await
        {
            tracing::error!("sandbox {} did not continue: {error:#}", self.id);
        }
    }

    async fn stop(&mut self) {
        if let Some(machine) = self.machine.take() {
            self.context.node.stop(machine).await;
        }
    }

    async fn record(&mut self) -> Result<Sandbox> {
        if self.record.is_none() {
            self.record = self.context.catalog.sandbox(&self.id).await?;
        }
        self.record.clone().ok_or_else(|| Error::NotFound(self.id.to_string()))
    }

    async fn write(&mut self, sandbox: Sandbox) -> Result<()> {
        self.context.catalog.put_sandbox(&sandbox).await?;
        self.record = Some(sandbox);
        Ok(())
    }
}
