//! Copies the selected changes from one VM to another. The host decides what is written where, and the VM that has read
//! a hostile disk supplies only the files' contents.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aenv_guest_protocol::inspect::{EDIT_PATH, Edit, Edited, Entry};
use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::Frame;
use libc::{S_IFDIR, S_IFLNK, S_IFREG};
use tokio::time::timeout;

use super::selection::Selection;
use super::walk::{Found, MAX_LEFT_OUT};
use super::{Change, Difference};
use crate::agent::MAX_REPLY;
use crate::error::Result;
use crate::reader::{REPLY_TIMEOUT, Reader, blob_of};

const EDITS_AT_ONCE: usize = 256;
/// A sparse file or many hard links can be far larger than any disk.
const MAX_BYTES: u64 = 4 << 30;

#[derive(Default)]
pub struct LeftOut {
    /// Each has its reason. Those that were included come first, because nobody expects them here.
    pub changes: Vec<(Change, &'static str)>,
    pub is_truncated: bool,
}

/// Whatever a snapshot holds, this leaves changes out rather than fail. Otherwise a rollout could escape its grade.
pub(super) async fn apply(
    source: &Reader,
    target: &Reader,
    found: Found,
    selection: &Selection,
) -> Result<LeftOut> {
    let Found { changes, is_truncated } = found;
    let is_link = |change: &&Change| change.sides[1].as_ref().is_some_and(|entry| entry.target.is_some());
    let links = HashSet::from_iter(changes.iter().filter(is_link).map(|change| &*change.path));
    let mut refusals = BTreeMap::new();
    let mut room = MAX_BYTES;
    let mut by_size = Vec::from_iter(changes.iter().enumerate());
    by_size.sort_by_key(|(_, change)| length(change));
    for (index, change) in by_size {
        match (refusal(change, selection, &links), room.checked_sub(length(change))) {
            (None, Some(left)) => room = left,
            (reason, _) => {
                refusals.insert(index, reason.unwrap_or("the changes are over the limit of 4 GiB"));
            }
        }
    }

    // Deletions come first and from the bottom up, so that a directory is empty when it goes or becomes a file.
    let chosen = (0..changes.len()).filter(|index| !refusals.contains_key(index));
    let (mut order, writes): (Vec<_>, Vec<_>) = chosen.partition(|index| changes[*index].sides[1].is_none());
    order.reverse();
    order.extend(writes);
    for batch in order.chunks(EDITS_AT_ONCE) {
        let editing = edit(source, target, batch.iter().map(|index| &changes[*index]).collect());
        let made = timeout(REPLY_TIMEOUT, editing).await.context("copy the changes")??;
        for (index, edited) in batch.iter().zip(made) {
            let reason = match edited {
                Edited::Done => continue,
                Edited::Blocked => "it needs a change that was left out",
                Edited::InLayer => "a layer has that path",
                Edited::NoRoom => "the disk has no room for it",
            };
            refusals.insert(*index, reason);
        }
    }

    let with_reason = |(index, change)| Some((change, *refusals.get(&index)?));
    let mut changes = Vec::from_iter(changes.into_iter().enumerate().filter_map(with_reason));
    changes.sort_by_cached_key(|(change, _)| selection.refusal(&change.path).is_some());
    let is_truncated = is_truncated || changes.len() > MAX_LEFT_OUT;
    changes.truncate(MAX_LEFT_OUT);
    Ok(LeftOut { changes, is_truncated })
}

fn length(change: &Change) -> u64 {
    change.sides[1].as_ref().map_or(0, Entry::length)
}

fn refusal(
    Change { path, sides, difference }: &Change,
    selection: &Selection,
    links: &HashSet<&Path>,
) -> Option<&'static str> {
    let new = sides[1].as_ref();
    let target =
        new.and_then(|entry| entry.target.as_ref()).map(|target| Path::new(OsStr::from_bytes(&target.0)));
    selection.refusal(path).or_else(|| match (new.map(Entry::file_type), target) {
        _ if matches!(difference, Difference::Changed(aspects) if aspects[..] == ["attributes"]) => {
            Some("extended attributes are not copied")
        }
        (Some(S_IFDIR), None) => None,
        _ if selection.leads_to_a_layer(path) => Some("a layer is mounted there"),
        (None | Some(S_IFREG), None) => None,
        (Some(S_IFLNK), Some(target)) if selection.has_target(path, target, links) => None,
        (Some(S_IFLNK), _) => Some("it links to a path that is not included"),
        _ => Some("it is a device or a pipe"),
    })
}

async fn edit(source: &Reader, target: &Reader, changes: Vec<&Change>) -> anyhow::Result<Vec<Edited>> {
    let edits =
        changes.iter().map(|change| Edit { path: blob_of(&change.path), entry: change.sides[1].clone() });
    let head = Bytes::from(serde_json::to_string(&Vec::from_iter(edits))? + "\n");
    let files =
        Vec::from_iter(changes.iter().filter(|change| length(change) > 0).map(|change| &*change.path));
    let contents = source.read_files(files).await?.into_data_stream();
    let body = StreamBody::new(stream::iter([Ok(head)]).chain(contents).map_ok(Frame::data));

    let editing = async {
        let reply =
            Limited::new(target.machine().agent().post(EDIT_PATH, body).await?, MAX_REPLY).collect().await;
        Ok(serde_json::from_slice(&reply.map_err(|error| anyhow!(error))?.to_bytes())?)
    };
    let made: Vec<Edited> = source.machine().while_alive(target.machine().while_alive(editing)).await?;
    ensure!(made.len() == changes.len(), "the guest has left files out");
    Ok(made)
}
