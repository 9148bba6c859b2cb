//! The messages between a server and the egress process. Each is a line of JSON, and each request has a connection.
//!
//! The process may be older than the server, so a new field needs a default, and must be safe to ignore.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use aenv_net::NetworkConfig;
use aenv_types::{Policy, Resolved, VmId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::Credentials;

/// The number is that of a VM's namespace.
#[derive(Serialize, Deserialize)]
pub(crate) struct Request(pub(crate) u32, pub(crate) Action);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Action {
    /// Starts to serve the namespace, or goes on. The reply is [`Resolved`], and another follows whenever that grows.
    ///
    /// The namespace is served for as long as this connection is open, and after that for as long as it has a guest.
    Attach {
        namespace: PathBuf,
        config: NetworkConfig,
        settings: Settings,
        resolved: Resolved,
    },
    /// For a namespace in which no user's code has run. The reply is [`Resolved`].
    Reassign(Settings, Resolved),
    /// Also resets the connections that the policy forbids. The reply is [`Resolved`].
    Enforce(Settings),
    SetCredentials(Credentials),
    ForgetConnections,
    Resolved,
    Refusals(VmId),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) policy: Policy,
    pub(crate) credentials: Credentials,
}

#[derive(Serialize, Deserialize)]
struct Failure {
    message: String,
    is_port_in_use: bool,
}

pub(crate) struct Connection(BufReader<UnixStream>);

impl Connection {
    pub(crate) fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line).await?;
        if !line.ends_with('\n') {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the egress process has ended"));
        }
        // The parser's own message could quote a secret.
        serde_json::from_str(&line).map_err(|_| io::Error::other("the egress process is of another version"))
    }

    pub(crate) async fn send_reply(&mut self, outcome: io::Result<impl Serialize + Sync>) -> io::Result<()> {
        let failure = |error: io::Error| Failure {
            message: error.to_string(),
            is_port_in_use: error.kind() == ErrorKind::AddrInUse,
        };
        self.send(&outcome.map_err(failure)).await
    }

    pub(crate) async fn receive_reply<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.receive::<Result<T, Failure>>().await?.map_err(|Failure { message, is_port_in_use }| {
            io::Error::new(if is_port_in_use { ErrorKind::AddrInUse } else { ErrorKind::Other }, message)
        })
    }

    pub(crate) async fn closed(&mut self) {
        let _ = self.0.fill_buf().await;
    }
}
