//! Serves one sandbox's volumes to its guest, over NFS version 3 (RFC 1813).
//!
//! A file's handle is its volume and its inode, and so is good on any node. A guest that is restored, forked or moved
//! connects again and goes on.

mod call;
mod procedures;
mod replies;
mod write_buffer;

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use aenv_types::{Project, SandboxId, VolumeMount};
use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::{StreamExt, TryStreamExt, stream};
use nfs3_types::rpc::fragment_header;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::JoinSet;

pub use self::call::Call;
use self::write_buffer::WriteBuffer;
use crate::content::CHUNK_SIZE;
use crate::{Filesystem, Volumes};

/// A guest's kernel has one for all of its mounts, and another for a moment while it mounts.
const MAX_CONNECTIONS: usize = 4;
const CALLS_AT_ONCE: usize = 8;
const MAX_CALL: u64 = CHUNK_SIZE + 4096;
/// How many calls on a connection are remembered, so that one that is sent again is not carried out twice.
const CALLS_REMEMBERED: usize = 256;

pub struct Server {
    sandbox: SandboxId,
    exports: Vec<Export>,
    buffer: WriteBuffer,
}

struct Export {
    filesystem: Filesystem,
    is_writable: bool,
}

impl Server {
    pub fn new(volumes: &Volumes, project: &Project, sandbox: SandboxId, mounts: &[VolumeMount]) -> Self {
        let export = |mount: &VolumeMount| Export {
            filesystem: volumes.open(project, &mount.volume),
            is_writable: mounts.iter().any(|other| other.volume == mount.volume && !other.is_read_only),
        };
        Self { sandbox, exports: mounts.iter().map(export).collect(), buffer: WriteBuffer::default() }
    }

    /// Serves for as long as the future is polled.
    pub async fn serve(self, listener: TcpListener) {
        let (server, mut connections) = (Arc::new(self), JoinSet::new());
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => drop(connections.spawn(server.clone().converse(stream))),
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                },
            }
        }
    }

    fn converse(self: Arc<Self>, mut stream: TcpStream) -> BoxFuture<'static, io::Result<()>> {
        async move {
            stream.set_nodelay(true)?;
            // A socket that waited for a stopped guest's FIN would keep its namespace for minutes.
            stream.set_zero_linger()?;
            let (reader, writer) = stream.split();
            let (server, writer, seen) = (&self, &Mutex::new(writer), &Mutex::new(VecDeque::new()));
            let messages = stream::try_unfold(BufReader::new(reader), async |mut reader| {
                read_message(&mut reader).await.map(|message| Some((message, reader)))
            });
            let answer = move |message: Bytes| {
                async move {
                    let call = Call::parse(message).ok_or(ErrorKind::InvalidData)?;
                    let xid = call.xid;
                    // A slow answer makes the guest ask again. On the same connection, the first answer will still reach it.
                    if remember(&mut *seen.lock().await, xid) {
                        return Ok(());
                    }
                    let Some(reply) = procedures::answer(server, call).await else {
                        seen.lock().await.retain(|other| *other != xid);
                        return Ok(());
                    };
                    writer.lock().await.write_all(&reply).await
                }
                .boxed()
            };
            messages.boxed().try_for_each_concurrent(CALLS_AT_ONCE, answer).await
        }
        .boxed()
    }
}

/// Returns whether the call was known already.
fn remember(seen: &mut VecDeque<u32>, xid: u32) -> bool {
    let is_repeat = seen.contains(&xid);
    seen.truncate(CALLS_REMEMBERED);
    seen.push_front(xid);
    is_repeat
}

async fn read_message(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Bytes> {
    let mut message = Vec::new();
    loop {
        let header = fragment_header { header: reader.read_u32().await? };
        let start = message.len();
        if start as u64 + u64::from(header.fragment_length()) > MAX_CALL {
            return Err(ErrorKind::InvalidData.into());
        }
        message.resize(start + header.fragment_length() as usize, 0);
        reader.read_exact(&mut message[start..]).await?;
        if header.eof() {
            return Ok(message.into());
        }
    }
}
