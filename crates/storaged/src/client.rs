//! The API server's side of the socket.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use aenv_host::{Mapping, Process};
use aenv_store::outage;
use aenv_types::Id;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;

use crate::ledger::Entry;
use crate::neighbours::Relay;
use crate::supervisor::{Incumbent, Supervisor};
use crate::wire::{Attach, Fault, Files, Layers, OUTAGE, Request, Sealed, Status, socket_in};
use crate::{STALL_TIMEOUT, keeper, space, ublk};

/// How long after it has dropped a call a server may take to be gone.
const DYING: Duration = Duration::from_secs(10);
/// The server gives up on an outage sooner, unless a fetch stalls for long.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
const STALL_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A VMM that has not died this long after its kill is waiting for its volumes.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A call that meets the server's death waits for its successor.
pub struct Volumes {
    directory: PathBuf,
    incumbent: watch::Receiver<Incumbent>,
}

impl Volumes {
    /// Whether an earlier server's VMs may still have volumes in `directory`.
    pub async fn live_in(directory: &Path) -> io::Result<bool> {
        Ok(Process::listening_on(&socket_in(directory)).await?.is_some()
            || Process::listening_on(&keeper::socket_in(directory)).await?.is_some())
    }

    /// Adopts the volumes in `directory`. If they are gone, awaits `before_starting_afresh` first. `command` must call
    /// [`crate::serve`] on `directory`.
    pub async fn open(
        directory: PathBuf,
        command: Command,
        before_starting_afresh: impl Future<Output = io::Result<()>>,
    ) -> io::Result<Self> {
        let mut supervisor = Supervisor { directory: directory.clone(), command };
        let process = match supervisor.find().await? {
            Some(process) => process,
            None => {
                let abandoned = directory.clone();
                tokio::task::spawn_blocking(move || ublk::abandon(&abandoned)).await??;
                before_starting_afresh.await?;
                supervisor.start().await?
            }
        };
        Ok(Self { directory, incumbent: supervisor.supervise(process) })
    }

    /// Fails if the host's disk has no room for a capture.
    pub fn check_for_capture(&self) -> io::Result<()> {
        space::check_for_capture(&self.directory)
    }

    /// On the disk that has them.
    pub fn free_bytes(&self) -> u64 {
        aenv_store::free_bytes(&self.directory)
    }

    pub async fn faults(&self) -> io::Result<HashMap<Id, Fault>> {
        self.call(Request::Faults).await
    }

    pub async fn status(&self) -> io::Result<Status> {
        self.call(Request::Status).await
    }

    /// Returns once there is room to stage more.
    pub async fn wait_for_room(&self) -> io::Result<()> {
        self.call(Request::WaitForRoom).await
    }

    /// If layers cannot be fetched for now, it fails with an error for which [`aenv_store::is_outage`] holds.
    pub async fn attach(&self, owner: &Id, volumes: Attach) -> io::Result<Files> {
        let attaching = self.call(Request::Attach { owner: owner.clone(), volumes });
        let too_slow = |_| outage(format!("{OUTAGE}the layers did not open within {ATTACH_TIMEOUT:?}"));
        tokio::time::timeout(ATTACH_TIMEOUT, attaching).await.map_err(too_slow)?
    }

