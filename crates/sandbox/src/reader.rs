//! A snapshot's files, read by a VM that runs nothing of the snapshot's. The host never mounts what a guest wrote.

use std::sync::Arc;

use aenv_guest_protocol::control::Identity;
use aenv_types::{Egress, Id, Keep, Project, Shape, Snapshot};
use anyhow::Context;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use http_body_util::BodyExt;

use crate::launch::Uplink;
use crate::machine::Machine;
use crate::node::Start;
use crate::{Error, Node, PhaseTimer, Result};

/// A blank, with no network, that has mounted a snapshot's disks. It ends when it is dropped, and its writes with it.
pub(crate) struct Reader {
    node: Arc<Node>,
    /// Until it is dropped.
    machine: Option<Machine>,
}

impl Reader {
    pub(crate) fn machine(&self) -> &Machine {
        self.machine.as_ref().expect("only dropping takes it")
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let (node, machine) = (self.node.clone(), self.machine.take());
        tokio::spawn(async move {
            if let Some(machine) = machine {
                node.stop(machine).await;
            }
        });
    }
}

impl Node {
    /// The root as a tar.
    pub async fn export(
        self: &Arc<Self>,
        project: &Project,
        manifest: &Id,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let files = self.files_of(project, self.manifest(manifest).await?).await?;
        let reader = self.read(project, files).await?;
        let tar = reader.machine().while_alive(reader.machine().agent().export()).await?.into_data_stream();
        Ok(stream::try_unfold((reader, tar), async |(reader, mut tar)| {
            let chunk = reader.machine().while_alive(async { Ok(tar.try_next().await?) }).await;
            Ok::<_, Error>(chunk?.map(|chunk| (chunk, (reader, tar))))
        }))
    }

    /// The snapshot's disks alone. If it is not [whole on those](Snapshot::is_whole_on_disk), a copy of it first runs,
    /// with no network, for as long as it takes to write its files out.
    pub(crate) async fn files_of(
        self: &Arc<Self>,
        project: &Project,
        snapshot: Snapshot,
    ) -> Result<Snapshot> {
        if snapshot.is_whole_on_disk() {
            return Ok(Snapshot { memory: None, ..snapshot });
        }
        let (node, project) = (self.clone(), project.clone());
        // In a task of its own, so that the VM ends even if the caller hangs up.
        let flushing = tokio::spawn(async move {
            let mut copy = node.start_offline(&project, snapshot).await?;
            let flushed = node.capture(&mut copy, Keep::DiskOnly, &mut PhaseTimer::start()).await;
            node.stop(copy).await;
            Ok(flushed?)
        });
        flushing.await.context("start a VM to write the files out")?
    }

    /// `files` comes from [`Self::files_of`].
    pub(crate) async fn read(self: &Arc<Self>, project: &Project, files: Snapshot) -> Result<Reader> {
        let (node, project) = (self.clone(), project.clone());
        let starting = tokio::spawn(async move {
            let shape = Shape { disk_mib: files.shape.disk_mib, ..Shape::default() };
            let machine = node.start_offline(&project, Snapshot { shape, ..files }).await?;
            Ok(Reader { node, machine: Some(machine) })
        });
        starting.await.context("start a VM to read the files")?
    }

    async fn start_offline(&self, project: &Project, snapshot: Snapshot) -> Result<Machine> {
        // A sandbox's start makes this directory, and that is no change of the sandbox's.
        let identity =
            Identity { working_dir: snapshot.image.defaults.working_dir.clone(), ..Identity::default() };
        let uplink = Uplink::New(&Egress::offline());
        let start = Start { id: &Id::random(), project: Some(project), identity, uplink };
        self.restore(start, snapshot, &mut PhaseTimer::start()).await
    }
}
