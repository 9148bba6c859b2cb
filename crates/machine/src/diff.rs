//! How the files of two snapshots differ. Times do not count, and prove nothing: files that may differ are read.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::container::Spec;
use aenv_guest_protocol::inspect::{DIGEST_PATH, Entry, LIST_PATH};
use aenv_guest_protocol::process::Blob;
use aenv_guest_protocol::service;
use aenv_sync::InUse;
use aenv_types::{Project, Snapshot};
use anyhow::ensure;
use bytes::Bytes;
use libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::additions::content_of;
use crate::error::{Error, Result};
use crate::machines::Machines;
use crate::reader::{Reader, files_of};

const PATHS_AT_ONCE: usize = 64;
const REPLY_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_REPLY: usize = 64 << 20;
const MAX_CHANGES: usize = 200_000;
/// The most memory for the paths that have changed or are still to be compared.
const MAX_BYTES: usize = 256 << 20;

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
    /// `file`, `directory`, `symlink` or `other`: what it is, or was if it is deleted.
    pub file_type: &'static str,
    pub difference: Difference,
}

pub enum Difference {
    Added,
    Deleted,
    /// Some of `type`, `content`, `mode`, `owner` and `attributes`.
    Changed(Vec<&'static str>),
}

struct Walk {
    readers: [Reader; 2],
    /// If so, a file that neither side has written is the same on both.
    has_one_image: bool,
    scope: PathBuf,
    /// The directories still to be listed, each with the sides that have it.
    directories: Vec<(PathBuf, [bool; 2])>,
    /// The files that have one size on both sides and must be read, each with how it is already known to differ.
    suspects: Vec<(PathBuf, Vec<&'static str>)>,
    changes: Vec<Change>,
    bytes: usize,
}

pub struct Differ {
    machines: Arc<Machines>,
    /// Each project has its own turns, because a diff waits for guests.
    turns: InUse<Project, Semaphore>,
}

impl Differ {
    pub fn new(machines: Arc<Machines>) -> Self {
        Self { machines, turns: InUse::default() }
    }

    /// Returns the changes in the order of their paths.
    pub async fn diff(
        &self,
        project: &Project,
        Comparison { old, new, path, service }: Comparison,
    ) -> Result<Vec<Change>> {
        let machines = &self.machines;
        let has_services = old.image.has_services || new.image.has_services;
        let mut has_one_image =
            old.image.layers.iter().map(content_of).eq(new.image.layers.iter().map(content_of));
        let (old, new) =
            tokio::try_join!(files_of(machines, project, old), files_of(machines, project, new))?;
        // A diff has two VMs that no quota counts, and much of the server's memory.
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let turns = self.turns.get_or(project.clone(), || Semaphore::new(cpus).into());
        let _turn = turns.acquire().await;
        let readers =
            tokio::try_join!(Reader::start(machines, project, old), Reader::start(machines, project, new))?;
        let readers = <[Reader; 2]>::from(readers);
        if has_services {
            has_one_image &= expose_services(&readers, service).await?;
        }
        let mut walk = Walk {
            readers,
            has_one_image,
            scope: path,
            directories: vec![("/".into(), [true; 2])],
            suspects: Vec::new(),
            changes: Vec::new(),
            bytes: 0,
        };
        while !walk.directories.is_empty() {
            walk.list().await?;
        }
        while !walk.suspects.is_empty() {
            walk.digest().await?;
        }
        walk.changes.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(walk.changes)
    }
}

/// A service that only the newer side has is compared with its image. Says whether each has one image on both sides.
async fn expose_services(readers: &[Reader; 2], only: Option<Spec>) -> Result<bool> {
    let mut sides = [BTreeMap::new(), BTreeMap::new()];
    for (reader, services) in readers.iter().zip(&mut sides) {
        let specs = match &only {
            Some(spec) => vec![spec.clone()],
            None => ask(reader, service::LIST_PATH, &()).await?,
        };
        services.extend(specs.into_iter().filter_map(|spec| Some((spec.service.clone()?.name, spec))));
    }
    let [mut old, new] = sides;
    new.iter().for_each(|(name, spec)| _ = old.entry(name.clone()).or_insert_with(|| spec.clone()));
    for (reader, services) in readers.iter().zip([&old, &new]) {
        ask::<()>(reader, service::EXPOSE_PATH, &Vec::from_iter(services.values())).await?;
    }
    let image = |spec: &Spec| spec.service.as_ref().map(|service| service.image.clone());
    Ok(new.iter().all(|(name, spec)| image(spec) == image(&old[name])))
}

async fn ask<T: DeserializeOwned>(
    reader: &Reader,
    route: &str,
    message: &impl Serialize,
) -> anyhow::Result<T> {
    let machine = reader.machine();
    machine.while_alive(machine.agent().ask(route, message, REPLY_TIMEOUT, MAX_REPLY)).await
}

impl Walk {
    async fn list(&mut self) -> Result<()> {
        let batch = self.directories.split_off(self.directories.len().saturating_sub(PATHS_AT_ONCE));
        let paths =
            [0, 1].map(|side| batch.iter().filter(|(_, has)| has[side]).map(|(path, _)| &**path).collect());
        let mut listings = self.ask::<Vec<Entry>>(LIST_PATH, paths).await?.map(Vec::into_iter);
        for (directory, has) in batch {
            let mut by_name: BTreeMap<Bytes, [Option<Entry>; 2]> = BTreeMap::new();
            for side in [0, 1].into_iter().filter(|side| has[*side]) {
                for entry in listings[side].next().unwrap_or_default() {
                    let name = entry.name.0.clone();
                    by_name.entry(name).or_default()[side] = Some(entry);
                }
            }
            for (name, sides) in by_name {
                self.compare(directory.join(OsStr::from_bytes(&name)), sides)?;
            }
        }
        Ok(())
    }

