//! Finds the files that differ. Times do not count, and prove nothing: files that may differ are read.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aenv_guest_protocol::inspect::{DIGEST_PATH, Entry, LIST_PATH};
use aenv_guest_protocol::process::Blob;
use bytes::Bytes;
use libc::{S_IFDIR, S_IFLNK, S_IFREG};
use serde::de::DeserializeOwned;

use super::selection::Selection;
use super::{Change, Difference, Sides};
use crate::error::{Error, Result};

const PATHS_AT_ONCE: usize = 64;
const MAX_CHANGES: usize = 200_000;
/// The most memory for the paths that have changed or are still to be compared.
const MAX_BYTES: usize = 256 << 20;
/// How many changes outside a selection are looked for. No number of them may make the walk fail.
pub(super) const MAX_LEFT_OUT: usize = 1000;

pub(super) struct Walk<'a> {
    sides: &'a Sides,
    scope: PathBuf,
    selection: Option<&'a Selection>,
    /// The directories still to be listed, each with the sides that have it.
    directories: Vec<(PathBuf, [bool; 2])>,
    /// The files that have one size on both sides and must be read, each with how it is already known to differ.
    suspects: Vec<Change>,
    found: Found,
    unselected: usize,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Found {
    /// In the order of their paths. A directory that is added or deleted outside the selection stands for its content.
    pub(super) changes: Vec<Change>,
    /// Whether there may be more outside the selection.
    pub(super) is_truncated: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(sides: &'a Sides, scope: PathBuf, selection: Option<&'a Selection>) -> Self {
        let directories = vec![("/".into(), [true; 2])];
        let found = Found::default();
        Self { sides, scope, selection, directories, suspects: Vec::new(), found, unselected: 0, bytes: 0 }
    }

    pub(super) async fn run(mut self) -> Result<Found> {
        while !self.directories.is_empty() {
            self.list().await?;
        }
        while !self.suspects.is_empty() {
            self.digest().await?;
        }
        self.found.changes.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(self.found)
    }

    async fn list(&mut self) -> Result<()> {
        let batch = self.directories.split_off(self.directories.len().saturating_sub(PATHS_AT_ONCE));
        let paths =
            [0, 1].map(|side| batch.iter().filter(|(_, has)| has[side]).map(|(path, _)| &**path).collect());
        let mut listings = self.ask::<Option<Vec<Entry>>>(LIST_PATH, paths).await?.map(Vec::into_iter);
        for (index, (directory, has)) in batch.into_iter().enumerate() {
            let listed =
                [0, 1].map(|side| if has[side] { listings[side].next().flatten() } else { Some(Vec::new()) });
            match listed {
                [Some(old), Some(new)] => self.compare_all(&directory, [old, new])?,
                // Those before it have filled the reply.
                _ if index > 0 => self.directories.push((directory, has)),
                _ if self.selection.is_some_and(|it| !it.may_include_within(&directory)) => {
                    self.found.is_truncated = true
                }
                _ => {
                    return Err(self.too_many(&format!("{} has too many files to list", directory.display())));
                }
            }
        }
        Ok(())
    }

    fn compare_all(&mut self, directory: &Path, listings: [Vec<Entry>; 2]) -> Result<()> {
        let mut by_name: BTreeMap<Bytes, [Option<Entry>; 2]> = BTreeMap::new();
        for (side, listing) in listings.into_iter().enumerate() {
            for entry in listing {
                let name = entry.name.0.clone();
                by_name.entry(name).or_default()[side] = Some(entry);
            }
        }
        by_name
            .into_iter()
            .try_for_each(|(name, sides)| self.compare(directory.join(OsStr::from_bytes(&name)), sides))
    }

    fn compare(&mut self, path: PathBuf, sides: [Option<Entry>; 2]) -> Result<()> {
        let is_untouched = self.sides.has_one_image
            && sides.iter().all(|entry| entry.as_ref().is_some_and(|entry| !entry.is_written));
        let leads_to_scope = self.scope.starts_with(&path);
        if !leads_to_scope && (is_untouched || !path.starts_with(&self.scope)) {
            return Ok(());
        }
        let types = sides.each_ref().map(|entry| entry.as_ref().map(Entry::file_type));
        // An empty answer would read as "nothing has changed there".
        if let (true, [Some(old), Some(new)]) = (leads_to_scope, &sides)
            && types == [Some(S_IFLNK); 2]
            && old.target == new.target
        {
            let link = path.display();
            return Err(Error::Invalid(format!(
                "{link} is a link, and none is followed: give the path that it leads to"
            )));
        }
        let is_selected = self.selection.is_none_or(|selection| selection.refusal(&path).is_none());
        let has_enough = !is_selected && self.unselected >= MAX_LEFT_OUT;
        let are_directories = types.map(|kind| kind == Some(S_IFDIR));
        let may_hold_selected = self.selection.is_none_or(|selection| selection.may_include_within(&path));
        if are_directories.contains(&true)
            && (may_hold_selected || (are_directories == [true; 2] && !has_enough))
        {
            self.count(&path)?;
            self.directories.push((path.clone(), are_directories));
        }
        self.found.is_truncated |= has_enough;
        if has_enough || is_untouched {
            return Ok(());
        }

        let (difference, must_read) = match &sides {
            [Some(old), Some(new)] => {
                (Difference::Changed(aspects(old, new)), types == [Some(S_IFREG); 2] && old.size == new.size)
            }
            [None, _] => (Difference::Added, false),
            [_, None] => (Difference::Deleted, false),
        };
        let change = Change { path, difference, sides: sides.into() };
        if must_read || differs(&change) {
            self.count(&change.path)?;
            self.unselected += usize::from(!is_selected && (differs(&change) || self.sides.has_one_image));
            if must_read { &mut self.suspects } else { &mut self.found.changes }.push(change);
        }
        Ok(())
    }

    fn count(&mut self, path: &Path) -> Result<()> {
        self.bytes += size_of::<(Change, [Entry; 2])>() + path.as_os_str().len();
        if self.bytes > MAX_BYTES || self.found.changes.len() >= MAX_CHANGES {
            return Err(self.too_many(&format!(
                "the two are over the limit of {MAX_CHANGES} changes, or of 256 MiB of paths"
            )));
        }
        Ok(())
    }

    fn too_many(&self, cause: &str) -> Error {
        let remedy = if self.selection.is_some() { "include fewer" } else { "compare one path at a time" };
        Error::TooManyChanges(format!("{cause}: {remedy}"))
    }

    async fn digest(&mut self) -> Result<()> {
        let batch = self.suspects.split_off(self.suspects.len().saturating_sub(PATHS_AT_ONCE));
        let paths: Vec<_> = batch.iter().map(|change| &*change.path).collect();
        let [old, new] = self.ask::<Blob>(DIGEST_PATH, [paths.clone(), paths]).await?;
        for (mut change, (old, new)) in batch.into_iter().zip(old.iter().zip(&new)) {
            if let (Difference::Changed(aspects), true) = (&mut change.difference, old != new) {
                aspects.insert(0, "content");
            }
            self.found.changes.extend(Some(change).filter(differs));
        }
        Ok(())
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        route: &str,
        [old, new]: [Vec<&Path>; 2],
    ) -> Result<[Vec<T>; 2]> {
        let readers = &self.sides.readers;
        Ok(tokio::try_join!(readers[0].ask_each(route, old), readers[1].ask_each(route, new))?.into())
    }
}

fn differs(change: &Change) -> bool {
    !matches!(&change.difference, Difference::Changed(aspects) if aspects.is_empty())
}

fn aspects(old: &Entry, new: &Entry) -> Vec<&'static str> {
    if old.file_type() != new.file_type() {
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