    /// Awaits `work`, a step of the start of the owner's VM. Gives up with an outage once its volumes keep it waiting.
    pub async fn unless_stalled<T>(&self, owner: &Id, work: impl Future<Output = T>) -> io::Result<T> {
        let stalled = async {
            tokio::time::sleep(STALL_TIMEOUT).await;
            // A server of an earlier release does not know the request.
            while !self.call(Request::IsStalled { owner: owner.clone() }).await.unwrap_or(false) {
                tokio::time::sleep(STALL_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            () = stalled => Err(outage(
                "the sandbox's volumes are not available: they wait for the store, a registry or disk space",
            )),
        }
    }

    /// For the next seal. The owner's VM must stand still.
    pub async fn copy_changes(&self, owner: &Id, memory: Mapping) -> io::Result<()> {
        self.call(Request::CopyChanges { owner: owner.clone(), memory }).await
    }

    /// Stores what the owner wrote, and returns its whole stacks. Its VM must stand still, with its disk flushed.
    pub async fn seal(&self, owner: &Id) -> io::Result<Sealed> {
        self.call(Request::Seal { owner: owner.clone() }).await
    }

    /// Drops the owner's volumes, if it has any, and what it has not sealed. Its VMM must have been killed.
    pub async fn detach(&self, owner: &Id) -> io::Result<()> {
        self.call(Request::Detach { owner: owner.clone() }).await
    }

    /// The layers that each owner was attached with. They are read from the ledgers, which a server of any release has.
    pub async fn attached(&self) -> io::Result<Vec<(Id, Layers)>> {
        let ledgers = self.directory.join("ledgers");
        let entries = tokio::task::spawn_blocking(move || Entry::read_all(&ledgers)).await??;
        Ok(entries
            .into_iter()
            .filter_map(|(owner, entry)| Some((owner, entry.ok()?.request.layers)))
            .collect())
    }

    /// Of the memory files that [`Attach::keep_memory`] has kept, only those of `stacks` stay.
    pub async fn keep_only_memories(&self, stacks: Vec<Vec<Id>>) -> io::Result<()> {
        self.call(Request::KeepOnlyMemories(stacks)).await
    }

    /// Awaits `kill`, which ends the owner's VMM. That cannot exit while a ublk device owes it an answer, so if it takes
    /// long the volumes are detached under it.
    pub async fn unblocking<T>(&self, owner: &Id, kill: impl Future<Output = T>) -> T {
        let mut kill = std::pin::pin!(kill);
        match tokio::time::timeout(EXIT_TIMEOUT, &mut kill).await {
            Ok(outcome) => outcome,
            // The caller detaches again, and hears of any failure then.
            Err(_) => tokio::join!(kill, self.detach(owner)).0,
        }
    }

    /// Lets the server get parts of layers from `fetch`, which answers with another node's [`Self::read_layer`].
    pub fn relay_reads<F: Future<Output = Option<Bytes>> + Send>(
        &self,
        fetch: impl Fn(Id, Range<u64>) -> F + Send + Sync + 'static,
    ) -> io::Result<()> {
        Relay::in_directory(&self.directory).serve(fetch)
    }

    pub async fn read_layer(&self, layer: Id, range: Range<u64>) -> io::Result<Vec<u8>> {
        ask(&socket_in(&self.directory), &Request::ReadLayer { layer, range }).await
    }

    /// The server's directory in `/proc`.
    pub fn process(&self) -> Option<PathBuf> {
        self.incumbent.borrow().as_ref().ok().map(|process| process.proc_file(""))
    }

    /// Returns once a server has ended with no successor, with the end of its log.
    pub async fn lost(&self) -> String {
        let mut incumbent = self.incumbent.clone();
        incumbent.wait_for(Result::is_err).await.ok().and_then(|last| last.clone().err()).unwrap_or_default()
    }

    pub async fn shut_down(&self) -> io::Result<()> {
        self.call::<()>(Request::Shutdown).await?;
        self.lost().await;
        Ok(())
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> io::Result<T> {
        let failed = |cause: String| io::Error::other(format!("volume server: {cause}"));
        let mut incumbent = self.incumbent.clone();
        loop {
            let process = incumbent.borrow_and_update().clone().map_err(|_| failed("it has died".into()))?;
            let error = match exchange(&socket_in(&self.directory), &request).await {
                Ok(Err(cause)) if cause.starts_with(OUTAGE) => return Err(outage(cause)),
                Ok(outcome) => return outcome.map_err(failed),
                Err(error) => error,
            };
            if tokio::time::timeout(DYING, process.exited()).await.is_err()
                || incumbent.changed().await.is_err()
            {
                return Err(failed(error.to_string()));
            }
        }
    }
}

/// The inner result is the server's answer.
pub(crate) async fn exchange<T: DeserializeOwned>(
    socket: &Path,
    request: &Request,
) -> io::Result<Result<T, String>> {
    Ok(serde_json::from_slice(&ask(socket, request).await?)?)
}

async fn ask(socket: &Path, request: &Request) -> io::Result<Vec<u8>> {
    let mut stream = aenv_host::connect(socket).await?;
    stream.write_all((serde_json::to_string(request)? + "\n").as_bytes()).await?;
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).await.map(|_| reply)
}
