//! The sandbox's containers by key, which of them is the main service, and what they share.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::container::{Action, Outcome, Statuses};
use aenv_guest_protocol::control::Identity;
use aenv_guest_protocol::service::{MAIN_NAMES, Service};
use aenv_sync::{blocking, lock};
use tokio::sync::watch;

use super::lifecycle::Container;
use super::networks::Networks;
use super::{mounts, stack, top, volumes};
use crate::disk::Disk;
use crate::images::Images;
use crate::journal::Journal;
use crate::process::{Reaper, ResultLog};
use crate::rpc::{Error, Result};

/// No PID is as large as this.
const PID_LIMIT: u32 = 1 << 22;
/// How long a call waits for services that start after a restore.
const UP_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a wake waits for a removal, which then goes on by itself.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Containers {
    pub(super) shared: Arc<Shared>,
    /// False while services start after a restore.
    is_up: watch::Sender<bool>,
}

pub(super) struct Shared {
    pub(super) disk: Disk,
    pub(super) reaper: Reaper,
    pub(super) results: ResultLog,
    pub(super) networks: Arc<Networks>,
    pub(super) statuses: watch::Sender<Statuses>,
    /// Containers mount one at a time, so that none finds a volume that another has half filled.
    pub(super) mounting: tokio::sync::Mutex<()>,
    images: OnceLock<Arc<Images>>,
    /// Oldest first.
    all: Mutex<Vec<Arc<Container>>>,
}

impl Shared {
    pub(super) fn images(&self) -> io::Result<Arc<Images>> {
        self.images.get().cloned().ok_or_else(|| io::Error::other("the sandbox has no root yet"))
    }

    /// Each comes with what makes it a service.
    fn services(&self) -> Vec<(Arc<Container>, Service)> {
        lock(&self.all).iter().filter_map(|it| Some((it.clone(), it.spec()?.service.clone()?))).collect()
    }

    /// Of several that have one name, as they do while Compose replaces one, the newest counts.
    fn named(&self, name: &str) -> Option<Arc<Container>> {
        self.services().into_iter().rfind(|(_, service)| service.name == name).map(|(container, _)| container)
    }

    pub(super) fn main(&self) -> Option<Arc<Container>> {
        let rank = |Service { is_main, name, .. }: &Service| (!is_main, !MAIN_NAMES.contains(&name.as_str()));
        self.named(&self.services().into_iter().min_by_key(|(_, service)| rank(service))?.1.name)
    }
}

impl Containers {
    pub(crate) fn new(disk: Disk, reaper: Reaper, results: ResultLog) -> Self {
        let (networks, statuses, mounting, images, all) = Default::default();
        Self {
            shared: Shared { disk, reaper, results, networks, statuses, mounting, images, all }.into(),
            is_up: watch::Sender::new(true),
        }
    }

    pub(crate) fn set_images(&self, images: Images) {
        let _ = self.shared.images.set(images.into());
    }

    pub(crate) fn images(&self) -> io::Result<Arc<Images>> {
        self.shared.images()
    }

    /// The host's catalog says which containers exist, so any key will do.
    pub(super) fn get(&self, key: &str) -> Arc<Container> {
        let mut all = lock(&self.shared.all);
        all.iter().find(|container| container.key == key).cloned().unwrap_or_else(|| {
            let new = Arc::new(Container::new(key.into(), self.shared.clone()));
            all.push(new.clone());
            new
        })
    }

    pub(super) async fn act(
        &self,
        container: Arc<Container>,
        action: Action,
        command: Option<String>,
    ) -> Result<Outcome> {
        let is_removal = matches!(action, Action::Remove);
        let outcome = container.clone().act(action, command).await?;
        if is_removal {
            lock(&self.shared.all).retain(|other| !Arc::ptr_eq(other, &container));
            self.shared.statuses.send_modify(|statuses| drop(statuses.containers.remove(&container.key)));
        }
        Ok(outcome)
    }

    pub(super) async fn statuses_after(&self, revision: u64) -> Statuses {
        let _ = self.shared.statuses.subscribe().wait_for(|statuses| statuses.revision > revision).await;
        let commands =
            Vec::from_iter(lock(&self.shared.all).iter().flat_map(|it| it.command.borrow().clone()));
        let mut results = self.shared.results.of(commands);
        results.commands.retain(|result| result.ending.is_some());
        Statuses { results, ..self.shared.statuses.borrow().clone() }
    }

