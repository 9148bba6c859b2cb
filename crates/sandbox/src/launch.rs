//! Bringing together a VMM, its volumes and its network. The three are made at once, unless a spare has two already.

use std::sync::Arc;

use aenv_guest_protocol::control::Identity;
use aenv_net::Namespace;
use aenv_storaged::{Attach, Layers};
use aenv_types::{Egress, Id, Snapshot};
use aenv_vmm::{Guest, Origin, Size, Spec, Vm};
use anyhow::{Context, Result};

use crate::link::Link;
use crate::locks::Subject;
use crate::machine::Machine;
use crate::spares::Spare;
use crate::{Agent, Node, PhaseTimer};

/// Where a VM's network comes from.
#[derive(Clone, Copy)]
pub(crate) enum Uplink<'a> {
    New(&'a Egress),
    /// That of the VM which was captured, with its connections.
    Kept(&'a Arc<Link>),
}

impl Node {
    /// A failure leaves nothing behind.
    pub(crate) async fn launch(
        &self,
        id: &Id,
        snapshot: Snapshot,
        origin: Origin<'_>,
        identity: Identity,
        uplink: Uplink<'_>,
        timer: &mut PhaseTimer,
    ) -> Result<Machine> {
        let lock = self.locks.try_lock(Subject::Machine(id))?;
        if self.directory(id).exists() {
            // An earlier start or stop was cut short.
            self.release(id).await;
        }
        let modules = snapshot.memory.as_ref().and_then(|memory| memory.modules.clone());
        let (size, volumes) = (Size::from(snapshot.shape), self.volumes_of(&snapshot));
        let (vm, pooled_link) = match self.take_or_spawn(id, size, origin, uplink, timer).await {
            Ok(parts) => parts,
            Err(error) => return self.abandon(id, None, error).await,
        };
        let loading = async {
            let files = self.volumes.attach(id, volumes).await?;
            snapshot.memory.iter().for_each(|memory| self.working_sets.prefetch(memory, &files.memory));
            self.record_origin(id, &snapshot)?;
            timer.end("volumes");
            let (image, disk, memory, changes) = (&files.image, &files.disk, &files.memory, &files.changes);
            let spec = Spec { origin, size, image, disk, memory, changes, disk_rate: Some(self.disk_rate) };
            self.volumes.unless_stalled(id, vm.load(&spec)).await?.map(|()| timer.end("vmm"))
        };
        let connecting = async {
            match (uplink, pooled_link) {
                (Uplink::Kept(link), _) => Ok(link.clone()),
                (Uplink::New(rules), Some(link)) => link.reassign(rules).await.map(|()| link),
                (Uplink::New(rules), None) => self.connect(&vm, rules).await,
            }
        };
        let (loaded, connected) = tokio::join!(loading, connecting);
        timer.end("network");
        let starting = async {
            let (_, link) = (loaded?, connected?);
            // Only now, or a guest that was in the middle of a lookup would find no resolver.
            match uplink {
                Uplink::New(_) => self.volumes.unless_stalled(id, vm.start(origin)).await??,
                Uplink::Kept(_) => vm.start(origin).await?,
            }
            Ok(link)
        };
        let link = match starting.await {
            Ok(link) => link,
            Err(error) => return self.abandon(id, Some(vm), error).await,
        };
        timer.end("vmm");
        let machine = Machine::new((id, lock), vm, link, snapshot, modules, identity);
        self.room.enter(&machine);
        Ok(machine)
    }

    /// In a namespace that has no way out yet.
    pub(crate) fn spawn(
        &self,
        id: &Id,
        size: Size,
        boots: Option<&Guest>,
        timer: &mut PhaseTimer,
    ) -> Result<Vm> {
        let namespace = Namespace::create().context("create a network namespace (see `aenv doctor`)")?;
        timer.end("network");
        Vm::spawn(self.vmm.clone(), Some(&self.jail), &self.directory(id), Arc::new(namespace), size, boots)
    }

    pub(crate) async fn connect(&self, vm: &Vm, rules: &Egress) -> Result<Arc<Link>> {
        Link::connect(self.network(), &self.locks, Agent::new(vm.namespace().clone()), rules).await
    }

    pub(crate) async fn abandon<T>(&self, id: &Id, vm: Option<Vm>, error: anyhow::Error) -> Result<T> {
        if let Some(vm) = vm {
            self.volumes.unblocking(id, vm.kill()).await;
        }
        self.release(id).await;
        Err(error)
    }

    async fn take_or_spawn(
        &self,
        id: &Id,
        size: Size,
        origin: Origin<'_>,
        uplink: Uplink<'_>,
        timer: &mut PhaseTimer,
    ) -> Result<(Vm, Option<Arc<Link>>)> {
        if let Uplink::Kept(link) = uplink {
            let (jail, namespace) = (Some(&self.jail), link.namespace.clone());
            return Ok((
                Vm::spawn(self.vmm.clone(), jail, &self.directory(id), namespace, size, None)?,
                None,
            ));
        }
        let boots = if let Origin::Boot(guest) = origin { Some(guest) } else { None };
        while boots.is_none()
            && let Some(Spare { id: own, mut vm, link, lock: _lock, .. }) = self.spares.take(size)
        {
            if !vm.has_exited() && vm.move_to(&self.directory(id)).is_ok() {
                return Ok((vm, Some(link)));
            }
            self.release(&own).await;
        }
        let vm = self.spawn(id, size, boots, timer)?;
        timer.end("vmm");
        Ok((vm, None))
    }

    fn volumes_of(&self, Snapshot { shape, image, disk, memory, .. }: &Snapshot) -> Attach {
        Attach {
            image: image.placements(memory.as_ref().and_then(|memory| memory.modules.as_ref())),
            layers: Layers {
                disk: disk.clone(),
                memory: memory.as_ref().map(|memory| memory.layers.clone()).unwrap_or_default(),
            },
            disk_size: shape.disk_bytes(),
            memory_size: shape.memory_bytes(),
            keep_memory: memory.as_ref().is_some_and(|memory| self.blanks.includes(memory)),
        }
    }
}
