//! How the files of two snapshots differ: as a list, as a patch, or as changes to make to a third.

mod apply;
mod patch;
mod selection;
mod walk;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_guest_protocol::container::Spec;
use aenv_guest_protocol::inspect::Entry;
use aenv_guest_protocol::service;
use aenv_sync::InUse;
use aenv_types::{Keep, Placing, Project, Snapshot};
use libc::{S_IFDIR, S_IFLNK, S_IFREG};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::apply::LeftOut;
pub use self::selection::Selection;
use self::walk::Walk;
use crate::additions::{Addition, content_of};
use crate::error::Result;
use crate::machines::Machines;
use crate::reader::{Reader, files_of};
use crate::timer::PhaseTimer;

pub struct Comparison {
    pub old: Snapshot,
    pub new: Snapshot,
    /// Only this path is compared, with what is within it and the directories that lead to it.
    pub path: PathBuf,
    /// In a snapshot that has services, each one's files are under `/NAME`. This is the only one to show, if any.
    pub service: Option<Spec>,
}

pub struct Change {
    pub path: PathBuf,
    pub difference: Difference,
    /// The old entry and the new.
    sides: Box<[Option<Entry>; 2]>,
}

impl Change {
    /// `file`, `directory`, `symlink` or `other`: what it is, or was if it is deleted.
    pub fn file_type(&self) -> &'static str {
        match self.sides.iter().flatten().last().map(Entry::file_type) {
            Some(S_IFREG) => "file",
            Some(S_IFDIR) => "directory",
            Some(S_IFLNK) => "symlink",
            _ => "other",
        }
    }
}

pub enum Difference {
    Added,
    Deleted,
    /// Some of `type`, `content`, `mode`, `owner` and `attributes`.
    Changed(Vec<&'static str>),
}

pub struct Differ {
    machines: Arc<Machines>,
    /// Each project has its own turns, because a diff waits for guests.
    turns: InUse<Project, Semaphore>,
}

/// Two VMs that show the old files and the new.
struct Sides {
    readers: [Reader; 2],
    /// If so, a file that neither side has written is the same on both.
    has_one_image: bool,
    _turn: Option<OwnedSemaphorePermit>,
}

impl Differ {
    pub fn new(machines: Arc<Machines>) -> Self {
        Self { machines, turns: InUse::default() }
    }

    /// Returns the changes in the order of their paths.
    pub async fn diff(&self, project: &Project, comparison: Comparison) -> Result<Vec<Change>> {
        let scope = comparison.path.clone();
        let sides = self.open(project, comparison).await?;
        Ok(Walk::new(&sides, scope, None).run().await?.changes)
    }

    /// Returns the changes as `git apply` takes them, with paths from the directory that was compared.
    pub async fn patch(&self, project: &Project, comparison: Comparison) -> Result<Vec<u8>> {
        let scope = comparison.path.clone();
        let sides = self.open(project, comparison).await?;
        let changes = Walk::new(&sides, scope.clone(), None).run().await?.changes;
        patch::make(&sides.readers, &scope, changes).await
    }

    /// Returns the files of `template` with the selected changes, and the changes that were left out. The layers
    /// `over_root` are added first, so that no change can hide or move their files.
    pub async fn apply(
        &self,
        project: &Project,
        comparison: Comparison,
        template: Snapshot,
        over_root: &[Addition],
        mut selection: Selection,
    ) -> Result<(Snapshot, LeftOut)> {
        let mut template = files_of(&self.machines, project, template).await?;
        add_included_layers(&mut template, &comparison.old, &selection);
        over_root.iter().try_for_each(|layer| layer.add_to(&mut template))?;
        let is_old_side = comparison.old.is_whole_on_disk()
            && template == Snapshot { memory: None, ..comparison.old.clone() };
        let scope = comparison.path.clone();
        let sides = self.open(project, comparison).await?;
        let own = match is_old_side {
            true => None,
            false => Some(Reader::start(&self.machines, project, template.clone()).await?),
        };
        selection.resolve_layers(own.as_ref().unwrap_or(&sides.readers[0])).await?;
        let found = Walk::new(&sides, scope, Some(&selection)).run().await?;

        let [old, new] = sides.readers;
        let mut target = own.unwrap_or(old);
        let left_out = apply::apply(&new, &target, found, &selection).await?;
        let captured =
            self.machines.capture(target.machine_mut(), Keep::DiskOnly, &mut PhaseTimer::start()).await?;
        Ok((Snapshot { disk: captured.disk, ..template }, left_out))
    }

    async fn open(
        &self,
        project: &Project,
        Comparison { old, new, service, .. }: Comparison,
    ) -> Result<Sides> {
        let machines = &self.machines;
        let has_services = old.image.has_services || new.image.has_services;
        let mut has_one_image =
            old.image.layers.iter().map(content_of).eq(new.image.layers.iter().map(content_of));
        let (old, new) =
            tokio::try_join!(files_of(machines, project, old), files_of(machines, project, new))?;
        // A diff has two VMs that no quota counts, and much of the server's memory.
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let turns = self.turns.get_or(project.clone(), || Semaphore::new(cpus).into());
        let _turn = turns.acquire_owned().await.ok();
        let readers =
            tokio::try_join!(Reader::start(machines, project, old), Reader::start(machines, project, new))?;
        let readers = <[Reader; 2]>::from(readers);
        if has_services {
            has_one_image &= expose_services(&readers, service).await?;
        }
        Ok(Sides { readers, has_one_image, _turn })
    }
}

/// Changes within a layer make sense only on that layer, so the template gets those of `old` that are at an included path.
fn add_included_layers(template: &mut Snapshot, old: &Snapshot, selection: &Selection) {
    for image in old.image.layers.chunk_by(|_, next| next.added.is_none()) {
        if let Some(Placing { path: Some(path), id }) = &image[0].added
            && path != "/"
            && selection.may_include_within(path.as_ref())
            && template.image.added(id.as_str()).is_none()
        {
            template.image.layers.extend_from_slice(image);
        }
    }
}

/// A service that only the newer side has is compared with its image. Says whether each has one image on both sides.
async fn expose_services(readers: &[Reader; 2], only: Option<Spec>) -> Result<bool> {
    let mut sides = [BTreeMap::new(), BTreeMap::new()];
    for (reader, services) in readers.iter().zip(&mut sides) {
        let specs = match &only {
            Some(spec) => vec![spec.clone()],
            None => reader.ask(service::LIST_PATH, &()).await?,
        };
        services.extend(specs.into_iter().filter_map(|spec| Some((spec.service.clone()?.name, spec))));
    }
    let [mut old, new] = sides;
    new.iter().for_each(|(name, spec)| _ = old.entry(name.clone()).or_insert_with(|| spec.clone()));
    for (reader, services) in readers.iter().zip([&old, &new]) {
        reader.ask::<()>(service::EXPOSE_PATH, &Vec::from_iter(services.values())).await?;
    }
    let image = |spec: &Spec| spec.service.as_ref().map(|service| service.image.clone());
    Ok(new.iter().all(|(name, spec)| image(spec) == image(&old[name])))
}