    /// Removes those of the containers that exist. A failure is met again at the next wake.
    pub(crate) async fn remove(self: &Arc<Self>, keys: &[String]) {
        let found =
            Vec::from_iter(lock(&self.shared.all).iter().filter(|it| keys.contains(&it.key)).cloned());
        for container in found {
            let this = self.clone();
            let removal = tokio::spawn(async move { this.act(container, Action::Remove, None).await });
            let _ = tokio::time::timeout(REMOVAL_TIMEOUT, removal).await;
        }
    }

    pub(crate) fn note_wake(&self, now: Duration) {
        lock(&self.shared.all).iter().for_each(|container| container.note_wake());
        let now = now.as_micros().try_into().unwrap_or(0);
        self.shared.statuses.send_modify(|statuses| statuses.revision = now.max(statuses.revision + 1));
    }

    /// With no name this is the main service, unless the sandbox has none.
    pub(crate) fn service(&self, name: Option<&str>) -> Result<Option<Arc<Container>>> {
        let Some(name) = name else { return Ok(self.shared.main()) };
        self.shared.named(name).map(Some).ok_or_else(|| {
            let names = Vec::from_iter(self.shared.services().into_iter().map(|(_, service)| service.name));
            Error::new(
                Code::InvalidArgument,
                format!("the sandbox has no service {name:?}: choose among {names:?}"),
            )
        })
    }

    /// The service that a port of the sandbox leads to, and that service's own port.
    pub(crate) fn serving(&self, port: u16) -> Option<(Arc<Container>, u16)> {
        let published = |(container, service): (_, Service)| {
            Some((container, service.ports.iter().find(|(outer, _)| *outer == port)?.1))
        };
        self.shared.services().into_iter().find_map(published).or_else(|| Some((self.shared.main()?, port)))
    }

    /// A command of the main service goes by the PID that it has there. The others get numbers that cannot clash.
    pub(crate) fn shown_pid(&self, service: &Container, pid: u32) -> u32 {
        let is_main = self.shared.main().is_some_and(|main| main.key == service.key);
        if is_main { top::inner_pid(pid) } else { PID_LIMIT + pid }
    }

    pub(crate) fn addresses(&self) -> Vec<IpAddr> {
        self.shared.networks.all_addresses()
    }

    /// Gives the main service the mount that the agent has at `place`.
    pub(crate) fn show_in_main(&self, place: &Path) -> io::Result<()> {
        let namespace = self.shared.main().and_then(|main| main.mounts_of_runs());
        namespace.map_or(Ok(()), |namespace| mounts::show_in(&namespace, place))
    }

    /// Takes in the services that the disk has. Those of a Compose file start in the background.
    pub(crate) async fn restore_services(
        self: &Arc<Self>,
        identity: &Identity,
        journal: Journal,
    ) -> io::Result<()> {
        if !identity.has_services {
            return Ok(());
        }
        let (disk, networks) = (self.shared.disk.path().await?, self.shared.networks.clone());
        let mut specs = blocking(move || {
            // The modules are loaded now so that cached memory has them. A service that needs them reports a failure.
            let _ = networks.prepare();
            volumes::stored_specs(&disk)
        })
        .await?;
        specs.iter().for_each(|spec| self.get(&spec.key).set_spec(spec.clone().into()));
        self.remove(&identity.removed_services).await;
        specs.retain(|spec| !identity.removed_services.contains(&spec.key));
        specs.retain(|spec| spec.service.as_ref().is_some_and(|service| service.starts_with_sandbox));
        self.is_up.send_replace(specs.is_empty());
        let this = self.clone();
        tokio::spawn(async move {
            let on_failure = |error: Error| {
                journal.warn(&error.0.message);
                Ok(())
            };
            let _ = stack::up(&this, specs, &on_failure).await;
            this.is_up.send_replace(true);
        });
        Ok(())
    }

    pub(crate) async fn until_up(&self) {
        let _ = tokio::time::timeout(UP_TIMEOUT, self.is_up.subscribe().wait_for(|is_up| *is_up)).await;
    }
}
