//! Files' content. It is cut into chunks, and a write replaces each chunk that it touches by a new object.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use aenv_catalog::{Chunk, Edit, Inode};
use aenv_sync::blocking;
use aenv_types::{Id, VolumeId};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::change::{Change, MAX_SIZE, discard};
use crate::names::check_file;
use crate::{Error, Filesystem, Result};

pub(crate) const CHUNK_SIZE: u64 = 1 << 20;
const UPLOADS_AT_ONCE: usize = 8;

/// An offset, and the bytes for it.
pub(crate) type Write = (u64, Bytes);

/// An object's ID starts with its volume's, so that a collection leaves alone those of other catalogs. The rest is as long.
pub(crate) fn volume_of(object: &Id) -> &str {
    &object.as_str()[..object.as_str().len() / 2]
}

pub(crate) fn object_of(volume: &VolumeId, rest: impl std::fmt::Display) -> io::Result<Id> {
    format!("{volume}{rest}").try_into().map_err(io::Error::other)
}

/// A place within a chunk.
fn index(offset: u64) -> usize {
    usize::try_from(offset).unwrap_or(usize::MAX)
}

/// Reads up to `length` bytes, and no further than the end of the chunk in which they start. Also returns the inode.
pub(crate) async fn read(
    filesystem: &Filesystem,
    number: u64,
    offset: u64,
    length: u64,
) -> Result<(Inode, Bytes)> {
    let (position, start) = (offset / CHUNK_SIZE, offset % CHUNK_SIZE);
    let inode = filesystem.inode(number).await?;
    check_file(&inode)?;
    let end = start + length.min(inode.size.saturating_sub(offset)).min(CHUNK_SIZE - start);
    if start == end {
        return Ok((inode, Bytes::new()));
    }
    let content =
        current(filesystem, number, position).await?.map(|(_, content)| content).unwrap_or_default();
    if content.len() >= index(end) {
        return Ok((inode, content.slice(index(start)..index(end))));
    }
    // The zeros are the file's own only if it has not been cut short or deleted meanwhile.
    let latest = filesystem.inode(number).await?;
    if latest.size < inode.size {
        return Box::pin(read(filesystem, number, offset, length)).await;
    }
    let mut padded = content.get(index(start)..).unwrap_or_default().to_vec();
    padded.resize(index(end - start), 0);
    Ok((inode, padded.into()))
}

/// The file's chunk at `position`, with its content.
async fn current(filesystem: &Filesystem, number: u64, position: u64) -> Result<Option<(Chunk, Bytes)>> {
    let mut missing = None;
    loop {
        let Some((_, chunk)) = filesystem.rows().chunks(number, position..position + 1).await?.pop_first()
        else {
            return Ok(None);
        };
        let (chunks, object) = (filesystem.chunks.clone(), chunk.object.clone());
        match blocking(move || chunks.get(&object)).await {
            // A write may have just replaced it.
            Err(error) if error.kind() == ErrorKind::NotFound && missing.as_ref() != Some(&chunk) => {
                missing = Some(chunk)
            }
            content => {
                let mut content = content?;
                content.truncate(index(chunk.length));
                return Ok(Some((chunk, content)));
            }
        }
    }
}

/// A chunk that is in the store, and not yet in its file.
struct Uploaded {
    position: u64,
    chunk: Chunk,
    /// What it was made from, unless it replaces all of that.
    base: Option<Option<Chunk>>,
}

/// Makes the writes, in order and durably. Returns the inode as it was, and as it is.
pub(crate) async fn write(filesystem: &Filesystem, number: u64, writes: &[Write]) -> Result<[Inode; 2]> {
    let mut by_chunk = BTreeMap::<u64, Vec<Write>>::new();
    for (mut offset, mut bytes) in writes.iter().cloned() {
        if offset > MAX_SIZE {
            return Err(Error::OverQuota);
        }
        while !bytes.is_empty() {
            let part = bytes.split_to(bytes.len().min(index(CHUNK_SIZE - offset % CHUNK_SIZE)));
            let length = part.len() as u64;
            by_chunk.entry(offset / CHUNK_SIZE).or_default().push((offset % CHUNK_SIZE, part));
            offset += length;
        }
    }
    loop {
        let uploads = stream::iter(by_chunk.clone())
            .map(|(position, parts)| upload(filesystem, number, position, parts));
        let uploaded: Vec<Uploaded> = uploads.buffered(UPLOADS_AT_ONCE).try_collect().await?;
        let outcome = place(filesystem, number, &uploaded).await;
        // After a failure of the catalog or of the journal, the file may have the objects all the same.
        if !matches!(outcome, Ok(Some(_)) | Err(Error::Catalog(_) | Error::Store(_))) {
            discard(filesystem, uploaded.into_iter().map(|it| it.chunk.object).collect()).await;
        }
        if let Some(inodes) = outcome? {
            return Ok(inodes);
        }
    }
}

async fn upload(filesystem: &Filesystem, number: u64, position: u64, parts: Vec<Write>) -> Result<Uploaded> {
    let (base, content) = match &parts[..] {
        [(0, whole)] if whole.len() == index(CHUNK_SIZE) => (None, whole.clone()),
        _ => {
            let (base, old) = current(filesystem, number, position).await?.unzip();
            let mut content = Vec::from(old.unwrap_or_default());
            for (offset, bytes) in &parts {
                let range = index(*offset)..index(*offset) + bytes.len();
                content.resize(content.len().max(range.end), 0);
                content[range].copy_from_slice(bytes);
            }
            (Some(base), content.into())
        }
    };
    let chunk = Chunk { object: object_of(&filesystem.id, Id::random())?, length: content.len() as u64 };
    let (chunks, object) = (filesystem.chunks.clone(), chunk.object.clone());
    blocking(move || chunks.put(&object, &content)).await?;
    Ok(Uploaded { position, chunk, base })
}

/// Returns `None` if another write has changed a chunk that one of these was made from.
async fn place(filesystem: &Filesystem, number: u64, uploaded: &[Uploaded]) -> Result<Option<[Inode; 2]>> {
    let mut change = Change::begin(filesystem).await?;
    let old = change.inode(number).await?;
    check_file(&old)?;
    let mut size = old.size;
    for Uploaded { position, chunk, base } in uploaded {
        let replaced = change.rows.chunks(number, *position..position + 1).await?.remove(position);
        if base.as_ref().is_some_and(|base| *base != replaced) {
            return Ok(None);
        }
        change.freed.extend(replaced.map(|it| it.object));
        change.rows.edit(Edit::Chunk(number, *position, Some(chunk.clone()))).await?;
        size = size.max(position * CHUNK_SIZE + chunk.length);
    }
    let mut inode = old.clone();
    change.resize(&mut inode, size).await?;
    change.save_modified(&mut inode).await?;
    change.commit().await.map(|()| Some([old, inode]))
}
