//! The API server's client for the storage daemon.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use aenv_host::{Mapping, Pages, Process};
use aenv_store::outage;
use aenv_sync::blocking;
use aenv_types::{LayerId, Placement, VmId};
use bytes::Bytes;
use rustix::fs::{Advice, fadvise};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::neighbours::Relay;
use crate::recovery::{self, RecoveryRecord};
use crate::space::Space;
use crate::supervisor::{Incumbent, Supervisor};
use crate::wire::{self, Attach, Fault, Files, Layers, OUTAGE, Request, Sealed, Status, socket_in};
use crate::{STALL_TIMEOUT, fd_holder, ublk};

/// How long the daemon may take to exit after it has dropped a call.
const DEATH_TIMEOUT: Duration = Duration::from_secs(10);
/// The daemon reports an outage sooner than this, unless a fetch stalls.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
const STALL_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A VMM that is still alive this long after its kill is blocked on one of its devices.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The client. If the daemon dies during a call, the call is repeated on its successor.
pub struct StorageClient {
    directory: PathBuf,
    incumbent: watch::Receiver<Incumbent>,
}

impl StorageClient {
    /// Whether a daemon or an FD holder runs in `directory`, so that VMs may still be using its devices.
    pub async fn live_in(directory: &Path) -> io::Result<bool> {
        Ok(Process::listening_on(&socket_in(directory)).await?.is_some()
            || Process::listening_on(&fd_holder::socket_in(directory)).await?.is_some())
    }

