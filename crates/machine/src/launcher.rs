//! Brings together a VMM, its drives and memory, and its network.

use std::sync::Arc;

use aenv_egress::EgressClient;
use aenv_net::{Namespace, Network};
use aenv_storaged::{Attach, Layers};
use aenv_types::{DiskRate, Egress, Platform, Project, Sandbox, SandboxId, Snapshot, VmId};
use aenv_vmm::{Guest, Jail, Origin, Size, Spec, Vm, Vmm};
use anyhow::{Context, Result};

use crate::budget::MemoryBudget;
use crate::error::Error;
use crate::inventory::{Entry, Inventory};
use crate::link::Link;
use crate::machine::{Machine, identity};
use crate::setup::{Grant, ServeVolumes};
use crate::start::{Purpose, Start, Uplink};
use crate::timer::PhaseTimer;
use crate::working_set::WorkingSets;

pub(crate) struct Launcher {
    pub(crate) vmm: Arc<dyn Vmm>,
    pub(crate) platform: Platform,
    pub(crate) jail: Jail,
    pub(crate) network: Network,
    pub(crate) egress: Arc<EgressClient>,
    pub(crate) serve_volumes: ServeVolumes,
    pub(crate) disk_rate: DiskRate,
    pub(crate) inventory: Arc<Inventory>,
    pub(crate) budget: Arc<MemoryBudget>,
    pub(crate) working_sets: WorkingSets,
}

/// A VMM that has been started in a network namespace, and has no guest yet.
pub(crate) struct EmptyVmm {
    entry: Entry,
    pub(crate) vm: Vm,
    /// A pooled VMM is connected already, with the default rules.
    link: Option<Arc<Link>>,
}

/// With whom a VM shares the pages of its memory, by mapping the same file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharing {
    /// With all that start from a base snapshot. That file's page cache is worth keeping after the VM has gone.
    Base,
    /// With the other restores of its snapshot.
    Snapshot,
    /// With the restores of an earlier snapshot, if few pages have changed since.
    Ancestor,
}

/// What came of taking over a sandbox's VM.
pub enum Adoption<M = Machine> {
    Done(M),
    /// This host has no trace of the VM.
    Missing,
    Exited,
    /// The VM runs, but the snapshot that its captures build on is damaged.
    Damaged(String),
}

impl Launcher {
    /// Starts a VMM, in the namespace of a kept link or else in a new one. A failure leaves nothing behind.
    pub(crate) async fn spawn(
        &self,
        sandbox: Option<&SandboxId>,
        size: Size,
        boots: Option<&Guest>,
        kept: Option<&Arc<Link>>,
        timer: &mut PhaseTimer,
    ) -> Result<EmptyVmm> {
        let mut entry = self.inventory.hold(VmId::random(), None)?;
        let spawning = async {
            if let Some(sandbox) = sandbox {
                entry.assign(sandbox).await?;
            }
            let namespace = match kept {
                Some(link) => link.agent.namespace().clone(),
                None => Namespace::create().context("create a network namespace (see `aenv doctor`)")?.into(),
            };
            timer.end("network");
            Vm::spawn(self.vmm.clone(), Some(&self.jail), &entry.directory(), namespace, size, boots)
        };
        let spawned = spawning.await;
        timer.end("vmm");
        match spawned {
            Ok(vm) => Ok(EmptyVmm { entry, vm, link: None }),
            Err(error) => {
                entry.remove(None).await;
                Err(error)
            }
        }
    }

    /// Starts a VMM for the pool, and does all that can be done before its guest is known.
    pub(crate) async fn spawn_connected(&self, size: Size) -> Result<EmptyVmm> {
        let vmm = self.spawn(None, size, None, None, &mut PhaseTimer::start()).await?;
        let rules = Egress::default();
        match tokio::join!(vmm.vm.wait_until_ready(), self.connect(&vmm.vm, None, &rules)) {
            (Ok(()), Ok(link)) => Ok(EmptyVmm { link: Some(link), ..vmm }),
            (Err(error), _) | (_, Err(error)) => {
                vmm.stop().await;
                Err(error)
            }
        }
    }

