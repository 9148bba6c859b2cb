//! The images that were added to a template when a sandbox was created.
//!
//! One that has a path is an overlay of its own, mounted there. One for the root must lie above all that the template
//! has, and a built template has its files in the upper directory. So that directory becomes one more layer, beneath
//! the addition, and a new one takes its place. Disks hold these directories' names: they can never change.

use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use aenv_guest_protocol::control::Addition;

use crate::root::{DISK, EMPTY, UPPER};
use crate::survey::Upper;
use crate::{Context, overlay, path_of};

/// A layer beneath all others, with the paths that additions are mounted at. Overlayfs renames no directory that a layer
/// has, so no user can move a mount aside, and put files in its place that the next mount would hide.
const PLACES: &str = "/places";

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
    /// How many of the fresh additions to the root come before it.
    after: usize,
}

impl Stacked {
    /// Adds to the root's `lowers` an image whose `layers` are mounted. `model` is the directory whose attributes the root
    /// is to have.
    pub(crate) fn add(
        &mut self,
        (Addition { path, name }, mut layers): (Addition, Vec<String>),
        lowers: &mut Vec<String>,
        model: &mut String,
    ) -> io::Result<()> {
        if path != "/" {
            if lowers[0] != PLACES {
                lowers.insert(0, PLACES.into());
            }
            fs::create_dir_all(format!("{PLACES}{path}")).context(format!("add a layer at {path}"))?;
            let name = format!("added-{name}");
            let (upper, work) = (format!("{DISK}/{name}"), format!("{DISK}/{name}-work"));
            let is_new = overlay::provide_upper(&upper, &layers[layers.len() - 1])?;
            let (overlay, after) = (
                overlay::make(&layers, Some((&upper, &work)))?,
                self.fresh.as_ref().map_or(0, |it| it.1.len()),
            );
            self.mounts.push(Mount { overlay, place: path, upper: name, is_new, after });
            return Ok(());
        }
        let (view_path, name) = (format!("/added/{name}"), format!("beneath-{name}"));
        let beneath = format!("{DISK}/{name}");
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
        let views: Vec<_> = self.fresh.iter().flat_map(|(_, views)| views).map(path_of).collect();
        if let Some((before, _)) = &self.fresh {
            let before = path_of(before);
            let blend =
                |view: &PathBuf| check_links(&before, view).and_then(|()| blend(&before, view, "/".as_ref()));
            views.iter().try_for_each(blend).context("add a layer to the root")?;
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
        Ok(self.uppers)
    }
}

/// An image whose `/lib` is a link into `/usr` would hide an older template's, and all of that one's programs would fail.
fn check_links(before: &Path, added: &Path) -> io::Result<()> {
    for child in fs::read_dir(added)? {
        let name = child?.file_name();
        let (old, usr) = (before.join(&name), Path::new("/usr"));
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
