//! The images that were added to a sandbox, at its creation or while it ran.
//!
//! An image with a path is a separate overlay, mounted there. An image for the root must lie above all of the
//! template's files, and a built template has files in the upper directory. So that directory becomes one more lower
//! layer, and a new upper directory replaces it. Stored disks hold these directories' names, so they must not change.

use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::disk::Upper;
use crate::error::Context;
use crate::os::path_of;
use crate::overlay::{self, DISK, EMPTY, UPPER};
use crate::{images, names};

/// The lowest layer, which holds the additions' mount points. Overlayfs never renames a directory that a lower layer
/// has, so a user cannot move a mount aside and put files in its place that the next mount would hide.
const PLACES: &str = "/places";

/// The additions stacked so far, with the work that must wait until the root is in place.
#[derive(Default)]
pub(crate) struct Stacked {
    uppers: Vec<Upper>,
    /// If this disk has not seen some of the additions before: a view of the root without them, and a view of each.
    fresh: Option<(OwnedFd, Vec<OwnedFd>)>,
    mounts: Vec<Mount>,
}

struct Mount {
    overlay: OwnedFd,
    place: String,
    upper: String,
    is_new: bool,
    /// How many of the fresh additions to the root come before it.
    after: usize,
}

impl Stacked {
    /// Adds an image, whose `layers` are already mounted, to the root's `lowers`. `model` is the directory from which
    /// the root takes its owner and mode.
    pub(crate) fn add(
        &mut self,
        (path, name, mut layers): (String, String, Vec<String>),
        lowers: &mut Vec<String>,
        model: &mut String,
    ) -> io::Result<()> {
        if path != "/" {
            if lowers[0] != PLACES {
                lowers.insert(0, PLACES.into());
            }
            fs::create_dir_all(format!("{PLACES}{path}")).context(format!("add a layer at {path}"))?;
            let (overlay, name, is_new) = writable(DISK, &name, &layers)?;
            let after = self.fresh.as_ref().map_or(0, |(_, views)| views.len());
            self.mounts.push(Mount { overlay, place: path, upper: name, is_new, after });
            return Ok(());
        }
        let view_path = format!("/added/{name}");
        let name = format!("beneath-{name}");
        let beneath = format!("{DISK}/{name}");
        let is_new = !Path::new(&beneath).exists();
        if is_new {
            overlay::ensure_upper(UPPER, model)?;
            fs::rename(UPPER, &beneath)?;
        }
        self.uppers.push(Upper { place: "/".into(), name });
        model.clone_from(&beneath);
        lowers.push(beneath);

        // The image's layers are merged separately, so that their whiteouts hide none of the template's files. An
        // overlay needs at least two layers.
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

    /// Mounts the additions that have paths. Returns every upper directory but the root's own, and a view of each
    /// addition to the root that is new.
    pub(crate) fn finish(mut self) -> io::Result<(Vec<Upper>, Vec<OwnedFd>)> {
        let views: Vec<_> = self.fresh.iter().flat_map(|(_, views)| views).map(path_of).collect();
        if let Some((before, _)) = &self.fresh {
            let before = path_of(before);
            let reconcile = |view: &PathBuf| {
                check_links(&before, view).and_then(|()| reconcile(&before, view, "/".as_ref()))
            };
            views.iter().try_for_each(reconcile).context("add a layer to the root")?;
        }
        for Mount { overlay, place, upper, is_new, after } in self.mounts {
            match overlay::attach(&overlay, &place).and_then(|()| fs::canonicalize(&place)) {
                Ok(place) => self.uppers.push(Upper { place, name: upper }),
                Err(error) if is_new => return Err(error).context(format!("add a layer at {place}")),
                // The sandbox has put something else there, and the rest of its disk must still open.
                Err(_) => continue,
            }
            // A mount would hide what later additions have there.
            let mut later =
                views[after..].iter().map(|view| view.join(&place[1..])).filter(|part| part.is_dir());
            later.try_for_each(|part| copy_into(&part, place.as_ref())).context("add a layer to the root")?;
        }
        Ok((self.uppers, self.fresh.map(|(_, views)| views).unwrap_or_default()))
    }
}

/// Returns a detached overlay for an image that has a path, the name of its upper directory, and whether that is new.
pub(crate) fn writable(disk: &str, name: &str, layers: &[String]) -> io::Result<(OwnedFd, String, bool)> {
    let name = format!("added-{name}");
    let (upper, work) = (format!("{disk}/{name}"), format!("{disk}/{name}-work"));
    let is_new = overlay::ensure_upper(&upper, &layers[layers.len() - 1])?;
    let overlay = overlay::make(layers, Some((&upper, &work)))?;
    if is_new && layers.iter().any(|layer| images::is_a_builds(layer)) {
        names::uninstall(&path_of(&overlay));
    }
    Ok((overlay, name, is_new))
}

/// Refuses an image whose `/lib` links into `/usr` if that would hide the template's `/lib` and break its programs.
fn check_links(before: &Path, added: &Path) -> io::Result<()> {
    for child in fs::read_dir(added)? {
        let name = child?.file_name();
        let old = before.join(&name);
        let usr = Path::new("/usr");
        if added.join(&name).read_link().is_ok_and(|target| Path::new("/").join(target).starts_with(usr))
            && !old.is_symlink()
            && fs::read_dir(old).is_ok_and(|mut files| files.next().is_some())
        {
            let cause = format!("its /{} is a link, which would hide the template's files", name.display());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
    }
    Ok(())
}

/// Where both have a directory, overlayfs shows the addition's. This restores what the template needs: the mode of
/// `/tmp`, the owner of `/home/user`, `/bin` as a link to `/usr/bin`. The arguments are three views of one directory.
fn reconcile(before: &Path, added: &Path, merged: &Path) -> io::Result<()> {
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
            reconcile(&before, &added, &path)?;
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

pub(crate) fn copy_into(source: &Path, directory: &Path) -> io::Result<()> {
    for child in fs::read_dir(source)? {
        let child = child?;
        let from = child.path();
        let to = directory.join(child.file_name());
        let file = child.metadata()?;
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
