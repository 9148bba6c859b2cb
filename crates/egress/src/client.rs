//! A server's way to the egress process, which it starts whenever there is none.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_host::Process;
use aenv_net::{Namespace, Network};
use aenv_sync::{blocking, lock};
use aenv_types::{Policy, Project, Resolved};
use tokio::sync::Mutex;

use crate::Vault;
use crate::egress::{Attachment, Egress};
use crate::wire::{Connection, Request};

/// A node that missed the news of a changed secret notices it within this time.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

pub struct EgressClient {
    pub(crate) network: Network,
    pub(crate) vault: Arc<dyn Vault>,
    socket: PathBuf,
    /// How to start the process. It is `None` once the server has shut that down.
    command: Mutex<Option<Command>>,
    attachments: std::sync::Mutex<Vec<Weak<Attachment>>>,
}

impl EgressClient {
    /// `command` must run [`crate::serve`] on `socket`.
    pub async fn open(
        network: Network,
        vault: Arc<dyn Vault>,
        socket: PathBuf,
        command: Command,
    ) -> io::Result<Arc<Self>> {
        let client =
            Self { network, vault, socket, command: Some(command).into(), attachments: Default::default() };
        client.start().await.map(|()| client.into())
    }

    /// Gives `namespace` its rules and its uplink, or takes over those that an earlier server gave it.
    pub async fn connect(
        self: &Arc<Self>,
        namespace: Arc<Namespace>,
        project: Option<&Project>,
        policy: Policy,
        resolved: Resolved,
    ) -> io::Result<Egress> {
        let egress = Egress::attach(self.clone(), namespace.clone(), project, policy, resolved).await?;
        self.network.connect(namespace).await?;
        let mut attachments = lock(&self.attachments);
        attachments.retain(|attachment| attachment.strong_count() > 0);
        attachments.push(egress.attachment());
        Ok(egress)
    }

    /// Gives the proxy the secrets that have changed.
    pub async fn refresh_secrets(&self) -> io::Result<()> {
        let attachments = Vec::from_iter(lock(&self.attachments).iter().filter_map(Weak::upgrade));
        let mut revisions = HashMap::new();
        let mut outcome = Ok(());
        for attachment in attachments {
            let Some(project) = attachment.owner_of_secrets().await else { continue };
            let revision = match revisions.entry(project) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let revision = self.vault.revision(new.key()).await?;
                    new.insert(revision)
                }
            };
            outcome = outcome.and(attachment.refresh(revision).await);
        }
        outcome
    }

    pub async fn keep_secrets_fresh(&self) -> Infallible {
        loop {
            tokio::time::sleep(REFRESH_INTERVAL).await;
            // A failure is met again in the next round.
            let _ = self.refresh_secrets().await;
        }
    }

    /// Ends the process. No guest may be left.
    pub async fn shut_down(&self) -> io::Result<()> {
        self.command.lock().await.take();
        if let Some(process) = Process::listening_on(&self.socket).await? {
            process.kill().await;
        }
        Ok(())
    }

    pub(crate) async fn send(&self, request: &Request) -> io::Result<Connection> {
        let stream = match aenv_host::connect(&self.socket).await {
            Ok(stream) => stream,
            Err(_) => {
                self.start().await?;
                aenv_host::connect(&self.socket).await?
            }
        };
        let mut connection = Connection::new(stream);
        connection.send(request).await.map(|()| connection)
    }

    async fn start(&self) -> io::Result<()> {
        let mut command = self.command.lock().await;
        let command = command.as_mut().ok_or_else(|| io::Error::other("the server is stopping"))?;
        // After a reload, the old worker would start it too.
        let turn = File::create(self.socket.with_extension("lock"))?;
        let _turn = blocking(|| turn.lock().map(|()| turn)).await?;
        if aenv_host::connect(&self.socket).await.is_ok() {
            return Ok(());
        }
        let log = self.socket.with_extension("log");
        aenv_host::log_to(command, &log)?;
        let process = Process::spawn(command)?;
        // Otherwise the command would hold the log open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let outcome = process.connect(&self.socket).await;
        let tail = log.clone();
        tokio::spawn(async move {
            if process.exited().await.is_some_and(|status| status.code().is_some()) {
                tracing::error!("the egress process has failed: {}", aenv_host::log_tail(&tail));
            }
        });
        let failure =
            |_| io::Error::other(format!("the egress process did not start: {}", aenv_host::log_tail(&log)));
        outcome.map(drop).map_err(failure)
    }
}
