//! What one step does in its VM.

use std::sync::Arc;
use std::time::Duration;

use aenv_build_plan::Run;
use aenv_guest_protocol::archive::Chunks;
use aenv_guest_protocol::build::{Copy, Filter, Gather, Operation};
use aenv_guest_protocol::control::Identity;
use aenv_machine::{BuildVm, Machines, check_shape};
use aenv_types::{Added, Defaults, Egress, Id, Keep, Platform, Policy, Project, Shape, Snapshot, Start};
use anyhow::{Context, Result, anyhow, ensure};
use futures_util::StreamExt;
use serde::{Serialize, Serializer};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::command::{self, Secrets};
use crate::output::Transcript;
use crate::quota::Quotas;
use crate::{Uploads, launch};

/// A step's time includes waiting for room under the quota, and for memory.
const STEP_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
const ABANDONED: &str = "it was abandoned";

/// What a step does. Its JSON is part of the step's key in the cache, so the serialized names never change.
#[derive(Serialize)]
pub(crate) enum Work {
    Run {
        #[serde(flatten)]
        run: Run,
        /// The files of its mounts.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        staged: Vec<Transfer>,
        #[serde(skip)]
        secrets: Arc<Secrets>,
    },
    #[serde(rename = "Chore")]
    Operation(Operation),
    /// Writes the guest's page cache to its disk, and then drops the snapshot's memory.
    Flush,
    Grow {
        disk_mib: u32,
    },
    /// Grows the disk if less than this is free.
    #[serde(rename = "Spare")]
    EnsureFree {
        mib: u32,
    },
    /// Runs the start command. The result has memory, which can be restored only on the same shape and platform.
    Launch {
        start: Start,
        defaults: Defaults,
        shape: Shape,
        platform: Platform,
    },
    #[serde(untagged)]
    Copy(Transfer),
}

/// Files that are copied into a step's VM.
#[derive(Serialize)]
pub(crate) enum Transfer {
    Unpack {
        upload: Id,
        copy: Copy,
    },
    /// Copies files out of another snapshot.
    #[serde(rename = "Take")]
    CopyFrom {
        source: Box<Files>,
        /// The rules of the VM that reads `source`. They cannot change the files, so the key leaves them out.
        #[serde(skip)]
        source_egress: Egress,
        patterns: Vec<String>,
        #[serde(skip_serializing_if = "Filter::is_none")]
        filter: Filter,
        copy: Copy,
    },
}

impl Work {
    /// The snapshots that it reads besides its parent.
    pub(crate) fn other_inputs(&self) -> impl Iterator<Item = &Snapshot> {
        let transfers = match self {
            Self::Copy(transfer) => std::slice::from_ref(transfer),
            Self::Run { staged, .. } => staged,
            _ => &[],
        };
        transfers.iter().filter_map(|transfer| match transfer {
            Transfer::CopyFrom { source, .. } => Some(&source.0),
            Transfer::Unpack { .. } => None,
        })
    }
}

/// A snapshot that serializes only the parts that determine its files, for use in a key.
pub(crate) struct Files(pub(crate) Snapshot);

impl Serialize for Files {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Snapshot { image, disk, shape, memory, .. } = &self.0;
        (&image.layers, disk, shape.disk_mib, memory).serialize(serializer)
    }
}

/// All that determines a step's result.
pub(crate) struct StepInput {
    pub(crate) project: Project,
    pub(crate) parent: Snapshot,
    /// The rules of the snapshot that `parent` descends from, whose secrets it may hold.
    pub(crate) egress: Egress,
    pub(crate) work: Work,
}

impl StepInput {
    /// The step's key in the cache.
    ///
    /// The parent counts by its layers and not by its own key, so every step after a forced one runs again.
    /// Egress rules count because a command may do something else when it cannot reach a host.
    pub(crate) fn key(&self) -> serde_json::Result<Id> {
        let mut inputs = serde_json::to_vec(&(Files(self.parent.clone()), &self.work))?;
        let policy = self.egress.policy();
        if policy != Policy::default() {
            serde_json::to_writer(&mut inputs, &policy)?;
        }
        Ok(Id::derived_for(self.project.salt(), &[b"step 1", &inputs]))
    }
}

pub(crate) struct Worker {
    pub(crate) machines: Arc<Machines>,
    pub(crate) uploads: Uploads,
    pub(crate) quotas: Quotas,
}

