//! The images that were added to a template when a sandbox was created.
//!
//! One that has a path is an overlay of its own, mounted there. One for the root must lie above all that the template
//! has, and a built template has its files in the upper directory. So that directory becomes one more layer, beneath
//! the addition, and a new one takes its place. Disks hold these directories' names: they can never change.

use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;
use std::{fs, io};

use crate::root::{DISK, EMPTY, UPPER};
use crate::survey::Upper;
use crate::{Context, overlay, path_of};

pub(crate) struct Addition {
    /// Of its first partition.
    pub(crate) number: usize,
    pub(crate) place: String,
    /// Where its layers are mounted, lowest first.
    pub(crate) layers: Vec<String>,
}

/// What is left to do once the root is in place.
#[derive(Default)]
pub(crate) struct Stacked {
    uppers: Vec<Upper>,
    /// The root without the additions that are new to this disk, and each of those.
    fresh: Option<(OwnedFd, Vec<OwnedFd>)>,
    mounts: Vec<Mount>,
}

struct Mount {
    overlay: OwnedFd,
    place: String,
    upper: String,
    is_new: bool,
}

impl Stacked {
    /// Adds to the root's `lowers`. `model` is the directory whose attributes the root is to have.
    pub(crate) fn add(
        &mut self,
        addition: Addition,
        lowers: &mut Vec<String>,
        model: &mut String,
    ) -> io::Result<()> {
        let Addition { number, place, mut layers } = addition;
        if place != "/" {
            let name = format!("added-{number}");
            let (upper, work) = (format!("{DISK}/{name}"), format!("{DISK}/{name}-work"));
            let is_new = overlay::provide_upper(&upper, &layers[layers.len() - 1])?;
            let overlay = overlay::make(&layers, Some((&upper, &work)))?;
            self.mounts.push(Mount { overlay, place, upper: name, is_new });
            return Ok(());
        }
        let name = format!("beneath-{number}");
        let (beneath, view_path) = (format!("{DISK}/{name}"), format!("/added/{number}"));
        let is_new = !Path::new(&beneath).exists();
        if is_new {
            overlay::provide_upper(UPPER, model)?;
            fs::rename(UPPER, &beneath)?;
        }
        self.uppers.push(Upper { place: "/".into(), name });
        model.clone_from(&beneath);
        lowers.push(beneath);

        // Merged on their own, so that their whiteouts hide nothing of the template's. An overlay needs two.
        layers.insert(0, EMPTY.into());
        let view = overlay::make(&layers, None)?;
        overlay::attach(&view, &view_path)?;
        match &mut self.fresh {
            Some((_, views)) => views.push(view),
            none if is_new => *none = Some((overlay::make(lowers, None)?, vec![view])),
            None => {}
        }
        lowers.push(view_path);
        Ok(())
    }

    /// Returns the upper directories that it has besides the root's own.
    pub(crate) fn finish(mut self) -> io::Result<Vec<Upper>> {
        if let Some((before, views)) = self.fresh {
            for view in views {
                blend(&path_of(&before), &path_of(&view), "/".as_ref()).context("add a layer to the root")?;
            }
        }
        for Mount { overlay, place, upper, is_new } in self.mounts {
            match overlay::attach(&overlay, &place).and_then(|()| fs::canonicalize(&place)) {
                Ok(place) => self.uppers.push(Upper { place, name: upper }),
                Err(error) if is_new => return Err(error).context(format!("add a layer at {place}")),
                // The sandbox has put something else there, and the rest of its disk must still open.
                Err(_) => {}
            }
        }
        Ok(self.uppers)
    }
}

/// Where both have a directory, overlayfs shows the addition's. But the template's `/tmp` must keep its mode, its
/// `/home/user` its owner, and its `/bin` must stay a link to `/usr/bin`. The three paths are of the same place.
fn blend(before: &Path, added: &Path, merged: &Path) -> io::Result<()> {
    for child in fs::read_dir(added)? {
        let child = child?;
        if !child.file_type()?.is_dir() {
            continue;
        }
        let [before, added, path] = [before, added, merged].map(|parent| parent.join(child.file_name()));
        let Ok(old) = before.symlink_metadata() else { continue };
        if old.is_dir() {
            let attributes = |file: fs::Metadata| (file.mode(), file.uid(), file.gid());
            if attributes(old) != attributes(path.metadata()?) {
                overlay::copy_attributes(&before, &path)?;
            }
            blend(&before, &added, &path)?;
        } else if let Ok(target) = before.read_link()
            && merged.join(&target).is_dir()
        {
            fs::remove_dir_all(&path)?;
            symlink(target, &path)?;
            copy_into(&added, &path)?;
        }
    }
    Ok(())
}

fn copy_into(source: &Path, directory: &Path) -> io::Result<()> {
    for child in fs::read_dir(source)? {
        let child = child?;
        let (from, to, file) = (child.path(), directory.join(child.file_name()), child.metadata()?);
        if file.is_dir() && to.is_dir() {
            copy_into(&from, &to)?;
            continue;
        }
        let _ = fs::remove_file(&to).or_else(|_| fs::remove_dir_all(&to));
        if file.is_symlink() {
            symlink(from.read_link()?, &to).and_then(|()| lchown(&to, Some(file.uid()), Some(file.gid())))?;
        } else if file.is_dir() {
            fs::create_dir(&to).and_then(|()| overlay::copy_attributes(&from, &to))?;
            copy_into(&from, &to)?;
        } else if file.is_file() {
            fs::copy(&from, &to).and_then(|_| overlay::copy_attributes(&from, &to))?;
        }
    }
    Ok(())
}
