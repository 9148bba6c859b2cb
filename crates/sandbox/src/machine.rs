//! A sandbox's VM while it runs.

use std::sync::Arc;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::control::{Addition, Identity, Mount, Partition};
use aenv_types::{Id, ImageLayer, Sandbox, Snapshot};
use aenv_vmm::Vm;
use anyhow::{Result, anyhow};

use crate::agent::Rebuff;
use crate::eviction::Eviction;
use crate::link::Link;
use crate::locks::Lock;
use crate::{Agent, Error};

pub(crate) struct Machine {
    pub(crate) id: Id,
    pub(crate) vm: Vm,
    pub(crate) link: Arc<Link>,
    /// Gives every capture its shape and image.
    pub(crate) origin: Snapshot,
    /// Those of the kernel that it runs.
    pub(crate) modules: Option<ImageLayer>,
    /// What its next wake tells the guest.
    pub(crate) identity: Identity,
    pub(crate) eviction: Eviction,
    /// False from the moment the guest may have stood still until it has been woken.
    awake: bool,
    /// Whether its balloon may be inflated.
    is_squeezed: bool,
    /// Without it, the VM is swept away as a leftover unless a record says that it runs.
    pub(crate) lock: Lock,
}

impl Machine {
    pub(crate) fn new(
        (id, lock): (&Id, Lock),
        vm: Vm,
        link: Arc<Link>,
        origin: Snapshot,
        modules: Option<ImageLayer>,
        identity: Identity,
    ) -> Self {
        Self {
            id: id.clone(),
            vm,
            link,
            origin,
            modules,
            identity,
            eviction: Eviction::default(),
            awake: false,
            is_squeezed: false,
            lock,
        }
    }

    pub(crate) fn agent(&self) -> &Agent {
        &self.link.agent
    }

    /// As one that an earlier server ran is.
    pub(crate) fn maybe_squeezed(self) -> Self {
        Self { is_squeezed: true, ..self }
    }

    /// Inflates its balloon, until the next caller or capture. With 0, deflates it.
    pub(crate) async fn squeeze(&mut self, mib: u32) -> Result<()> {
        if self.is_squeezed || mib > 0 {
            self.is_squeezed = true;
            self.vm.set_balloon(self.origin.shape.into(), mib).await?;
            self.is_squeezed = mib > 0;
        }
        Ok(())
    }

    /// A guest that has no balloon refuses this, and can do without it.
    async fn relax(&mut self) {
        if let Err(error) = self.squeeze(0).await {
            tracing::warn!("sandbox {}: {error:#}", self.id);
            self.is_squeezed = false;
        }
    }

    /// The guest's next wake thaws it.
    pub(crate) async fn freeze_disk(&mut self) -> Result<()> {
        self.awake = false;
        self.while_alive(self.agent().freeze()).await
    }

    pub(crate) async fn stand_still(&mut self) -> Result<()> {
        self.relax().await;
        self.awake = false;
        self.vm.pause().await
    }

    /// Makes the guest fit for callers, unless it is already.
    pub(crate) async fn proceed(&mut self) -> Result<()> {
        if !self.awake {
            self.vm.resume().await?;
            self.wake().await?;
        }
        self.relax().await;
        Ok(())
    }

    pub(crate) async fn wake(&mut self) -> Result<()> {
        self.while_alive(self.agent().wake(&self.identity)).await?;
        self.awake = true;
        Ok(())
    }

    pub(crate) async fn mount(&self) -> crate::Result<()> {
        let (image, modules) = (&self.origin.image, self.modules.as_ref());
        let places = image.placements(modules).into_iter().zip(image.layers.iter().chain(modules));
        let mut layers: Vec<_> = places
            .map(|(place, layer)| Partition {
                offset: place.offset,
                size: layer.size,
                filesystem: place.registry_image.map(|registry_image| registry_image.filesystem),
                added: layer
                    .added
                    .as_ref()
                    .map(|it| Addition { path: it.path.clone(), name: it.id.to_string() }),
            })
            .collect();
        let modules = modules.and_then(|_| layers.pop());
        let has_additions = layers.iter().any(|layer| layer.added.is_some());
        let mounting = async {
            let Err(error) = self.agent().mount(&Mount { layers, modules }).await else { return Ok(Ok(())) };
            match Rebuff::within(&error).filter(|reply| has_additions && reply.code == Code::InvalidArgument)
            {
                Some(reply) => {
                    Ok(Err(Error::Invalid(format!("cannot {}: give it another path", reply.message))))
                }
                None => Err(error),
            }
        };
        self.while_alive(mounting).await?
    }

    pub(crate) async fn while_alive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::select! {
            outcome = work => outcome,
            _ = self.vm.exited() => Err(anyhow!("the VM exited")),
        };
        outcome.map_err(|error| anyhow!("{error:#}. {}", self.vm.last_words()))
    }
}

pub(crate) fn identity(sandbox: &Sandbox, snapshot: &Snapshot) -> Identity {
    let defaults = snapshot.image.defaults.clone();
    let own = [
        ("E2B_SANDBOX", "true"),
        ("E2B_SANDBOX_ID", sandbox.id.as_str()),
        ("E2B_TEMPLATE_ID", sandbox.settings.public_template_id()),
    ];
    let mut env = defaults.env;
    env.extend(sandbox.settings.env.clone());
    env.extend(own.map(|(name, value)| (name.into(), value.into())));
    Identity { env, user: defaults.user, working_dir: defaults.working_dir, has_services: true }
}
