//! Keeps a bind mount's source in step with its copy in the guest. Only what has changed since the last time moves.
//!
//! If both sides have changed a file, the guest's version wins. The guest is not trusted: its listing only says what to
//! ask for, and [`Unpacker`] writes nothing outside the source.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Seek};
use std::path::{Path, PathBuf};

use aenv_api_types::docker::ROLLBACKS_HEADER;
use aenv_guest_protocol::archive::{Listing, Stamp, Unpacker, list, pack_only};
use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Limited};
use reqwest::{Body, Method, RequestBuilder};
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;
use tokio_util::io::{ReaderStream, StreamReader};

use super::engine::{Engine, Response, invalid};
use super::records::Records;

/// Enough for a million files.
const MAX_LISTING: usize = 256 << 20;
/// Keeps a list of paths under the server's limit on a request's size.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Bind {
    /// It had no link in it when the container was created.
    source: PathBuf,
    volume: String,
    is_read_only: bool,
}

/// Both sides as they were when they last agreed. The services of a sandbox share one copy of a source, and so this too.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Agreed {
    here: Listing,
    there: Listing,
    rollbacks: String,
}

struct Copy<'a> {
    source: &'a Path,
    volume: &'a str,
    is_read_only: bool,
    agreed: Agreed,
}

/// One container's side of its bind mounts.
pub(super) struct Guest<'a> {
    pub(super) engine: &'a Engine,
    pub(super) records: &'a Records,
    pub(super) container: &'a str,
    pub(super) sandbox: &'a str,
}

impl Bind {
    /// If the source `is_made`, a missing one becomes a directory.
    pub(super) fn new(source: &str, volume: String, is_made: bool, is_read_only: bool) -> Result<Self> {
        let cannot = |error| invalid(format!("cannot use the bind source path {source}: {error}"));
        if !Path::new(source).try_exists().map_err(cannot)? {
            ensure!(
                is_made,
                invalid(format!(
                    "invalid mount config for type \"bind\": bind source path does not exist: {source}"
                ))
            );
            fs::create_dir_all(source).map_err(cannot)?;
        }
        Ok(Self { source: check_source(source.as_ref())?, volume, is_read_only })
    }

    pub(super) async fn sync(&self, guest: &Guest<'_>) -> Result<()> {
        let Self { source, volume, is_read_only } = self;
        let file = guest.records.lock_bind(guest.sandbox, volume).await?;
        let before: Agreed = file.read()?;
        let mut copy = Copy { source, volume, is_read_only: *is_read_only, agreed: before.clone() };
        // A file that shrinks while it is packed fails the copy, and the next try sees it as it is then.
        let outcome = if copy.sync_once(guest).await.is_ok() { Ok(()) } else { copy.sync_once(guest).await };
        if copy.agreed != before {
            file.write(&copy.agreed)?;
        }
        outcome.with_context(|| format!("cannot copy the bind mount {}", source.display()))
    }
}

/// Returns the path without links, if it is one that can be copied.
pub(crate) fn check_source(source: &Path) -> Result<PathBuf> {
    let shown = source.display();
    let path = fs::canonicalize(source)
        .map_err(|error| invalid(format!("cannot use the bind source path {shown}: {error}")))?;
    let is_kernels =
        path.parent().is_none() || ["/dev", "/proc", "/sys"].iter().any(|top| path.starts_with(top));
    if (is_kernels && !path.starts_with("/dev/shm")) || !(path.is_dir() || path.is_file()) {
        return Err(invalid(format!(
            "aenv cannot mount {shown}, because it copies a bind mount into a VM: mount only ordinary files and directories"
        )));
    }
    Ok(path)
}

