//! A guest's network namespace, with the connections that pass through it.
//!
//! A link can outlast its VM. A guest that is restored into the same link finds its connections as it left them.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_egress::{EgressClient, Refusal};
use aenv_net::Namespace;
use aenv_types::{Egress, Project, Resolved, VmId};
use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio::time::sleep;
use tokio_util::sync::DropGuard;

use crate::agent::Agent;
use crate::locks::{Lock, Locks, Subject};

/// A server of release 0.1.0 has the resolver's port itself, and closes it a moment after it has let go of the link.
const PORT_TIMEOUT: Duration = Duration::from_secs(2);
/// A link has no owner for a moment whenever it passes from one process to the next.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What the owner of a VM can do with its link. It is a trait so that the owner can be tested without a network.
#[async_trait]
pub trait LinkHandle: Clone + Send + Sync + 'static {
    /// Only a fake has no agent.
    fn agent(&self) -> Option<&Agent>;
    /// Applies new rules, to the connections that are open too.
    async fn enforce(&self, rules: &Egress) -> Result<()>;
    /// The addresses that the allowed names have resolved to.
    async fn resolved(&self) -> Resolved;
    /// Returns when [`Self::resolved`] has grown.
    async fn name_resolved(&self);
    /// Lets connections wait for hours while the guest is away. By default TCP gives up after a quarter of an hour.
    fn prolong_connections(&self);
}

pub struct Link {
    pub(crate) agent: Agent,
    egress: aenv_egress::Egress,
    /// The namespace's number, which names the link's locks.
    number: u32,
    /// Breaks every connection, which a stopped guest would never close.
    disconnect: DropGuard,
    _lock: Lock,
}

impl Link {
    /// Gives the namespace its way out, or takes over the one that it has.
    pub(crate) async fn connect(
        client: &Arc<EgressClient>,
        locks: &Arc<Locks>,
        namespace: &Arc<Namespace>,
        project: Option<&Project>,
        rules: &Egress,
    ) -> Result<Arc<Self>> {
        let number = namespace.user()?;
        let lock = locks.try_lock(Subject::Link(number))?;
        let began = Instant::now();
        let egress = loop {
            match client.connect(namespace.clone(), project, rules.policy(), rules.resolved.clone()).await {
                Err(error) if error.kind() == ErrorKind::AddrInUse && began.elapsed() < PORT_TIMEOUT => {
                    sleep(POLL_INTERVAL).await
                }
                outcome => {
                    break outcome.context("connect the sandbox to the network (see `aenv doctor`)")?;
                }
            }
        };
        let agent = Agent::new(namespace.clone(), (locks.clone(), number));
        Ok(Arc::new(Self { disconnect: agent.disconnect_on_drop(), agent, egress, number, _lock: lock }))
    }

    /// Sets the first rules of a pooled link, in which nothing of a user's has run.
    pub(crate) async fn reassign(&self, project: Option<&Project>, rules: &Egress) -> Result<()> {
        self.egress
            .reassign(project, rules.policy(), rules.resolved.clone())
            .await
            .context("set the firewall")
    }

    pub(crate) fn authority(&self) -> Option<String> {
        self.egress.authority()
    }

    /// See [`aenv_egress::Egress::refusals`].
    pub(crate) fn refusals(&self, vm: &VmId) -> impl Future<Output = Vec<Refusal>> + use<> {
        self.egress.refusals(vm.clone())
    }

    /// Ends the calls that are open, and the guest's own connections. Later ones get through.
    pub(crate) async fn break_connections(&mut self) -> std::io::Result<()> {
        self.agent = self.agent.renewed();
        self.disconnect = self.agent.disconnect_on_drop();
        self.egress.forget_connections().await
    }

    /// Leaves the link to the next process. The calls that are open go on in this one, until they end or the guest does.
    /// `vmm` is the directory in `/proc` of the VM's process, and `sandbox` a path that exists while the sandbox has a VM.
    pub(crate) fn leave(self, vmm: PathBuf, sandbox: PathBuf, locks: Arc<Locks>) {
        let calls = self.agent.calls();
        let stopped = self.disconnect.disarm();
        let number = self.number;
        let Ok(lock) = locks.try_lock(Subject::Calls(number)) else { return };
        tokio::spawn(async move {
            let _lock = lock;
            let mut last_attended = Instant::now();
            while calls.last().is_some() {
                // A process that has exited has no namespaces, even before it is reaped.
                if vmm.join("ns/net").exists() || locks.is_held(Subject::Link(number)) {
                    last_attended = Instant::now();
                } else if !sandbox.exists() || last_attended.elapsed() > ADOPTION_TIMEOUT {
                    return stopped.cancel();
                }
                sleep(5 * POLL_INTERVAL).await;
            }
        });
    }
}

#[async_trait]
impl LinkHandle for Arc<Link> {
    fn agent(&self) -> Option<&Agent> {
        Some(&self.agent)
    }

    async fn enforce(&self, rules: &Egress) -> Result<()> {
        self.egress.enforce(rules.policy()).await.context("change the firewall")
    }

    async fn resolved(&self) -> Resolved {
        self.egress.resolved().await
    }

    async fn name_resolved(&self) {
        self.egress.learned().await;
    }

    fn prolong_connections(&self) {
        let _ = self.agent.namespace().enter(|| std::fs::write("/proc/sys/net/ipv4/tcp_retries2", "255"));
    }
}
