//! The directory that `COPY` reads, less what `.dockerignore` hides. No path or link leads out of it.

mod ignore;
mod upload;

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};

use self::ignore::{Ignore, wildcard};
pub use self::upload::Upload;
use self::upload::unreadable;
pub(crate) use self::upload::{Item, is_archive};
use crate::text::components;

/// The most links that one path may lead through, as in Linux.
const MAX_LINKS: usize = 40;

/// The paths that its methods take and give are relative to its root.
pub(crate) struct Context {
    root: PathBuf,
    ignore: Ignore,
}

/// Leaves out the names that `patterns` match, which are as in `.dockerignore`.
pub(crate) fn exclude(items: Vec<Item>, patterns: &[String]) -> Result<Vec<Item>> {
    let excluded = Ignore::of_patterns(patterns)?;
    Ok(items.into_iter().filter_map(|item| item.retain(|name| !excluded.hides(name))).collect())
}

impl Context {
    pub(crate) fn open(root: &Path, dockerfile: &Path) -> Result<Self> {
        ensure!(root.is_dir(), "the context {} is not a directory: check the path", root.display());
        let files = [dockerfile.with_added_extension("dockerignore"), root.join(".dockerignore")];
        let ignore = files.iter().find(|file| file.exists()).map(|file| Ignore::read(file)).transpose()?;
        Ok(Self { root: root.into(), ignore: ignore.unwrap_or_default() })
    }

    /// A context that hides nothing.
    pub(crate) fn whole(root: PathBuf) -> Self {
        Self { root, ignore: Ignore::default() }
    }

    /// For `COPY --parents`: what matches, with its parents from the root or from a `/./` on. `**` spans directories.
    pub(crate) fn select_with_parents(&self, source: &str) -> Result<Vec<Item>> {
        if !source.contains(['*', '?', '[']) {
            self.select(source)?;
        }
        let (pivot, pattern) = source.split_once("/./").unwrap_or(("", source));
        let wanted = Ignore::of_patterns(&[pattern.into()])?;
        let is_wanted = |name: &Path| components(pattern).is_empty() || wanted.hides(name);
        Ok(self.select(pivot)?.into_iter().filter_map(|item| item.retain(is_wanted)).collect())
    }

    /// As in Docker, a pattern may match nothing, and a plain path must exist. A link that is itself named is followed.
    pub(crate) fn select(&self, source: &str) -> Result<Vec<Item>> {
        let path: PathBuf = components(source).iter().collect();
        if let Some(item) = self.item(&path)? {
            Ok(vec![item])
        } else if source.contains(['*', '?', '[']) {
            self.matches(source)?.iter().filter_map(|path| self.item(path).transpose()).collect()
        } else if self.root.join(self.resolve(&path)?).exists() {
            bail!("{source} is hidden by {}: change that, or copy something else", self.ignore.file.display())
        } else {
            let root = self.root.display();
            bail!("the context {root} has no {source}: check the path, or choose another context")
        }
    }

    fn matches(&self, pattern: &str) -> Result<Vec<PathBuf>> {
        let mut paths = vec![PathBuf::new()];
        for part in components(pattern) {
            let part = wildcard(part)?;
            for parent in std::mem::take(&mut paths) {
                let directory = self.resolve(&parent)?;
                if self.root.join(&directory).is_dir() && !self.ignore.hides_all_in(&directory) {
                    let names = self.children(&directory)?.into_iter();
                    let names = names.filter(|name| part.matches(&name.to_string_lossy()));
                    paths.extend(names.map(|name| parent.join(name)));
                }
            }
        }
        Ok(paths)
    }

    fn item(&self, written: &Path) -> Result<Option<Item>> {
        let real = self.resolve(written)?;
        let path = self.root.join(&real);
        let is_hidden = self.ignore.hides(&real) || self.ignore.hides(written);
        if path.is_dir() {
            let mut names = Vec::new();
            self.walk(&real, Path::new(""), &mut names)?;
            return Ok((!is_hidden || !names.is_empty()).then_some(Item::Directory { path, names }));
        }
        let name = written.file_name().unwrap_or_default().into();
        Ok((!is_hidden && path.exists()).then_some(Item::File { name, path }))
    }

    /// Lists `directory`, which is copied as `name`. A hidden directory is listed if something in it is not hidden.
    fn walk(&self, directory: &Path, name: &Path, names: &mut Vec<PathBuf>) -> Result<()> {
        if self.ignore.hides_all_in(directory) {
            return Ok(());
        }
        for child in self.children(directory)? {
            let path = directory.join(&child);
            let name = name.join(&child);
            names.push(name.clone());
            let count = names.len();
            if self.root.join(&path).symlink_metadata().is_ok_and(|file| file.is_dir()) {
                self.walk(&path, &name, names)?;
            }
            if names.len() == count && self.ignore.hides(&path) {
                names.pop();
            }
        }
        Ok(())
    }

    /// The names are sorted, so that an upload's key does not depend on the filesystem's order.
    fn children(&self, directory: &Path) -> Result<Vec<OsString>> {
        let path = self.root.join(directory);
        let names =
            path.read_dir().and_then(|children| children.map(|child| Ok(child?.file_name())).collect());
        let mut names: Vec<_> = names.with_context(|| unreadable(&path))?;
        names.sort();
        Ok(names)
    }

    /// Follows links as if the context were the root.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let mut real = PathBuf::new();
        let mut rest = path.to_owned();
        let mut links = 0;
        loop {
            let mut parts = rest.components();
            match parts.next() {
                None => return Ok(real),
                Some(Component::Normal(name)) => real.push(name),
                Some(Component::ParentDir) => drop(real.pop()),
                Some(Component::RootDir) => real.clear(),
                Some(_) => {}
            }
            rest = parts.as_path().into();
            if !real.as_os_str().is_empty()
                && let Ok(target) = self.root.join(&real).read_link()
            {
                links += 1;
                ensure!(links <= MAX_LINKS, "the links at {} form a loop: mend them", path.display());
                real.pop();
                rest = target.join(rest);
            }
        }
    }
}