    fn compare(&mut self, path: PathBuf, sides: [Option<Entry>; 2]) -> Result<()> {
        let is_untouched = sides.iter().all(|entry| entry.as_ref().is_some_and(|entry| !entry.is_written));
        let leads_to_scope = self.scope.starts_with(&path);
        if !leads_to_scope && ((is_untouched && self.has_one_image) || !path.starts_with(&self.scope)) {
            return Ok(());
        }
        // An empty answer would read as "nothing has changed there".
        if let (true, [Some(old), Some(new)]) = (leads_to_scope, &sides)
            && [old.mode & S_IFMT, new.mode & S_IFMT] == [S_IFLNK; 2]
            && old.target == new.target
        {
            let link = path.display();
            return Err(Error::Invalid(format!(
                "{link} is a link, and none is followed: give the path that it leads to"
            )));
        }
        self.bytes += size_of::<Change>() + path.as_os_str().len();
        if self.bytes > MAX_BYTES || self.changes.len() >= MAX_CHANGES {
            return Err(Error::Invalid(format!(
                "the two are over the limit of {MAX_CHANGES} changes, or of 256 MiB of paths: compare one path at a time"
            )));
        }
        let are_directories =
            sides.each_ref().map(|entry| entry.as_ref().is_some_and(|it| it.mode & S_IFMT == S_IFDIR));
        if are_directories.contains(&true) {
            self.directories.push((path.clone(), are_directories));
        }
        match sides {
            _ if is_untouched && self.has_one_image => {}
            [Some(old), Some(new)]
                if [old.mode & S_IFMT, new.mode & S_IFMT] == [S_IFREG; 2] && old.size == new.size =>
            {
                self.suspects.push((path, aspects(&old, &new)));
            }
            [Some(old), Some(new)] => self.note(path, new.mode, Difference::Changed(aspects(&old, &new))),
            [None, Some(new)] => self.note(path, new.mode, Difference::Added),
            [Some(old), None] => self.note(path, old.mode, Difference::Deleted),
            [None, None] => {}
        }
        Ok(())
    }

    async fn digest(&mut self) -> Result<()> {
        let batch = self.suspects.split_off(self.suspects.len().saturating_sub(PATHS_AT_ONCE));
        let paths: Vec<_> = batch.iter().map(|(path, _)| &**path).collect();
        let [old, new] = self.ask::<Blob>(DIGEST_PATH, [paths.clone(), paths]).await?;
        for ((path, mut aspects), (old, new)) in batch.into_iter().zip(old.iter().zip(&new)) {
            if old != new {
                aspects.insert(0, "content");
            }
            self.note(path, S_IFREG, Difference::Changed(aspects));
        }
        Ok(())
    }

    fn note(&mut self, path: PathBuf, mode: u32, difference: Difference) {
        let file_type = match mode & S_IFMT {
            S_IFREG => "file",
            S_IFDIR => "directory",
            S_IFLNK => "symlink",
            _ => "other",
        };
        if !matches!(&difference, Difference::Changed(aspects) if aspects.is_empty()) {
            self.changes.push(Change { path, file_type, difference });
        }
    }

    /// Gives one answer for each path.
    async fn ask<T: DeserializeOwned>(
        &self,
        route: &str,
        [old, new]: [Vec<&Path>; 2],
    ) -> Result<[Vec<T>; 2]> {
        let ask_side = async |side: usize, paths: Vec<&Path>| {
            let paths: Vec<_> =
                paths.iter().map(|path| Blob(Bytes::copy_from_slice(path.as_os_str().as_bytes()))).collect();
            let answers: Vec<T> = ask(&self.readers[side], route, &paths).await?;
            ensure!(answers.len() == paths.len(), "the guest has left files out");
            Ok(answers)
        };
        Ok(tokio::try_join!(ask_side(0, old), ask_side(1, new))?.into())
    }
}

fn aspects(old: &Entry, new: &Entry) -> Vec<&'static str> {
    if old.mode & S_IFMT != new.mode & S_IFMT {
        return vec!["type"];
    }
    let all = [
        ("content", (old.size, &old.target) != (new.size, &new.target)),
        ("mode", old.mode != new.mode),
        ("owner", old.owner != new.owner),
        ("attributes", old.attributes != new.attributes),
    ];
    all.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name).collect()
}
