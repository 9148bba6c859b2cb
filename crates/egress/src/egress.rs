//! A running sandbox's egress, as its server holds it.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_net::Namespace;
use aenv_sync::lock;
use aenv_types::{Policy, Project, Resolved, VmId};
use backon::{ConstantBuilder, Retryable};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::wire::{Action, Connection, Request, Settings};
use crate::{EgressClient, Refusal};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// The process may die during a request, so a request that fails is repeated. All of them are safe to repeat.
const RETRIES: ConstantBuilder = ConstantBuilder::new().with_delay(RETRY_INTERVAL).with_max_times(3);
/// A pause or a kill waits no longer for what the egress process knows.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// After this is dropped, the egress process serves the namespace for as long as it has a guest.
pub struct Egress {
    attachment: Arc<Attachment>,
    _following: AbortOnDropHandle<()>,
}

/// All that a new egress process must be told.
pub(crate) struct Attachment {
    client: Arc<EgressClient>,
    namespace: Arc<Namespace>,
    number: u32,
    /// This is locked while the process is told of a change, so that changes reach it in order.
    wanted: tokio::sync::Mutex<Wanted>,
    /// A copy of what the process has last reported.
    resolved: Mutex<Resolved>,
    authority: Mutex<Option<String>>,
    learned: Notify,
}

#[derive(Default)]
struct Wanted {
    project: Option<Project>,
    settings: Settings,
    /// That of the secrets in the settings.
    revision: String,
}

impl Wanted {
    async fn new(client: &EgressClient, project: Option<&Project>, policy: Policy) -> io::Result<Self> {
        let mut wanted = Self { project: project.cloned(), ..Self::default() };
        if let Some(project) = project.filter(|_| !policy.headers.is_empty() || policy.socks.is_some()) {
            wanted.revision = client.vault.revision(project).await?;
            wanted.settings.credentials = client.vault.credentials(project, &policy).await?;
        }
        wanted.settings.policy = policy;
        Ok(wanted)
    }

    fn authority(&self) -> Option<String> {
        self.settings.credentials.authority.as_ref().map(|authority| authority.certificate.clone())
    }
}

impl Egress {
    pub(crate) async fn attach(
        client: Arc<EgressClient>,
        namespace: Arc<Namespace>,
        project: Option<&Project>,
        policy: Policy,
        resolved: Resolved,
    ) -> io::Result<Self> {
        let wanted = Wanted::new(&client, project, policy).await?;
        let attachment = Arc::new(Attachment {
            number: namespace.user()?,
            client,
            namespace,
            authority: wanted.authority().into(),
            wanted: wanted.into(),
            resolved: resolved.into(),
            learned: Notify::new(),
        });
        let connection = (|| async { attachment.attach(&*attachment.wanted.lock().await).await })
            .retry(RETRIES)
            .sleep(sleep)
            // The caller waits for the ports, and looks more often.
            .when(|error| error.kind() != ErrorKind::AddrInUse)
            .await?;
        let following = tokio::spawn(attachment.clone().follow(connection));
        Ok(Self { attachment, _following: AbortOnDropHandle::new(following) })
    }

    pub(crate) fn attachment(&self) -> Weak<Attachment> {
        Arc::downgrade(&self.attachment)
    }

    /// Sets the policy of a pooled VM. No user's code has run in it, so there are no connections to reset.
    pub async fn reassign(
        &self,
        project: Option<&Project>,
        policy: Policy,
        resolved: Resolved,
    ) -> io::Result<()> {
        let mut wanted = self.attachment.wanted.lock().await;
        let new = Wanted::new(&self.attachment.client, project, policy).await?;
        let is_default = |wanted: &Wanted| wanted.settings.policy == Policy::default();
        if !(is_default(&wanted) && is_default(&new)) {
            self.attachment.set(Action::Reassign(new.settings.clone(), resolved), &wanted, &new).await?;
        }
        *wanted = new;
        Ok(())
    }

    /// Sets the policy, and resets the open connections that it forbids.
    pub async fn enforce(&self, policy: Policy) -> io::Result<()> {
        let mut wanted = self.attachment.wanted.lock().await;
        let new = Wanted::new(&self.attachment.client, wanted.project.as_ref(), policy).await?;
        self.attachment.set(Action::Enforce(new.settings.clone()), &wanted, &new).await?;
        *wanted = new;
        Ok(())
    }

