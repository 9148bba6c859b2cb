//! A volume's files by their paths, for the content API. Links are followed as if the volume's root were `/`.

use std::io;
use std::pin::pin;

use aenv_catalog::{Edit, Inode, InodeKind};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use crate::attributes::{NewAttributes, User};
use crate::change::Change;
use crate::content::{self, CHUNK_SIZE};
use crate::filesystem::{MAX_PATH, ROOT, check_name};
use crate::names::{Editor, check_file};
use crate::{Error, Filesystem, Result};

/// The owner of new files, as with E2B. Their default modes let everyone use them.
pub(crate) const DEFAULT_OWNER: NewAttributes = NewAttributes {
    uid: Some(9090),
    gid: Some(9090),
    mode: None,
    size: None,
    accessed: None,
    modified: None,
};
const SUPERUSER: &User = &User { uid: 0, gid: 0, groups: Vec::new() };
const MAX_LINKS: usize = 40;
const PAGE: u32 = 1000;
const MAX_LISTED: usize = 100_000;
/// An upload is stored in parts of this size.
const UPLOAD_PART: usize = 8 << 20;
const READS_AT_ONCE: usize = 4;

pub struct Paths(pub Filesystem);

impl Paths {
    /// Does not follow a link at the path's end.
    pub async fn stat(&self, path: &str) -> Result<Inode> {
        match self.locate(path, false, None).await? {
            (directory, None) => Ok(directory),
            (directory, Some(name)) => self.0.look_up(&directory, &name).await,
        }
    }

    /// Lists all down to `depth`, each directory before what it has. The paths are relative to `path`.
    pub async fn list(&self, path: &str, depth: usize) -> Result<Vec<(String, Inode)>> {
        let directory = self.follow(path).await?;
        if !directory.is_directory() {
            return Err(Error::NotDirectory);
        }
        let (mut listed, mut waiting) = (Vec::new(), vec![(String::new(), directory, 0)]);
        while let Some((path, inode, level)) = waiting.pop() {
            let (mut children, mut position) = (Vec::new(), 0);
            while level < depth
                && inode.is_directory()
                && let page @ [.., (last, ..)] =
                    &self.0.rows().entries(inode.number, position, PAGE).await?[..]
            {
                position = *last;
                let child = |(_, name, inode): &(u64, Vec<u8>, Inode)| {
                    (format!("{path}/{}", String::from_utf8_lossy(name)), inode.clone(), level + 1)
                };
                children.extend(page.iter().map(child));
                if listed.len() + waiting.len() + children.len() > MAX_LISTED {
                    return Err(Error::Invalid(
                        "it has over the limit of 100,000 entries: list less deep, or from a sandbox",
                    ));
                }
            }
            children.sort_by(|one, other| other.0.cmp(&one.0));
            waiting.append(&mut children);
            listed.extend((level > 0).then_some((path, inode)));
        }
        Ok(listed)
    }

    /// Returns the file's size and its content. The stream fails if the file changes meanwhile.
    pub async fn read(&self, path: &str) -> Result<(u64, impl Stream<Item = Result<Bytes>> + use<>)> {
        let (file, filesystem) = (self.follow(path).await?, self.0.clone());
        check_file(&file)?;
        let Inode { number, size, modified, .. } = file;
        let read = move |position| {
            let filesystem = filesystem.clone();
            async move {
                let (_, bytes) =
                    content::read(&filesystem, number, position * CHUNK_SIZE, CHUNK_SIZE).await?;
                let is_same = filesystem.inode(number).await?.modified == modified;
                is_same.then_some(bytes).ok_or(Error::Invalid("the file has changed while it was read"))
            }
        };
        Ok((size, stream::iter(0..size.div_ceil(CHUNK_SIZE)).map(read).buffered(READS_AT_ONCE)))
    }

