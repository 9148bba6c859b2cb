//! A VM that lives for one step of a build. It is no sandbox: it has no record, and no client can reach it.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use aenv_guest_protocol::build::{COPY_PATH, Copy, GATHER_PATH, Gather, OPERATION_PATH, Operation};
use aenv_guest_protocol::control::Identity;
use aenv_types::{Egress, Holder, Keep, Project, Snapshot};
use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures_util::future::try_maybe_done;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};

use crate::agent::Agent;
use crate::error::Error;
use crate::link::LinkHandle;
use crate::machine::{Machine, MachineHandle};
use crate::machines::Machines;
use crate::start::{Purpose, Start, Uplink};
use crate::timer::PhaseTimer;

/// How long the capture of an evicted VM is kept. It must outlast the step, whose result names the capture's disk layers.
const EVICTED_HOLD: Duration = Duration::from_secs(8 * 3600);

/// What a step can ask of its VM. Nothing here has a time limit, because the step has one.
pub struct BuildVm {
    agent: Agent,
    has_secret: Arc<AtomicBool>,
}

impl BuildVm {
    /// Restores `snapshot`, lets `work` change it, and captures what `work` asks to keep, if anything.
    ///
    /// This must be awaited to its end. To give up, make `work` fail.
    pub async fn run<F: Future<Output = Result<Option<Keep>>>>(
        machines: &Machines,
        project: &Project,
        snapshot: Snapshot,
        egress: &Egress,
        identity: Identity,
        work: impl FnOnce(Self) -> F,
    ) -> Result<Option<Snapshot>> {
        let start = async |snapshot: Snapshot, uplink: Uplink<'_>| {
            let start = Start { purpose: Purpose::Build(project), identity: identity.clone(), uplink };
            Ok::<_, Error>(machines.acquire(start, snapshot.into(), &mut PhaseTimer::start()).await?.0)
        };
        // Processes in a snapshot's memory are not the build's, and may have been kept off the network.
        let rules = if snapshot.memory.is_some() { &Egress::offline() } else { egress };
        let mut machine = start(snapshot, Uplink::New(rules)).await?;
        let has_secret = Arc::<AtomicBool>::default();
        let guest = Self { agent: machine.agent().clone(), has_secret: has_secret.clone() };
        let mut work = pin!(try_maybe_done(work(guest)));
        let mut sealed_bytes = 0;
        let worked = loop {
            tokio::select! {
                biased;
                worked = &mut work => break worked,
                _ = machine.exited() => break Err(anyhow!("the VM exited. {}", machine.vm.console_tail())),
                _ = machine.eviction_requested() => {}
            }
            if has_secret.load(Relaxed) {
                machine.throttle(&"its memory has a build's secret").await;
                continue;
            }
            let captured = match capture_for_eviction(machines, &mut machine).await {
                Ok(captured) => captured,
                Err(error) => {
                    machine.throttle(&error).await;
                    continue;
                }
            };
            sealed_bytes += captured.added.disk_bytes;
            // The step's connections wait in the link until the VM is back.
            let link = machine.link().clone();
            link.prolong_connections();
            machine.stop().await;
            tracing::warn!("memory is short: a build of the project {project} waits");
            machine = loop {
                tokio::select! {
                    Err(error) = &mut work => return Err(error),
                    () = machines.budget().wait_for_room(true) => {}
                }
                match start(captured.clone(), Uplink::Kept(&link)).await {
                    Err(Error::Full | Error::StoreUnavailable(_)) => {}
                    outcome => break outcome?,
                }
            };
        };
        let captured = match worked.map(|()| work.take_output().flatten()) {
            Ok(Some(keep)) => {
                let is_synced = keep == Keep::Everything && machine.agent().sync().await;
                machines.capture(&mut machine, keep, &mut PhaseTimer::start()).await.map(|mut captured| {
                    captured.added.disk_bytes += sealed_bytes;
                    Some(captured.synced_if(is_synced))
                })
            }
            other => other.map(|_| None),
        };
        machine.stop().await;
        captured
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// Call this before the guest is given a secret. The VM is then never evicted, since that stores its memory.
    pub fn note_secret(&self) {
        self.has_secret.store(true, Relaxed);
    }

    pub async fn operation(&self, operation: &Operation) -> Result<()> {
        self.agent.post(OPERATION_PATH, serde_json::to_string(operation)?).await.map(drop)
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

    pub async fn gather(&self, request: &Gather) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>> {
        let tar = self.agent.post(GATHER_PATH, serde_json::to_string(request)?).await?;
        Ok(tar.into_data_stream().map_err(io::Error::other))
    }

    pub async fn free_bytes(&self) -> Result<u64> {
        let usage = self.agent.usage().await?.pop().context("the guest reports no usage")?;
        Ok(usage.disk_total.saturating_sub(usage.disk_used))
    }
}

async fn capture_for_eviction(machines: &Machines, machine: &mut Machine) -> Result<Snapshot> {
    let captured = machines.capture(machine, Keep::Everything, &mut PhaseTimer::start()).await?;
    machines.put_with_root(&captured, Holder::Build { until: SystemTime::now() + EVICTED_HOLD })?;
    Ok(captured)
}