    /// The certificate that the guest must trust, in PEM, if the proxy sets headers for it.
    pub fn authority(&self) -> Option<String> {
        lock(&self.attachment.authority).clone()
    }

    /// Ends the guest's connections, as a restore into a new namespace does. Its next write to each gets a reset.
    pub async fn forget_connections(&self) -> io::Result<()> {
        self.attachment.change(Action::ForgetConnections, &*self.attachment.wanted.lock().await).await
    }

    /// The DNS answers that the rules depend on. A restored guest has them cached, so its next `Egress` needs them.
    pub async fn resolved(&self) -> Resolved {
        let attachment = &self.attachment;
        let has_domains = attachment.wanted.try_lock().map_or(true, |it| it.settings.policy.has_domains());
        if has_domains && let Ok(Ok(latest)) = timeout(QUERY_TIMEOUT, attachment.ask(&Action::Resolved)).await
        {
            return latest;
        }
        lock(&attachment.resolved).clone()
    }

    /// The destinations that were refused more often since the last call, each with its whole count.
    pub fn refusals(&self, vm: VmId) -> impl Future<Output = Vec<Refusal>> + use<> {
        let attachment = self.attachment.clone();
        async move {
            let asked = timeout(QUERY_TIMEOUT, attachment.ask(&Action::Refusals(vm))).await;
            asked.ok().and_then(Result::ok).unwrap_or_default()
        }
    }

    /// Waits until a lookup has added to [`Self::resolved`].
    pub async fn learned(&self) {
        self.attachment.learned.notified().await;
    }
}

impl Attachment {
    pub(crate) async fn owner_of_secrets(&self) -> Option<Project> {
        let wanted = self.wanted.lock().await;
        wanted.project.clone().filter(|_| !wanted.settings.policy.headers.is_empty())
    }

    /// Reads the secrets again, unless they are of this revision.
    pub(crate) async fn refresh(&self, revision: &str) -> io::Result<()> {
        let mut wanted = self.wanted.lock().await;
        if wanted.revision != revision {
            let new =
                Wanted::new(&self.client, wanted.project.as_ref(), wanted.settings.policy.clone()).await?;
            self.change::<()>(Action::SetCredentials(new.settings.credentials.clone()), &wanted).await?;
            *wanted = new;
        }
        Ok(())
    }

    async fn set(&self, action: Action, old: &Wanted, new: &Wanted) -> io::Result<()> {
        *lock(&self.resolved) = self.change(action, old).await?;
        *lock(&self.authority) = new.authority();
        Ok(())
    }

    /// Succeeds even if the process dies meanwhile. The caller holds the lock on `wanted`, so [`Self::follow`] cannot
    /// attach to the next process, and this does it.
    async fn change<T: DeserializeOwned>(&self, action: Action, wanted: &Wanted) -> io::Result<T> {
        if let Ok(reply) = self.ask(&action).await {
            return Ok(reply);
        }
        let attach_and_ask = || async {
            let _attached = self.attach(wanted).await?;
            self.ask(&action).await
        };
        attach_and_ask.retry(RETRIES).sleep(sleep).await
    }

    async fn ask<T: DeserializeOwned>(&self, action: &Action) -> io::Result<T> {
        self.client.send(&Request(self.number, action.clone())).await?.receive_reply().await
    }

    async fn attach(&self, wanted: &Wanted) -> io::Result<Connection> {
        let action = Action::Attach {
            namespace: format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_fd().as_raw_fd())
                .into(),
            config: self.client.network.config().clone(),
            settings: wanted.settings.clone(),
            resolved: lock(&self.resolved).clone(),
        };
        let mut connection = self.client.send(&Request(self.number, action)).await?;
        self.note(connection.receive_reply().await?);
        Ok(connection)
    }

    /// Takes the process's reports, and attaches to its successor if it dies.
    async fn follow(self: Arc<Self>, mut connection: Connection) {
        loop {
            while let Ok(resolved) = connection.receive_reply().await {
                self.note(resolved);
            }
            connection = loop {
                let attached = self.attach(&*self.wanted.lock().await).await;
                match attached {
                    Ok(connection) => break connection,
                    Err(_) => sleep(RETRY_INTERVAL).await,
                }
            };
        }
    }

    fn note(&self, resolved: Resolved) {
        if std::mem::replace(&mut *lock(&self.resolved), resolved.clone()) != resolved {
            self.learned.notify_one();
        }
    }
}