impl Copy<'_> {
    async fn sync_once(&mut self, guest: &Guest<'_>) -> Result<()> {
        let (there, rollbacks) = self.list_there(guest).await?;
        if rollbacks != self.agreed.rollbacks {
            // A rollback must not undo the user's files, so the guest gets all of them again.
            self.agreed.here = there.keys().map(|name| (name.clone(), Stamp::default())).collect();
            self.agreed.there = there;
            self.agreed.rollbacks = rollbacks;
        } else if !self.is_read_only && there != self.agreed.there && there.contains_key(".") {
            self.fetch(guest, there).await?;
        }
        self.send(guest).await
    }

    async fn fetch(&mut self, guest: &Guest<'_>, there: Listing) -> Result<()> {
        let (changed, deleted) = differences(&self.agreed.there, &there);
        // They are downloaded first, so that a slow guest never holds the lock.
        let mut archives = Vec::new();
        for names in batches(&changed) {
            let reply = guest.engine.0.send(self.request(guest, Method::POST, "pack").json(names)).await?;
            let mut file = tokio::fs::File::from_std(guest.records.temporary_file()?);
            tokio::io::copy(
                &mut StreamReader::new(reply.bytes_stream().map_err(io::Error::other)),
                &mut file,
            )
            .await?;
            archives.push(file.into_std().await);
        }
        let _only_writer = guest.records.lock_for_writing().await?;
        let here = block_in_place(|| {
            self.make_way(&there, &changed, &deleted)?;
            for mut archive in archives {
                archive.rewind()?;
                Unpacker::untrusted(self.source.into()).unpack(io::BufReader::new(archive))?;
            }
            self.list_here()
        })?;
        agree(&mut self.agreed.here, &here, &changed, &deleted);
        self.agreed.there = there;
        Ok(())
    }

    /// Deletes what the guest has deleted or turned into another type, unless the user has changed it meanwhile.
    fn make_way(&self, there: &Listing, changed: &[String], deleted: &[String]) -> Result<()> {
        // Only paths of this listing are deleted, so none of them leads through a link.
        let here = self.list_here()?;
        let is_retyped = |name: &&String| {
            here.get(*name).is_some_and(|own| own.is_directory() != there[*name].is_directory())
        };
        let untouched = deleted
            .iter()
            .filter(|name| here.contains_key(*name) && here.get(*name) == self.agreed.here.get(*name));
        for name in untouched.rev().chain(changed.iter().filter(is_retyped)).filter(|name| *name != ".") {
            let path = self.source.join(name);
            match if here[name].is_directory() { fs::remove_dir(path) } else { fs::remove_file(path) } {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn send(&mut self, guest: &Guest<'_>) -> Result<()> {
        let no_writer = guest.records.lock_for_reading().await?;
        let here = block_in_place(|| self.list_here())?;
        let (changed, deleted) = differences(&self.agreed.here, &here);
        if changed.is_empty() && deleted.is_empty() {
            return Ok(());
        }
        let mut archive: File = guest.records.temporary_file()?;
        block_in_place(|| {
            pack_only(self.source, &changed, BufWriter::new(&archive)).and_then(|()| archive.rewind())
        })?;
        drop(no_writer);

        for names in batches(&deleted) {
            guest.engine.0.send(self.request(guest, Method::POST, "remove").json(names)).await?;
        }
        let archive = ReaderStream::with_capacity(tokio::fs::File::from_std(archive), 256 << 10).boxed();
        guest
            .engine
            .0
            .send(self.request(guest, Method::PUT, "unpack").body(Body::wrap_stream(archive)))
            .await?;
        let (there, _) = self.list_there(guest).await?;
        agree(&mut self.agreed.there, &there, &changed, &deleted);
        self.agreed.here = here;
        Ok(())
    }

    /// A guest that has another mount above this one could have put a link on the way to it.
    fn list_here(&self) -> Result<Listing> {
        ensure!(
            fs::canonicalize(self.source)? == self.source,
            "its path has become a link: create the container anew"
        );
        Ok(list(self.source)?)
    }

    /// Also returns how often the container has been rolled back.
    async fn list_there(&self, guest: &Guest<'_>) -> Result<(Listing, String)> {
        let (head, body) =
            Response::from(guest.engine.0.send(self.request(guest, Method::POST, "list")).await?)
                .into_parts();
        let body =
            Limited::new(body, MAX_LISTING).collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes();
        let rollbacks = head.headers.get(ROLLBACKS_HEADER).and_then(|count| count.to_str().ok());
        Ok((serde_json::from_slice(&body)?, rollbacks.unwrap_or_default().into()))
    }

    fn request(&self, guest: &Guest<'_>, method: Method, action: &str) -> RequestBuilder {
        guest.engine.request(method, guest.container, &["aenv", "binds", self.volume, action])
    }
}

/// Returns the paths that are new or changed, and those that are gone. A directory comes before what is in it.
fn differences(old: &Listing, new: &Listing) -> (Vec<String>, Vec<String>) {
    let changed =
        new.iter().filter(|(name, stamp)| old.get(*name) != Some(stamp)).map(|(name, _)| name.clone());
    (changed.collect(), old.keys().filter(|name| !new.contains_key(*name)).cloned().collect())
}

/// Notes what a copy did to its destination. Whatever else has changed there is left for the next copy to find.
fn agree(known: &mut Listing, now: &Listing, changed: &[String], deleted: &[String]) {
    known.extend(changed.iter().filter_map(|name| Some((name.clone(), *now.get(name)?))));
    deleted.iter().for_each(|name| _ = known.remove(name));
}

fn batches(names: &[String]) -> impl Iterator<Item = &[String]> {
    let mut bytes = 0;
    names.split_inclusive(move |name| {
        bytes += name.len();
        let is_full = bytes > BATCH_BYTES;
        bytes = if is_full { 0 } else { bytes };
        is_full
    })
}
