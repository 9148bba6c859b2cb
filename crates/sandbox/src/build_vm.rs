//! A VM that lives for one step of a build. It is no sandbox: it has no record, and no client can reach it.

use std::io;
use std::pin::{Pin, pin};
use std::time::{Duration, SystemTime};

use aenv_guest_protocol::build::{CHORE_PATH, COPY_PATH, Chore, Copy, GATHER_PATH};
use aenv_guest_protocol::connect::{Decoder, End, Frame};
use aenv_guest_protocol::control::Identity;
use aenv_guest_protocol::process::{Event, Exit, Output, Report, Start};
use aenv_types::{Egress, GcRoot, Holder, Id, Keep, Project, Snapshot};
use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use futures_util::future::try_maybe_done;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::{Request, StatusCode};

use crate::launch::Uplink;
use crate::locks::Subject;
use crate::machine::Machine;
use crate::node;
use crate::{Agent, Error, Node, PhaseTimer};

/// Longer than any step, whose result names the disk's layers that were sealed on the way.
const EVICTED_HOLD: Duration = Duration::from_secs(8 * 3600);

impl Node {
    /// Restores `snapshot`, lets `work` change it, and captures what that asks to keep, if anything.
    ///
    /// This must be awaited to its end. It is `work` that may give up.
    pub async fn work_on<F: Future<Output = Result<Option<Keep>>>>(
        &self,
        project: &Project,
        snapshot: Snapshot,
        egress: &Egress,
        identity: Identity,
        work: impl FnOnce(BuildVm) -> F,
    ) -> Result<Option<Snapshot>> {
        let timer = &mut PhaseTimer::start();
        let id = Id::random();
        // Also while it is evicted, or a sweep could take its next start for a leftover.
        let _lock = self.locks.try_lock(Subject::Machine(&id))?;
        // Processes in a snapshot's memory are not the build's, and may have been kept off the network.
        let rules = if snapshot.memory.is_some() { Egress::offline() } else { egress.clone() };
        let start = node::Start { id: &id, uplink: Uplink::New(&rules), project: Some(project), identity };
        let mut machine = self.restore(start, snapshot, timer).await?;
        self.spares.want(machine.origin.shape.into());
        let mut work = pin!(try_maybe_done(work(BuildVm { agent: machine.agent().clone() })));
        let mut sealed_bytes = 0;
        let worked = loop {
            machine.eviction.allow();
            tokio::select! {
                biased;
                worked = &mut work => break worked,
                _ = machine.vm.exited() => break Err(anyhow!("the VM exited. {}", machine.vm.last_words())),
                _ = machine.eviction.requested() => {}
            }
            match self.capture_for_eviction(&mut machine).await {
                Ok(captured) => {
                    sealed_bytes += captured.added.disk_bytes;
                    machine = self.evict_and_restore(project, machine, captured, work.as_mut()).await?;
                }
                Err(error) => machine.hold_back(&error).await,
            }
        };
        let captured = match worked.map(|()| work.take_output().flatten()) {
            Ok(Some(keep)) => {
                let is_synced = keep == Keep::Everything && machine.agent().sync().await;
                self.capture(&mut machine, keep, timer).await.map(|mut captured| {
                    captured.added.disk_bytes += sealed_bytes;
                    Some(captured.synced_if(is_synced))
                })
            }
            other => other.map(|_| None),
        };
        self.stop(machine).await;
        captured
    }

    async fn capture_for_eviction(&self, machine: &mut Machine) -> Result<Snapshot> {
        let captured = self.capture(machine, Keep::Everything, &mut PhaseTimer::start()).await?;
        let manifest = self.store.put_manifest(&captured)?;
        let holder = Holder::Build { until: SystemTime::now() + EVICTED_HOLD };
        self.store.put_root(&manifest, &GcRoot { manifests: vec![manifest.clone()], holder })?;
        Ok(captured)
    }

    /// The step's connections wait meanwhile. If `work` gives up, so does this.
    async fn evict_and_restore(
        &self,
        project: &Project,
        machine: Machine,
        captured: Snapshot,
        mut work: Pin<&mut impl Future<Output = Result<()>>>,
    ) -> Result<Machine> {
        let (id, link, identity) = (machine.id.clone(), machine.link.clone(), machine.identity.clone());
        link.prolong_connections();
        self.stop(machine).await;
        tracing::warn!("memory is short: a build of the project {} waits", project.as_str());
        loop {
            tokio::select! {
                Err(error) = work.as_mut() => return Err(error),
                () = self.room.wait_for_room(true) => {}
            }
            let uplink = Uplink::Kept(&link);
            let start = node::Start { id: &id, project: Some(project), identity: identity.clone(), uplink };
            match self.restore(start, captured.clone(), &mut PhaseTimer::start()).await {
                Err(Error::Full | Error::StoreAway(_)) => {}
                outcome => return Ok(outcome?),
            }
        }
    }
}

/// What can be asked of such a VM. Nothing here has a time limit: the step has one.
pub struct BuildVm {
    agent: Agent,
}

impl BuildVm {
    /// As the identity's user, in its directory.
    pub async fn start(&self, request: &Start) -> Result<Running> {
        let request = Full::new(Frame::Message(request).encode());
        Ok(Running {
            events: self.agent.post("/process.Process/Start", request).await?,
            decoder: Decoder::default(),
        })
    }

    pub async fn chore(&self, chore: &Chore) -> Result<()> {
        self.agent.post(CHORE_PATH, serde_json::to_string(chore)?).await.map(drop)
    }

    pub async fn copy(
        &self,
        request: &Copy,
        tar: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        let line = Bytes::from(serde_json::to_string(request)? + "\n");
        let body = stream::iter([Ok(line)]).chain(tar).map_ok(hyper::body::Frame::data);
        self.agent.post(COPY_PATH, StreamBody::new(body)).await.map(drop)
    }

    pub async fn gather(&self, patterns: &[String]) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>> {
        let tar = self.agent.post(GATHER_PATH, serde_json::to_string(patterns)?).await?;
        Ok(tar.into_data_stream().map_err(io::Error::other))
    }

    pub async fn free_bytes(&self) -> Result<u64> {
        let usage = self.agent.usage().await?.pop().context("the guest reports no usage")?;
        Ok(usage.disk_total.saturating_sub(usage.disk_used))
    }

    pub async fn accepts(&self, port: u16) -> bool {
        self.agent.connect(port, true).await.is_ok()
    }

    pub async fn get(&self, port: u16, path: &str) -> Result<StatusCode> {
        let request = Request::get(path).header("host", format!("localhost:{port}")).body(String::new())?;
        Ok(self.agent.exchange(self.agent.connect(port, true).await?, request).await?.status())
    }
}

/// Dropping this leaves the process running.
pub struct Running {
    events: Incoming,
    decoder: Decoder,
}

impl Running {
    /// Shows `output` all that the process prints. It may be interrupted, and called again.
    pub async fn wait(&mut self, mut output: impl FnMut(Output)) -> Result<Exit> {
        const BROKEN: &str = "the guest stopped before the command ended";
        loop {
            match self.decoder.take::<Report>()? {
                Some(Frame::Message(Report { event: Event::Data(data) })) => output(data),
                Some(Frame::Message(Report { event: Event::End(exit) })) => return Ok(exit),
                Some(Frame::Message(_)) => {}
                Some(Frame::End(End { error })) => bail!(error.map_or(BROKEN.into(), |error| error.message)),
                None => {
                    let frame = self.events.frame().await.context(BROKEN)?.context(BROKEN)?;
                    self.decoder.feed(&frame.into_data().unwrap_or_default());
                }
            }
        }
    }
}
