//! The protocol between the client and the daemon: each connection carries one line of JSON each way.
//!
//! A running daemon may be older than its client, so changes here must be additions. A request is sent again if the
//! daemon dies, so each must be safe to repeat.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use aenv_host::{Mapping, Pages};
use aenv_store::CacheReport;
use aenv_types::{Added, LayerId, Placement, VmId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

/// The prefix of an error message that reports an outage.
pub(crate) const OUTAGE: &str = "the store or a registry is not available: ";

pub(crate) fn socket_in(directory: &Path) -> PathBuf {
    directory.join("socket")
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Status,
    /// The bytes of [`Files::overlay`] follow the reply.
    Attach {
        owner: VmId,
        #[serde(rename = "volumes")]
        devices: Attach,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        takes_overlay: bool,
    },
    /// Has the same effect as writing a VMM's dirty pages to [`Files::changes`], with fewer copies.
    CopyChanges {
        owner: VmId,
        memory: Mapping,
    },
    /// The same for the pages in a VMM's dump, which is then deleted.
    MoveDump {
        owner: VmId,
        path: PathBuf,
    },
    /// `image` starts with the layers that the guest has read so far.
    ExtendImage {
        owner: VmId,
        image: Vec<Placement>,
    },
    Seal {
        owner: VmId,
    },
    Detach {
        owner: VmId,
    },
    /// Releases the memory files that [`Attach::keep_memory`] has kept, except those of these stacks.
    KeepOnlyMemories(Vec<Vec<LayerId>>),
    /// Releases the memory files that are cached for later starts.
    EmptyMemoryCache,
    /// Asks for the fault of each VM that has one.
    Faults,
    /// Asks whether a read or a write on the owner's devices has been waiting for long.
    IsStalled {
        owner: VmId,
    },
    /// Asks how many bytes have been read from the owner's disk, and how many written to it.
    DiskTraffic {
        owner: VmId,
    },
    /// Answered once staging has room for an import.
    WaitForRoom,
    /// Reads a layer for another node. The answer is not JSON: see [`crate::neighbours`].
    ReadLayer {
        layer: LayerId,
        range: Range<u64>,
    },
    Shutdown,
}

impl Request {
    /// Returns the connection, on which the reply comes.
    pub(crate) async fn send(&self, socket: &Path) -> io::Result<UnixStream> {
        let mut stream = aenv_host::connect(socket).await?;
        stream.write_all((serde_json::to_string(self)? + "\n").as_bytes()).await.map(|()| stream)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub export: DiskExport,
    pub owners: Vec<VmId>,
    pub cache: CacheReport,
    #[serde(rename = "draft_bytes")]
    pub unsealed_bytes: u64,
    /// Reads and writes that wait for a fetch or for room.
    #[serde(default)]
    pub pending_requests: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Sealed {
    #[serde(flatten)]
    pub layers: Layers,
    pub added: Added,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum DiskExport {
    Ublk,
    Fuse,
}

/// Reads or writes on a VM's devices that have failed for good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    #[serde(rename = "harm")]
    pub severity: Severity,
    pub count: u64,
    /// Why the last one failed.
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Severity {
    /// The device is shared, so the failed request may have been another VM's.
    Possible,
    /// The VM must be stopped.
    Fatal,
}

/// Describes a VM's three devices: image, disk and memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attach {
    pub image: Vec<Placement>,
    pub layers: Layers,
    pub disk_size: u64,
    pub memory_size: u64,
    /// Keeps the memory file and its page cache after its last VM is gone. Set for base snapshots, which starts share.
    pub keep_memory: bool,
}

/// The stacks of the two writable devices, lowest layer first.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layers {
    pub disk: Vec<LayerId>,
    pub memory: Vec<LayerId>,
}

#[derive(Serialize, Deserialize)]
pub struct Files {
    pub image: PathBuf,
    pub disk: PathBuf,
    /// Memory as it was attached, to map privately. All who attach the same layers get the same file.
    pub memory: PathBuf,
    /// A capture writes memory's pages to this file, which stores those that changed.
    pub changes: PathBuf,
    /// If an overlay was asked for, `memory` may be an ancestor's. It is then out of date in these ranges.
    pub overlay: Option<Vec<Range<u64>>>,
    /// The daemon of release 0.1.0 does not.
    #[serde(default)]
    pub takes_dumps: bool,
}

/// The inner result is the daemon's answer.
pub(crate) async fn read_reply<T: DeserializeOwned>(stream: UnixStream) -> io::Result<Result<T, String>> {
    Ok(serde_json::from_slice(&read_raw(stream).await?)?)
}

pub(crate) async fn read_raw(mut stream: UnixStream) -> io::Result<Vec<u8>> {
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).await.map(|_| reply)
}

pub(crate) async fn read_attached(stream: UnixStream) -> io::Result<Result<(Files, Option<Pages>), String>> {
    let mut stream = BufReader::new(stream);
    let mut line = String::new();
    stream.read_line(&mut line).await?;
    let files: Files = match serde_json::from_str(&line)? {
        Ok(files) => files,
        Err(cause) => return Ok(Err(cause)),
    };
    let mut overlay = files.overlay.clone().map(Pages::zeroed).transpose()?;
    if let Some(pages) = &mut overlay {
        stream.read_exact(&mut pages.bytes).await?;
    }
    Ok(Ok((files, overlay)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_round_trip<T: Serialize + DeserializeOwned>(json: &str) {
        assert_eq!(serde_json::to_string(&serde_json::from_str::<T>(json).unwrap()).unwrap(), json);
    }

    #[test]
    fn messages_keep_the_spelling_of_the_first_release() {
        assert_round_trip::<Request>(
            r#"{"Attach":{"owner":"a","volumes":{"image":[],"layers":{"disk":["b"],"memory":[]},"disk_size":1,"memory_size":2,"keep_memory":false}}}"#,
        );
        assert_round_trip::<Fault>(r#"{"harm":"Fatal","count":1,"cause":"why"}"#);
        let status = r#"{"export":"fuse","owners":["a"],"cache":{"held_bytes":0,"fetches":0,"fetched_bytes":0,"waits":0},"draft_bytes":7}"#;
        let status: Status = serde_json::from_str(status).unwrap();
        assert_eq!((status.export.to_string(), status.unsealed_bytes), ("fuse".into(), 7));
    }
}
