//! Makes a base snapshot, by booting the kernel or by formatting a disk.

use std::path::PathBuf;
use std::sync::Arc;

use aenv_guest_protocol::control::Identity;
use aenv_store::{Shelf, Store};
use aenv_sync::blocking;
use aenv_types::{Egress, Id, ImageLayer, Keep, LayerId, NodeId, Shape, Snapshot};
use aenv_vmm::{Guest, KERNEL_ARGUMENTS, Origin};
use anyhow::{Context, Result};

use super::disk::format_disk;
use super::modules::convert_modules;
use super::slots::Kind;
use crate::launcher::{Launcher, Sharing};
use crate::machine::MachineHandle;
use crate::start::{Purpose, Start, Uplink};
use crate::timer::PhaseTimer;

pub(crate) struct Builder {
    pub(crate) node: NodeId,
    pub(crate) guest: Guest,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) store: Store,
    pub(crate) scratch: PathBuf,
}

impl Builder {
    /// Each server has base snapshots of its own, because no two boots give the same bytes.
    pub(super) async fn root_id(&self, kind: Kind) -> Result<Id> {
        let node = self.node.as_str().as_bytes();
        let (vcpus, mib) = match kind {
            Kind::Disk { mib } => return Ok(Id::derived(&[b"ext4 1", node, &mib.to_le_bytes()])),
            Kind::Memory { vcpus, mib } => (vcpus, mib),
        };
        let kernel = self.guest.kernel.metadata()?;
        let machine =
            format!("{:?} {vcpus} {mib} {} {:?}", self.launcher.platform, kernel.len(), kernel.modified()?);
        let initramfs = tokio::fs::read(&self.guest.initramfs).await?;
        Ok(Id::derived(&[b"blank 1", node, KERNEL_ARGUMENTS.as_bytes(), machine.as_bytes(), &initramfs]))
    }

    pub(super) async fn build(&self, kind: Kind, shape: Shape) -> Result<Snapshot> {
        match kind {
            Kind::Memory { .. } => self.boot(shape).await.context("the guest kernel did not boot"),
            Kind::Disk { .. } => self.format(shape).await,
        }
    }

    /// The kernel's modules as a layer, unless it has none.
    pub(super) async fn modules(&self, is_store_up: bool) -> Result<Option<ImageLayer>> {
        let Some(tree) = self.guest.modules.clone() else { return Ok(None) };
        let (store, scratch) = (self.store.clone(), self.scratch.clone());
        let converted = blocking(move || convert_modules(&tree, store, &scratch, is_store_up)).await;
        converted.context("cannot store the guest kernel's modules")
    }

    async fn boot(&self, shape: Shape) -> Result<Snapshot> {
        tracing::info!("booting a base snapshot with {} vCPUs and {} MiB", shape.vcpus, shape.memory_mib);
        let timer = &mut PhaseTimer::start();
        let vmm = self.launcher.spawn(None, shape.into(), Some(&self.guest), None, timer).await?;
        let uplink = Uplink::New(&Egress::offline());
        let start = Start { purpose: Purpose::Cache, identity: Identity::default(), uplink };
        let empty = Snapshot { shape, ..Snapshot::default() };
        let mut machine = self
            .launcher
            .launch(vmm, start, empty, Origin::Boot(&self.guest), Sharing::Snapshot, timer)
            .await?;
        let captured = match machine.wake(false).await {
            Ok(()) => machine.capture(&self.store, Keep::Everything, timer).await,
            Err(error) => Err(error),
        };
        machine.stop().await;
        captured
    }

    async fn format(&self, shape: Shape) -> Result<Snapshot> {
        let (store, scratch) = (self.store.clone(), self.scratch.clone());
        blocking(move || {
            let layer = LayerId::random();
            store.put_file(Shelf::Layers, &layer, format_disk(shape.disk_bytes(), &scratch)?.path())?;
            Ok(Snapshot { shape, disk: vec![layer], ..Snapshot::default() })
        })
        .await
    }
}