    /// Connects to the daemon in `directory`. If its devices are gone, awaits `before_starting_afresh` and starts a new
    /// daemon. `command` must call [`crate::serve`] on `directory`.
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
                blocking(move || ublk::abandon(&abandoned)).await?;
                before_starting_afresh.await?;
                supervisor.start().await?
            }
        };
        Ok(Self { directory, incumbent: supervisor.supervise(process) })
    }

    /// Fails if the host's disk has no room for a capture.
    pub fn check_for_capture(&self) -> io::Result<()> {
        Space::new(&self.directory).check_for_capture()
    }

    /// The free space on the disk that holds the writable layers.
    pub fn free_bytes(&self) -> u64 {
        aenv_store::free_bytes(&self.directory)
    }

    pub async fn faults(&self) -> io::Result<HashMap<VmId, Fault>> {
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
    ///
    /// A caller that `takes_overlay` must write the pages that it gets into its VMM's memory, before anything reads that.
    pub async fn attach(
        &self,
        owner: &VmId,
        devices: Attach,
        takes_overlay: bool,
    ) -> io::Result<(Files, Option<Pages>)> {
        let request = Request::Attach { owner: owner.clone(), devices, takes_overlay };
        let attaching = self.call_with(request, wire::read_attached);
        let too_slow = |_| outage(format!("{OUTAGE}the layers did not open within {ATTACH_TIMEOUT:?}"));
        tokio::time::timeout(ATTACH_TIMEOUT, attaching).await.map_err(too_slow)?
    }

    /// Gives the owner's image drive more layers, after those that it has.
    pub async fn extend_image(&self, owner: &VmId, image: Vec<Placement>) -> io::Result<()> {
        let drive: PathBuf = self.call(Request::ExtendImage { owner: owner.clone(), image }).await?;
        // The kernel reads ahead on a ublk device, and may have cached the zeros that were there.
        blocking(move || Ok(fadvise(File::open(drive)?, 0, None, Advice::DontNeed)?)).await
    }

    /// Whether a request of the owner's VM waits for the store, a registry or disk space.
    pub async fn is_stalled(&self, owner: &VmId) -> io::Result<bool> {
        self.call(Request::IsStalled { owner: owner.clone() }).await
    }

    /// The bytes that have been read from the owner's disk, and those written to it, since this daemon started.
    pub async fn disk_traffic(&self, owner: &VmId) -> io::Result<(u64, u64)> {
        self.call(Request::DiskTraffic { owner: owner.clone() }).await
    }

    /// Awaits `work`, a step of the start of the owner's VM. Fails with an outage if the VM's devices are stalled.
    pub async fn unless_stalled<T>(&self, owner: &VmId, work: impl Future<Output = T>) -> io::Result<T> {
        let stalled = async {
            tokio::time::sleep(STALL_TIMEOUT).await;
            // A daemon of the first release does not know this request, so a failure counts as not stalled.
            while !self.is_stalled(owner).await.unwrap_or(false) {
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

    /// Copies the pages that the VMM has written, for the next seal. The owner's VM must be paused.
    pub async fn copy_changes(&self, owner: &VmId, memory: Mapping) -> io::Result<()> {
        self.call(Request::CopyChanges { owner: owner.clone(), memory }).await
    }

    /// Takes the pages out of the VMM's dump, for the next seal.
    pub async fn move_dump(&self, owner: &VmId, path: PathBuf) -> io::Result<()> {
        self.call(Request::MoveDump { owner: owner.clone(), path }).await
    }

    /// Stages what the owner wrote, and returns its whole stacks. Its VM must be paused, with its disk flushed.
    pub async fn seal(&self, owner: &VmId) -> io::Result<Sealed> {
        self.call(Request::Seal { owner: owner.clone() }).await
    }

    /// Removes the owner's devices, if it has any, and discards its unsealed writes. Its VMM must have been killed.
    pub async fn detach(&self, owner: &VmId) -> io::Result<()> {
        self.call(Request::Detach { owner: owner.clone() }).await
    }

    /// The layers that each VM was attached with. They come from the recovery records, which every release writes.
    pub async fn attached(&self) -> io::Result<Vec<(VmId, Layers)>> {
        let directory = self.directory.join(recovery::DIRECTORY);
        let records = blocking(move || RecoveryRecord::read_all(&directory)).await?.into_iter();
        Ok(records.filter_map(|(owner, record)| Some((owner, record.ok()?.request.layers))).collect())
    }

    /// Releases the memory files that [`Attach::keep_memory`] has kept, except those of `stacks`.
    pub async fn keep_only_memories(&self, stacks: Vec<Vec<LayerId>>) -> io::Result<()> {
        self.call(Request::KeepOnlyMemories(stacks)).await
    }

    pub async fn empty_memory_cache(&self) -> io::Result<()> {
        self.call(Request::EmptyMemoryCache).await
    }

    /// Awaits `kill`, which ends the owner's VMM. A VMM cannot exit while a ublk request of its own is unanswered, so
    /// if the kill takes long, the devices are detached to fail such requests.
    pub async fn unblocking<T>(&self, owner: &VmId, kill: impl Future<Output = T>) -> T {
        let mut kill = std::pin::pin!(kill);
        match tokio::time::timeout(EXIT_TIMEOUT, &mut kill).await {
            Ok(outcome) => outcome,
            // The caller detaches again, and hears of any failure then.
            Err(_) => tokio::join!(kill, self.detach(owner)).0,
        }
    }

    /// Lets the daemon get parts of layers from `fetch`, which answers with another node's [`Self::read_layer`].
    pub fn relay_reads<F: Future<Output = Option<Bytes>> + Send>(
        &self,
        fetch: impl Fn(LayerId, Range<u64>) -> F + Send + Sync + 'static,
    ) -> io::Result<()> {
        Relay::in_directory(&self.directory).serve(fetch)
    }

    pub async fn read_layer(&self, layer: LayerId, range: Range<u64>) -> io::Result<Vec<u8>> {
        wire::read_raw(Request::ReadLayer { layer, range }.send(&socket_in(&self.directory)).await?).await
    }

    /// The daemon's directory in `/proc`.
    pub fn process(&self) -> Option<PathBuf> {
        self.incumbent.borrow().as_ref().ok().map(|process| process.proc_file(""))
    }

    /// Waits until the daemon has ended with no successor, and returns the end of its log.
    pub async fn lost(&self) -> String {
        let mut incumbent = self.incumbent.clone();
        incumbent.wait_for(Result::is_err).await.ok().and_then(|last| last.clone().err()).unwrap_or_default()
    }

    /// Returns once the daemon has ended with no successor.
    pub async fn shut_down(&self) -> io::Result<()> {
        let mut incumbent = self.incumbent.clone();
        incumbent.mark_unchanged();
        self.call::<()>(Request::Shutdown).await?;
        // A daemon that ends before its FD holder gets a successor, which must be told too.
        while incumbent.changed().await.is_ok() && incumbent.borrow_and_update().is_ok() {
            let told = self.call::<()>(Request::Shutdown).await;
            // The call fails if the successor was told by the one before, and has just ended.
            if incumbent.borrow().is_ok() {
                told?;
            }
        }
        Ok(())
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> io::Result<T> {
        self.call_with(request, wire::read_reply).await
    }

    async fn call_with<T, F: Future<Output = io::Result<Result<T, String>>>>(
        &self,
        request: Request,
        read: fn(UnixStream) -> F,
    ) -> io::Result<T> {
        let failed = |cause: String| io::Error::other(format!("storage daemon: {cause}"));
        let mut incumbent = self.incumbent.clone();
        loop {
            let process = incumbent.borrow_and_update().clone().map_err(|_| failed("it has died".into()))?;
            let exchange = async { read(request.send(&socket_in(&self.directory)).await?).await };
            let error = match exchange.await {
                Ok(Err(cause)) if cause.starts_with(OUTAGE) => return Err(outage(cause)),
                Ok(outcome) => return outcome.map_err(failed),
                Err(error) => error,
            };
            if tokio::time::timeout(DEATH_TIMEOUT, process.exited()).await.is_err()
                || incumbent.changed().await.is_err()
            {
                return Err(failed(error.to_string()));
            }
        }
    }
}
