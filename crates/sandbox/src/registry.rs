//! The tasks of a node's sandboxes. A command starts its sandbox's task if there is none.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_machine::Agent;
use aenv_sync::lock;
use aenv_types::{Sandbox, SandboxId};
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::command::{Command, Outcome};
use crate::error::{Error, MAX_WAITING, Result};
use crate::lifecycle::Input;
use crate::queue::{Inbox, Queue};

const WAKE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// It is called under the registry's lock, so all work must wait until the future is polled.
type NewTask = Box<dyn Fn(Arc<Registry>, SandboxId, Queue) -> BoxFuture<'static, ()> + Send + Sync>;
pub(crate) type Pending = oneshot::Receiver<Result<Outcome>>;

pub(crate) struct Registry {
    entries: Mutex<HashMap<SandboxId, Entry>>,
    new_task: NewTask,
    tasks: TaskTracker,
    /// It is cancelled when the server is stopping, or has been replaced.
    pub(crate) closing: CancellationToken,
    /// It is cancelled when the server has been replaced, by a process that waits to take over each sandbox.
    pub(crate) retired: CancellationToken,
}

struct Entry {
    inbox: Inbox,
    /// The record while the sandbox runs, so that traffic needs no query.
    running: Option<Sandbox>,
}

impl Registry {
    pub(crate) fn new(new_task: NewTask) -> Arc<Self> {
        Arc::new(Self {
            entries: Mutex::default(),
            new_task,
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            retired: CancellationToken::new(),
        })
    }

    pub(crate) async fn apply(self: &Arc<Self>, id: &SandboxId, input: Input) -> Result<Outcome> {
        self.send(id, Command::Apply(input)).await
    }

    /// To its user a sleeping sandbox runs, so this waits for memory or for the store instead of failing.
    pub(crate) async fn agent(self: &Arc<Self>, id: &SandboxId) -> Result<(Sandbox, Agent)> {
        loop {
            match self.apply(id, Input::Traffic).await {
                Err(Error::Full | Error::StoreUnavailable(_)) => sleep(WAKE_RETRY_INTERVAL).await,
                outcome => {
                    let Outcome { sandbox, agent, .. } = outcome?;
                    return Ok((sandbox, agent.ok_or_else(|| Error::NotFound(id.to_string()))?));
                }
            }
        }
    }

    pub(crate) async fn send(self: &Arc<Self>, id: &SandboxId, command: Command) -> Result<Outcome> {
        self.post(id, command)?.await.map_err(|_| match self.retired.is_cancelled() {
            true => Error::Interrupted(id.clone()),
            false => anyhow::anyhow!("the task of sandbox {id} crashed: see the server's log").into(),
        })?
    }

    /// The command is carried out even if the result is dropped.
    pub(crate) fn post(self: &Arc<Self>, id: &SandboxId, command: Command) -> Result<Pending> {
        let mut entries = lock(&self.entries);
        let is_late_create = self.retired.is_cancelled() && matches!(command, Command::Create(..));
        if self.closing.is_cancelled() && !is_late_create {
            return Err(Error::Closing);
        }
        if entries.get(id).is_some_and(|entry| entry.inbox.waiting() >= MAX_WAITING) && !command.is_kill() {
            return Err(Error::Busy(id.clone()));
        }
        Ok(self.enqueue(&mut entries, id, command))
    }

    /// Refuses callers from now on, and gives a command to every task and to each sandbox of `more`.
    pub(crate) fn close(
        self: &Arc<Self>,
        mut more: Vec<SandboxId>,
        command: impl Fn() -> Command,
    ) -> Vec<(Pending, SandboxId)> {
        let mut entries = lock(&self.entries);
        self.closing.cancel();
        more.retain(|id| !entries.contains_key(id));
        more.extend(entries.keys().cloned());
        more.into_iter().map(|id| (self.enqueue(&mut entries, &id, command()), id)).collect()
    }

    /// For the server's own commands after [`Self::close`].
    pub(crate) fn post_while_closing(self: &Arc<Self>, id: &SandboxId, command: Command) -> Pending {
        self.enqueue(&mut lock(&self.entries), id, command)
    }

    /// Each task ends as soon as its queue is empty. Only creates are taken from now on.
    pub(crate) fn retire(&self) {
        let _no_command_is_being_posted = lock(&self.entries);
        self.closing.cancel();
        self.retired.cancel();
    }

    /// Returns once every task has ended.
    pub(crate) async fn finish(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Gives what `select` makes of each sandbox that runs here.
    pub(crate) fn all_running<T>(&self, select: impl Fn(&Sandbox) -> T) -> Vec<T> {
        lock(&self.entries).values().flat_map(|entry| &entry.running).map(select).collect()
    }

    pub(crate) fn running<T>(&self, id: &SandboxId, select: impl Fn(&Sandbox) -> T) -> Option<T> {
        lock(&self.entries).get(id)?.running.as_ref().map(select)
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.entries).is_empty()
    }

    /// Whether any task has a sandbox that does not run, such as one that waits for its upload.
    pub(crate) fn has_stopped_sandboxes(&self) -> bool {
        lock(&self.entries).values().any(|entry| entry.running.is_none())
    }

    /// A task calls this whenever its sandbox's record changes.
    pub(crate) fn publish(&self, id: &SandboxId, running: Option<Sandbox>) {
        lock(&self.entries).entry(id.clone()).and_modify(|entry| entry.running = running);
    }

    /// Lets a task end, unless a command waits. Senders take the same lock, so none can slip one in meanwhile.
    pub(crate) fn remove_if_idle(&self, id: &SandboxId) -> bool {
        let mut entries = lock(&self.entries);
        entries.get(id).is_none_or(|entry| entry.inbox.waiting() == 0) && entries.remove(id).is_some()
    }

    pub(crate) fn remove(&self, id: &SandboxId) {
        lock(&self.entries).remove(id);
    }

    fn enqueue(
        self: &Arc<Self>,
        entries: &mut HashMap<SandboxId, Entry>,
        id: &SandboxId,
        command: Command,
    ) -> Pending {
        let entry = entries.entry(id.clone()).or_insert_with(|| {
            let (inbox, queue) = Inbox::new();
            self.tasks.spawn((self.new_task)(self.clone(), id.clone(), queue));
            Entry { inbox, running: None }
        });
        entry.inbox.post(command)
    }
}