    /// Loads the guest and connects the network side by side, and then starts the guest. A failure leaves nothing behind.
    pub(crate) async fn launch(
        &self,
        EmptyVmm { entry, vm, link }: EmptyVmm,
        Start { purpose, identity, uplink }: Start<'_>,
        snapshot: Snapshot,
        origin: Origin<'_>,
        sharing: Sharing,
        timer: &mut PhaseTimer,
    ) -> Result<Machine> {
        let storage = self.inventory.storage();
        let loading = async {
            let devices = attachment(&snapshot, sharing == Sharing::Base);
            let takes_overlay = sharing == Sharing::Ancestor && vm.takes_overlay();
            let (files, overlay) = storage.attach(&entry.id, devices, takes_overlay).await?;
            if let (Some(memory), None) = (&snapshot.memory, &overlay) {
                self.working_sets.prefetch(memory, &files.memory);
            }
            entry.record_origin(&snapshot)?;
            timer.end("volumes");
            let spec = Spec {
                origin,
                size: snapshot.shape.into(),
                image: &files.image,
                disk: &files.disk,
                memory: &files.memory,
                overlay: overlay.map(Arc::new),
                changes: &files.changes,
                disk_rate: Some(self.disk_rate),
                saved_disk_rate: snapshot.memory.as_ref().and_then(|memory| memory.disk_rate),
            };
            storage.unless_stalled(&entry.id, vm.load(&spec)).await??;
            timer.end("vmm");
            anyhow::Ok(files.takes_dumps)
        };
        let connecting = async {
            match (uplink, link) {
                (Uplink::Kept(link), _) => Ok(link.clone()),
                (Uplink::New(rules), Some(link)) => {
                    link.reassign(purpose.project(), rules).await.map(|()| link)
                }
                (Uplink::New(rules), None) => self.connect(&vm, purpose.project(), rules).await,
            }
        };
        let (loaded, connected) = tokio::join!(loading, connecting);
        timer.end("network");
        // The guest starts only once it is connected, because it may be in the middle of a DNS lookup.
        let starting = async {
            let may_dump = loaded?;
            let link = connected?;
            match uplink {
                Uplink::New(_) => storage.unless_stalled(&entry.id, vm.start(origin)).await??,
                Uplink::Kept(_) => vm.start(origin).await?,
            }
            Ok((link, may_dump))
        };
        match starting.await {
            Ok((link, may_dump)) => {
                timer.end("vmm");
                let mut machine =
                    Machine::new(entry, vm, link, snapshot, identity).loaded(self.disk_rate, may_dump);
                if let Purpose::Sandbox(grant) = purpose {
                    machine.grant(grant.clone(), &self.serve_volumes);
                }
                machine.register(&self.budget);
                Ok(machine)
            }
            Err(error) => {
                entry.remove(Some(vm)).await;
                Err(error)
            }
        }
    }

    /// Takes over the VM that another process, or a task that has failed, left for `sandbox`.
    /// `stored_origin` is awaited only if the VM's directory does not say what the VM was restored from.
    pub(crate) async fn adopt(
        &self,
        sandbox: &Sandbox,
        stored_origin: impl Future<Output = Result<Snapshot, Error>>,
    ) -> Result<Adoption, Error> {
        let Some(id) = self.inventory.vm_of(&sandbox.id) else { return Ok(Adoption::Missing) };
        let entry = self.inventory.hold(id, Some(sandbox.id.clone())).context("lock the VM")?;
        let Some(vm) = Vm::adopt(self.vmm.clone(), &entry.directory())? else { return Ok(Adoption::Exited) };
        let origin = match self.inventory.origin(&entry.id) {
            Some(origin) => origin,
            None => match stored_origin.await {
                Err(error) if error.is_damage() => return Ok(Adoption::Damaged(error.to_string())),
                origin => origin?,
            },
        };
        let link = self.connect(&vm, Some(&sandbox.project), &sandbox.settings.egress).await?;
        let identity = identity(&sandbox.id, &sandbox.settings, &origin.image.defaults);
        let mut machine = Machine::new(entry, vm, link, origin, identity).adopted();
        machine.grant(Grant::new(&sandbox.project, &sandbox.id, &sandbox.settings), &self.serve_volumes);
        machine.register(&self.budget);
        machine.eviction.allow();
        self.budget.expire_measurement();
        Ok(Adoption::Done(machine))
    }

    /// Ends every VM, and removes all that was put on the host for them.
    pub(crate) async fn close(&self) -> Result<()> {
        for owner in self.inventory.owners(self.inventory.vms(true).await?)? {
            self.inventory.remove(&owner).await;
        }
        self.jail.close();
        self.egress.shut_down().await?;
        self.inventory.storage().shut_down().await?;
        Ok(self.network.close()?)
    }

    async fn connect(&self, vm: &Vm, project: Option<&Project>, rules: &Egress) -> Result<Arc<Link>> {
        Link::connect(&self.egress, self.inventory.locks(), vm.namespace(), project, rules).await
    }
}

impl EmptyVmm {
    /// Says whether it is fit for use. It may have died while it waited in the pool.
    pub(crate) async fn claim(&mut self, sandbox: Option<&SandboxId>) -> bool {
        match sandbox {
            _ if self.vm.is_exiting() => false,
            Some(sandbox) => self.entry.assign(sandbox).await.is_ok(),
            None => true,
        }
    }

    pub(crate) async fn stop(self) {
        self.entry.remove(Some(self.vm)).await;
    }
}

fn attachment(Snapshot { shape, image, disk, memory, .. }: &Snapshot, keep_memory: bool) -> Attach {
    Attach {
        image: image.placements(memory.as_ref()),
        layers: Layers {
            disk: disk.clone(),
            memory: memory.as_ref().map(|memory| memory.layers.clone()).unwrap_or_default(),
        },
        disk_size: shape.disk_bytes(),
        memory_size: shape.memory_bytes(),
        keep_memory,
    }
}
