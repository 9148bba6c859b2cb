//! A snapshot's files, read by a VM that runs nothing of the snapshot's. The host never mounts what a guest wrote.

use std::sync::Arc;

use aenv_catalog::{Egress, Keep};
use aenv_protocol::control::Identity;
use aenv_store::{Id, Shape, Snapshot};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use tokio::sync::mpsc;

use crate::machine::Machine;
use crate::{Error, Laps, Node, Result};

impl Node {
    /// The root as a tar.
    pub async fn export(
        self: &Arc<Self>,
        manifest: &Id,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let (node, snapshot) = (self.clone(), self.manifest(manifest).await?);
        let (sender, mut chunks) = mpsc::channel(4);
        // In a task of its own, so that the VMs end even if the caller hangs up.
        tokio::spawn(async move {
            if let Err(error) = node.send_root(snapshot, &sender).await {
                let _ = sender.send(Err(error)).await;
            }
        });
        // A failure to start can still be the reply's status.
        let first = chunks.recv().await.transpose()?;
        Ok(stream::iter(first.map(Ok)).chain(stream::poll_fn(move |context| chunks.poll_recv(context))))
    }

    async fn send_root(&self, mut snapshot: Snapshot, sender: &mpsc::Sender<Result<Bytes>>) -> Result<()> {
        // Some of its files may be in its memory alone, so a copy of it runs for as long as it takes to write them out.
        if snapshot.memory.is_some() {
            let mut copy = self.start_offline(snapshot).await?;
            let flushed = self.capture(&mut copy, Keep::DiskOnly, &mut Laps::start()).await;
            self.stop(copy).await;
            snapshot = flushed?;
        }
        snapshot.shape = Shape { disk_mib: snapshot.shape.disk_mib, ..Shape::default() };
        let reader = self.start_offline(snapshot).await?;
        let sending = async {
            let mut tar = reader.agent.export().await?.into_data_stream();
            while let Some(chunk) = tar.try_next().await?
                && sender.send(Ok(chunk)).await.is_ok()
            {}
            Ok(())
        };
        let sent = reader.while_alive(sending).await;
        self.stop(reader).await;
        sent.map_err(Error::Failed)
    }

    async fn start_offline(&self, snapshot: Snapshot) -> Result<Machine> {
        self.restore(&Id::random(), snapshot, Identity::default(), &Egress::offline(), &mut Laps::start())
            .await
    }
}
