//! A snapshot's files, read by a VM that runs nothing of the snapshot's. The host never mounts what a guest wrote.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::container::{VOLUME_PACK_PATH, Volume, VolumeFiles};
use aenv_guest_protocol::control::{EXPORT_PATH, Identity};
use aenv_guest_protocol::inspect::READ_PATH;
use aenv_guest_protocol::process::Blob;
use aenv_types::{Egress, Keep, ManifestId, Project, Shape, Snapshot};
use anyhow::{Context, ensure};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::machine::{Machine, MachineHandle};
use crate::machines::Machines;
use crate::start::{Purpose, Start, Uplink};
use crate::timer::PhaseTimer;

pub(crate) const REPLY_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_REPLY: usize = 64 << 20;

/// A VM with no network that has mounted a snapshot's disks. It ends when it is dropped, and its writes with it.
pub(crate) struct Reader(Option<Machine>);

impl Reader {
    /// `files` comes from [`files_of`].
    pub(crate) async fn start(machines: &Arc<Machines>, project: &Project, files: Snapshot) -> Result<Self> {
        let (machines, project) = (machines.clone(), project.clone());
        // A task of its own starts the VM, so that the VM is stopped even if the caller hangs up.
        let starting = tokio::spawn(async move {
            let shape = Shape { disk_mib: files.shape.disk_mib, ..Shape::default() };
            Ok(Self(Some(start_offline(&machines, &project, Snapshot { shape, ..files }).await?)))
        });
        starting.await.context("start a VM to read the files")?
    }

    pub(crate) fn machine(&self) -> &Machine {
        self.0.as_ref().expect("only dropping takes it")
    }

    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        route: &str,
        message: &impl Serialize,
    ) -> anyhow::Result<T> {
        let machine = self.machine();
        machine.while_alive(machine.agent().ask(route, message, REPLY_TIMEOUT, MAX_REPLY)).await
    }

    /// Gives one answer for each path.
    pub(crate) async fn ask_each<T: DeserializeOwned>(
        &self,
        route: &str,
        paths: Vec<&Path>,
    ) -> anyhow::Result<Vec<T>> {
        let answers: Vec<T> = self.ask(route, &Vec::from_iter(paths.iter().copied().map(blob_of))).await?;
        ensure!(answers.len() == paths.len(), "the guest has left files out");
        Ok(answers)
    }

    /// Streams the contents of files, one after the other.
    pub(crate) async fn read_files(&self, paths: Vec<&Path>) -> anyhow::Result<Incoming> {
        let request = serde_json::to_string(&Vec::from_iter(paths.into_iter().map(blob_of)))?;
        self.machine().while_alive(self.machine().agent().post(READ_PATH, request)).await
    }

    pub(crate) fn machine_mut(&mut self) -> &mut Machine {
        self.0.as_mut().expect("only dropping takes it")
    }
}

pub(crate) fn blob_of(path: &Path) -> Blob {
    Blob(Bytes::copy_from_slice(path.as_os_str().as_bytes()))
}

impl Drop for Reader {
    fn drop(&mut self) {
        if let Some(machine) = self.0.take() {
            tokio::spawn(machine.stop());
        }
    }
}

/// Streams a snapshot's root filesystem as a tar.
pub async fn export(
    machines: &Arc<Machines>,
    project: &Project,
    manifest: &ManifestId,
) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    if machines.manifest(manifest).await?.image.has_services {
        return Err(Error::Invalid(
            "the snapshot has services, and an image has only one root: download the files that you need"
                .into(),
        ));
    }
    read(machines, project, manifest, EXPORT_PATH, "null".into()).await
}

/// Streams the files that a snapshot of a container has in one of its volumes, as a tar.
pub async fn export_volume(
    machines: &Arc<Machines>,
    project: &Project,
    manifest: &ManifestId,
    volume: Volume,
) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    let request = serde_json::to_string(&VolumeFiles { volume, paths: None }).context("encode a request")?;
    read(machines, project, manifest, VOLUME_PACK_PATH, request).await
}

async fn read(
    machines: &Arc<Machines>,
    project: &Project,
    manifest: &ManifestId,
    path: &str,
    request: String,
) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    let files = files_of(machines, project, machines.manifest(manifest).await?).await?;
    let reader = Reader::start(machines, project, files).await?;
    let request = reader.machine().agent().post(path, request);
    let tar = reader.machine().while_alive(request).await?.into_data_stream();
    Ok(stream::try_unfold((reader, tar), async |(reader, mut tar)| {
        let chunk = reader.machine().while_alive(async { Ok(tar.try_next().await?) }).await;
        Ok::<_, Error>(chunk?.map(|chunk| (chunk, (reader, tar))))
    }))
}

/// The snapshot without its memory. If its disk [lacks some files](Snapshot::is_whole_on_disk), a copy of it first
/// runs, with no network, for as long as it takes to write them out.
pub(crate) async fn files_of(
    machines: &Arc<Machines>,
    project: &Project,
    snapshot: Snapshot,
) -> Result<Snapshot> {
    if snapshot.is_whole_on_disk() {
        return Ok(Snapshot { memory: None, ..snapshot });
    }
    let (machines, project) = (machines.clone(), project.clone());
    let flushing = tokio::spawn(async move {
        let mut copy = start_offline(&machines, &project, snapshot).await?;
        let flushed = machines.capture(&mut copy, Keep::DiskOnly, &mut PhaseTimer::start()).await;
        copy.stop().await;
        Ok(flushed?)
    });
    flushing.await.context("start a VM to write the files out")?
}

async fn start_offline(machines: &Machines, project: &Project, snapshot: Snapshot) -> Result<Machine> {
    // Every sandbox's start makes the working directory, so a diff must not show it as a change.
    let identity =
        Identity { working_dir: snapshot.image.defaults.working_dir.clone(), ..Identity::default() };
    let start = Start { purpose: Purpose::Read(project), identity, uplink: Uplink::New(&Egress::offline()) };
    Ok(machines.acquire(start, snapshot.into(), &mut PhaseTimer::start()).await?.0)
}
