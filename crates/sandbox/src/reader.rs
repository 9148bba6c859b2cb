//! A snapshot's files, read by a VM that runs nothing of the snapshot's. The host never mounts what a guest wrote.

use std::sync::Arc;

use aenv_catalog::{Egress, Keep};
use aenv_protocol::control::Identity;
use aenv_store::{Id, Shape, Snapshot};
use anyhow::Context;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use http_body_util::BodyExt;

use crate::machine::Machine;
use crate::room::ADMISSION_PATIENCE;
use crate::{Error, Laps, Node, Result};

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
        manifest: &Id,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let reader = self.read(self.manifest(manifest).await?).await?;
        let tar = reader.machine().while_alive(reader.machine().agent.export()).await?.into_data_stream();
        Ok(stream::try_unfold((reader, tar), async |(reader, mut tar)| {
            let chunk = reader.machine().while_alive(async { Ok(tar.try_next().await?) }).await;
            Ok::<_, Error>(chunk?.map(|chunk| (chunk, (reader, tar))))
        }))
    }

    /// If the snapshot is not [whole on its disk](Snapshot::is_whole_on_disk), a copy of it first runs, with no network,
    /// for as long as it takes to write its files out.
    pub(crate) async fn read(self: &Arc<Self>, mut snapshot: Snapshot) -> Result<Reader> {
        let node = self.clone();
        // In a task of its own, so that the VMs end even if the caller hangs up.
        let starting = tokio::spawn(async move {
            if !snapshot.is_whole_on_disk() {
                let mut copy = node.start_offline(snapshot).await?;
                let flushed = node.capture(&mut copy, Keep::DiskOnly, &mut Laps::start()).await;
                node.stop(copy).await;
                snapshot = flushed?;
            }
            let shape = Shape { disk_mib: snapshot.shape.disk_mib, ..Shape::default() };
            let machine = node.start_offline(Snapshot { shape, memory: None, ..snapshot }).await?;
            Ok(Reader { node, machine: Some(machine) })
        });
        starting.await.context("start a VM to read the files")?
    }

    async fn start_offline(&self, snapshot: Snapshot) -> Result<Machine> {
        let _admission = self.room.admit(ADMISSION_PATIENCE).await?;
        // A sandbox's start makes this directory, and that is no change of the sandbox's.
        let identity =
            Identity { working_dir: snapshot.image.defaults.working_dir.clone(), ..Identity::default() };
        self.restore(&Id::random(), snapshot, identity, &Egress::offline(), &mut Laps::start()).await
    }
}