    /// The file appears, or changes, only once all of `body` is stored. With `force`, it may exist and its parents need not.
    pub async fn write(
        &self,
        path: &str,
        new: &NewAttributes,
        force: bool,
        body: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<Inode> {
        let (directory, name) = self.locate(path, true, force.then_some(new)).await?;
        let name = name.ok_or(Error::IsDirectory)?;
        let mut change = Change::begin(&self.0).await?;
        replaceable(change.entry(SUPERUSER, directory.number, &name).await?.1, force)?;
        let mut upload = change.create(SUPERUSER, InodeKind::File, &directory, &with_owner(new))?;
        change.save(&mut upload).await?;
        change.commit().await?;

        let storing = async {
            self.fill(upload.number, body).await?;
            self.name(upload.number, (directory.number, &name), new, force).await
        };
        let outcome = storing.await;
        if outcome.is_err() {
            // If this fails too, a later collection finds the upload.
            let _ = drop_upload(&self.0, upload.number).await;
        }
        outcome
    }

    async fn fill(&self, number: u64, body: impl Stream<Item = io::Result<Bytes>>) -> Result<()> {
        let (mut body, mut part, mut offset) = (pin!(body), BytesMut::new(), 0);
        loop {
            let more =
                body.try_next().await.map_err(|_| Error::Invalid("the upload broke off: send it again"))?;
            part.extend_from_slice(more.as_deref().unwrap_or_default());
            while part.len() >= UPLOAD_PART || (more.is_none() && !part.is_empty()) {
                let bytes = part.split_to(part.len().min(UPLOAD_PART)).freeze();
                offset = content::write(&self.0, number, &[(offset, bytes)]).await?[1].size;
            }
            if more.is_none() {
                return Ok(());
            }
        }
    }

    /// A file that exists keeps its inode, because a guest may have it open.
    async fn name(
        &self,
        upload: u64,
        (directory, name): (u64, &[u8]),
        new: &NewAttributes,
        force: bool,
    ) -> Result<Inode> {
        let mut change = Change::begin(&self.0).await?;
        let mut upload = change.inode(upload).await?;
        let (mut directory, found) = change.entry(SUPERUSER, directory, name).await?;
        let Some(mut file) = replaceable(found, force)? else {
            change.link(&mut directory, name, &mut upload).await?;
            return change.commit().await.map(|()| upload);
        };
        change.resize(&mut file, 0).await?;
        for (position, chunk) in change.rows.chunks(upload.number, 0..u64::MAX).await? {
            change.rows.edit(Edit::Chunk(upload.number, position, None)).await?;
            change.rows.edit(Edit::Chunk(file.number, position, Some(chunk))).await?;
        }
        change.resize(&mut file, upload.size).await?;
        change.release(upload).await?;
        SUPERUSER.set(new, &mut file)?;
        change.save_modified(&mut file).await?;
        change.commit().await.map(|()| file)
    }

    /// With `force`, it may exist and its parents need not.
    pub async fn make_directory(&self, path: &str, new: &NewAttributes, force: bool) -> Result<Inode> {
        match self.locate(path, true, force.then_some(new)).await? {
            (directory, None) => force.then_some(directory).ok_or(Error::Exists),
            (directory, Some(name)) => self.directory_in(&directory, &name, new, force).await,
        }
    }

    async fn directory_in(
        &self,
        parent: &Inode,
        name: &[u8],
        new: &NewAttributes,
        may_exist: bool,
    ) -> Result<Inode> {
        let kind = InodeKind::Directory { parent: parent.number };
        match self.editor().make((parent.number, name), kind, &with_owner(new)).await {
            Err(Error::Exists) if may_exist => {
                Some(self.0.look_up(parent, name).await?).filter(Inode::is_directory).ok_or(Error::Exists)
            }
            made => made,
        }
    }

    pub async fn update(&self, path: &str, new: &NewAttributes) -> Result<Inode> {
        let [_, inode] = self.editor().set_attributes(self.follow(path).await?.number, new).await?;
        Ok(inode)
    }

    /// Removes a directory with all that it has.
    pub async fn remove(&self, path: &str) -> Result<()> {
        let (directory, Some(name)) = self.locate(path, false, None).await? else {
            return Err(Error::Invalid("that directory cannot be deleted by this path: name what is in it"));
        };
        let inode = self.0.look_up(&directory, &name).await?;
        let mut waiting = vec![(directory.number, name, inode)];
        while let Some((directory, name, inode)) = waiting.pop() {
            match self.editor().remove((directory, &name), inode.is_directory()).await {
                Err(Error::NotEmpty) => {
                    let number = inode.number;
                    waiting.push((directory, name, inode));
                    let children = self.0.rows().entries(number, 0, PAGE).await?;
                    waiting.extend(children.into_iter().map(|(_, name, inode)| (number, name, inode)));
                }
                Ok(()) | Err(Error::NotFound) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn editor(&self) -> Editor<'_> {
        Editor { filesystem: &self.0, user: SUPERUSER, request: None }
    }

    async fn follow(&self, path: &str) -> Result<Inode> {
        let (directory, name) = self.locate(path, true, None).await?;
        self.0.look_up(&directory, name.as_deref().unwrap_or(b".")).await
    }

    /// Returns the directory that has the path's last name, and that name. A path that ends in `.` or `..`, or is the root,
    /// has none. Missing directories are made if their attributes are given.
    async fn locate(
        &self,
        path: &str,
        follows_last: bool,
        for_parents: Option<&NewAttributes>,
    ) -> Result<(Inode, Option<Vec<u8>>)> {
        if path.len() > MAX_PATH {
            return Err(Error::NameTooLong);
        }
        let parts = |path: &[u8]| {
            Vec::from_iter(path.rsplit(|it| *it == b'/').filter(|it| !it.is_empty()).map(Vec::from))
        };
        let (mut directory, mut left, mut links) = (self.0.inode(ROOT).await?, parts(path.as_bytes()), 0);
        while let Some(name) = left.pop() {
            let is_last = left.is_empty() && check_name(&name).is_ok();
            match (self.0.look_up(&directory, &name).await, for_parents) {
                (Ok(Inode { kind: InodeKind::Symlink { target }, .. }), _) if follows_last || !is_last => {
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(Error::Invalid("its symbolic links form a loop"));
                    } else if target.starts_with(b"/") {
                        directory = self.0.inode(ROOT).await?;
                    }
                    left.extend(parts(&target));
                }
                (Ok(_) | Err(Error::NotFound), _) if is_last => return Ok((directory, Some(name))),
                (Err(Error::NotFound), Some(new)) => {
                    directory = self
                        .directory_in(&directory, &name, &NewAttributes { mode: None, ..*new }, true)
                        .await?;
                }
                (found, _) => directory = found?,
            }
        }
        Ok((directory, None))
    }
}

fn with_owner(new: &NewAttributes) -> NewAttributes {
    NewAttributes { uid: new.uid.or(DEFAULT_OWNER.uid), gid: new.gid.or(DEFAULT_OWNER.gid), ..*new }
}

fn replaceable(found: Option<Inode>, force: bool) -> Result<Option<Inode>> {
    found.map(|file| if force { check_file(&file).map(|()| file) } else { Err(Error::Exists) }).transpose()
}

/// Deletes an upload, unless it has got its name.
pub(crate) async fn drop_upload(filesystem: &Filesystem, number: u64) -> Result<()> {
    let mut change = Change::begin(filesystem).await?;
    if let Some(upload) = change.rows.inode(number).await?.filter(|inode| inode.links == 0) {
        change.release(upload).await?;
    }
    change.commit().await
}