impl Worker {
    /// Does a step's work. The future must be awaited to its end: to end it early, cancel `stop`.
    pub(crate) async fn perform(
        &self,
        input: StepInput,
        say: &(dyn Fn(String) + Sync),
        stop: &CancellationToken,
    ) -> Result<Snapshot> {
        let StepInput { ref project, parent, ref egress, work } = input;
        let deadline = Instant::now() + STEP_TIMEOUT;
        let vm = StepVms { worker: self, project, egress, say, stop, deadline };
        let mut transcript = Transcript::new(say);
        let result = match &work {
            Work::Run { run, staged, secrets } => {
                let mut tars = Vec::new();
                for transfer in staged {
                    tars.push(vm.open(transfer).await?);
                }
                let transcript = &mut transcript;
                let work = |guest: BuildVm| async move {
                    if !tars.is_empty() {
                        guest.operation(&Operation::OpenStaging).await?;
                    }
                    for (copy, tar) in tars {
                        guest.copy(copy, tar).await?;
                    }
                    command::run(&guest, run, secrets, transcript).await.map(|()| Some(Keep::DiskOnly))
                };
                vm.work_on(parent, command::identity(run), work).await
            }
            Work::Operation(operation) => {
                vm.change(parent, |guest| async move { guest.operation(operation).await }).await
            }
            Work::Copy(transfer) => {
                let (copy, tar) = vm.open(transfer).await?;
                vm.change(parent, |guest| async move { guest.copy(copy, tar).await }).await
            }
            Work::Flush => vm.change(parent, |_| async { Ok(()) }).await,
            Work::Grow { disk_mib } => vm.grow(parent, *disk_mib).await,
            Work::EnsureFree { mib } => vm.ensure_free(parent, *mib).await,
            Work::Launch { start, defaults, .. } => {
                let transcript = &mut transcript;
                let work =
                    |guest: BuildVm| async move { launch::launch(guest.agent(), start, transcript).await };
                vm.work_on(parent, launch::identity(defaults), work).await
            }
        };
        transcript.conclude(result)
    }
}

/// The VMs of one step.
struct StepVms<'a> {
    worker: &'a Worker,
    project: &'a Project,
    egress: &'a Egress,
    say: &'a (dyn Fn(String) + Sync),
    stop: &'a CancellationToken,
    deadline: Instant,
}

impl StepVms<'_> {
    /// Runs `work` in a VM that is restored from `parent`. If `work` keeps nothing, the result is `parent`.
    async fn work_on<F: Future<Output = Result<Option<Keep>>>>(
        &self,
        parent: Snapshot,
        identity: Identity,
        work: impl FnOnce(BuildVm) -> F,
    ) -> Result<Snapshot> {
        let Worker { machines, quotas, .. } = self.worker;
        let reservation = self.until_stopped(quotas.admit(self.project, parent.shape, self.say)).await?;
        let mut work = Some(work);
        let changed = loop {
            let unused = &mut work;
            let bounded =
                |guest| self.until_stopped(async move { unused.take().context(ABANDONED)?(guest).await });
            let running =
                BuildVm::run(machines, self.project, parent.clone(), self.egress, identity.clone(), bounded);
            match Box::pin(running).await {
                // The host has had no memory for a while. No client is waiting for a reply, so the step tries again.
                Err(error)
                    if work.is_some() && matches!(error.downcast_ref(), Some(aenv_machine::Error::Full)) =>
                {
                    ensure!(!self.stop.is_cancelled(), ABANDONED);
                    if Instant::now() >= self.deadline {
                        break Err(error);
                    }
                }
                outcome => break outcome,
            }
        };
        reservation.release().await;
        Ok(changed?.unwrap_or(Snapshot { added: Added::default(), ..parent }))
    }

    /// Returns a transfer's request and its tar.
    async fn open<'t>(&self, transfer: &'t Transfer) -> Result<(&'t Copy, Chunks)> {
        let uploads = &self.worker.uploads.of(self.project);
        match transfer {
            Transfer::Unpack { upload, copy } => {
                Ok((copy, self.until_stopped(uploads.read(upload)).await?.boxed()))
            }
            Transfer::CopyFrom { source, source_egress, patterns, filter, copy } => {
                let request = Gather { patterns: patterns.clone(), filter: filter.clone() };
                let gather =
                    |guest: BuildVm| async move { Ok(uploads.spool(guest.gather(&request).await?).await?) };
                Ok((
                    copy,
                    StepVms { egress: source_egress, ..*self }.inspect(source.0.clone(), gather).await?,
                ))
            }
        }
    }

    /// Ends `work` when the step is abandoned or out of time.
    async fn until_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let timed = tokio::time::timeout_at(self.deadline, work);
        let outcome = self.stop.run_until_cancelled(timed).await.context(ABANDONED)?;
        let hours = STEP_TIMEOUT.as_secs() / 3600;
        outcome.map_err(|_| anyhow!("it is over the limit of {hours} hours: split it into several steps"))?
    }

    /// Runs one of the agent's own operations, and keeps the disk that results.
    async fn change<F: Future<Output = Result<()>>>(
        &self,
        parent: Snapshot,
        work: impl FnOnce(BuildVm) -> F,
    ) -> Result<Snapshot> {
        let work = |guest| async { work(guest).await.map(|()| Some(Keep::DiskOnly)) };
        self.work_on(parent, Identity::default(), work).await
    }

    async fn inspect<T, F: Future<Output = Result<T>>>(
        &self,
        snapshot: Snapshot,
        look: impl FnOnce(BuildVm) -> F,
    ) -> Result<T> {
        let mut found = None;
        let slot = &mut found;
        let work = |guest| async move { look(guest).await.map(|value| *slot = Some(value)).map(|()| None) };
        self.work_on(snapshot, Identity::default(), work).await?;
        found.context("the VM was not inspected")
    }

    async fn grow(&self, mut snapshot: Snapshot, disk_mib: u32) -> Result<Snapshot> {
        snapshot.shape.disk_mib = disk_mib;
        check_shape(snapshot.shape)?;
        let operation = Operation::GrowDisk { bytes: snapshot.shape.disk_bytes() };
        self.change(snapshot, |guest| async move { guest.operation(&operation).await }).await
    }

    async fn ensure_free(&self, snapshot: Snapshot, mib: u32) -> Result<Snapshot> {
        let free = self.inspect(snapshot.clone(), |guest| async move { guest.free_bytes().await }).await?;
        match mib.saturating_sub((free >> 20).try_into()?) {
            0 => Ok(Snapshot { added: Added::default(), ..snapshot }),
            lacking => {
                // Some of what is added goes to the filesystem's own tables.
                let added = lacking.saturating_add(lacking / 16 + 64);
                let disk_mib = snapshot.shape.disk_mib.saturating_add(added);
                self.grow(snapshot, disk_mib).await
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_keys_stay_valid_and_only_real_rules_change_them() {
        let key = |egress| {
            let work = Work::EnsureFree { mib: 5 };
            StepInput { project: Project::default(), parent: Snapshot::default(), egress, work }
                .key()
                .unwrap()
        };
        let stored = format!(r#"[[[],[],{},null],{{"Spare":{{"mib":5}}}}]"#, Shape::default().disk_mib);
        let open = Id::derived(&[b"step 1", stored.as_bytes()]);
        assert_eq!(key(Egress::default()), open);
        assert_eq!(key(Egress { has_internet: Some(true), ..Egress::default() }), open);
        assert_ne!(key(Egress::offline()), open);
    }

    #[test]
    fn work_keeps_its_stored_names() {
        let run = Work::Run { run: Run::default(), staged: Vec::new(), secrets: Arc::default() };
        let stored = r#"{"Run":{"argv":[],"env":{},"user":null,"working_dir":null,"has_services":false}}"#;
        assert_eq!(serde_json::to_string(&run).unwrap(), stored);
        let target = aenv_build_plan::Target { path: "/".into(), owner: None, mode: "7".parse().ok() };
        let copy = Work::Copy(Transfer::Unpack { upload: Id::random(), copy: Copy { target, select: None } });
        assert_eq!(serde_json::to_value(&copy).unwrap()["Unpack"]["copy"]["target"]["mode"], 7);
        let work = Work::Operation(Operation::AddUser { name: "a".into() });
        assert_eq!(serde_json::to_string(&work).unwrap(), r#"{"Chore":{"AddUser":{"name":"a"}}}"#);
    }
}
