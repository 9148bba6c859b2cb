//! The messages of the agent's `process.Process` service, in protobuf's JSON form.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Bytes, which travel as base64.
#[derive(Clone, Debug, PartialEq)]
pub struct Blob(pub bytes::Bytes);

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes =
            BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
        Ok(Self(bytes.into()))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    pub cwd: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: Size,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Start {
    pub process: Config,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    /// Standard input is an open pipe unless this is `false`.
    pub stdin: Option<bool>,
    /// An extension of aenv's, for build steps: when this process exits, all others are killed, as in a container.
    #[serde(default)]
    pub ends_all: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// The request of `Connect` and of `CloseStdin`.
#[derive(Serialize, Deserialize)]
pub struct Select {
    pub process: Selector,
}

#[derive(Serialize, Deserialize)]
pub struct Update {
    pub process: Selector,
    pub pty: Option<Pty>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(Blob),
    Pty(Blob),
}

#[derive(Serialize, Deserialize)]
pub struct SendInput {
    pub process: Selector,
    pub input: Input,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInput {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Signal {
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate,
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
}

#[derive(Serialize, Deserialize)]
pub struct SendSignal {
    pub process: Selector,
    pub signal: Signal,
}

/// A message of the streams that `Start` and `Connect` return.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Start { pid: u32 },
    Data(Output),
    End(Exit),
    Keepalive {},
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Output {
    Stdout(Blob),
    Stderr(Blob),
    Pty(Blob),
}

impl Output {
    pub fn bytes(&self) -> &[u8] {
        let (Self::Stdout(blob) | Self::Stderr(blob) | Self::Pty(blob)) = self;
        &blob.0
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Exit {
    /// 128 plus the signal's number if one ended the process. The agent of release 0.1.0 gives -1 for that.
    pub exit_code: i32,
    pub exited: bool,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// The names that E2B's agent gives to signals. Clients match on them.
const SIGNALS: [(i32, &str); 6] = [
    (libc::SIGHUP, "hangup"),
    (libc::SIGINT, "interrupt"),
    (libc::SIGABRT, "aborted"),
    (libc::SIGKILL, "killed"),
    (libc::SIGSEGV, "segmentation fault"),
    (libc::SIGTERM, "terminated"),
];

impl Exit {
    pub fn with_code(exit_code: i32) -> Self {
        let status = format!("exit status {exit_code}");
        Self { exit_code, exited: true, error: (exit_code != 0).then(|| status.clone()), status }
    }

    pub fn by_signal(signal: i32) -> Self {
        let status = match SIGNALS.iter().find(|(number, _)| *number == signal) {
            Some((_, name)) => format!("signal: {name}"),
            None => format!("signal: signal {signal}"),
        };
        Self { exit_code: 128 + signal, exited: false, error: Some(status.clone()), status }
    }

    /// The status as a shell reports it: the exit code, or 128 plus the signal's number.
    pub fn shell_status(&self) -> u8 {
        let signal = || (1..=64).find(|signal| Self::by_signal(*signal).status == self.status);
        let status = if self.exited { Some(self.exit_code) } else { signal().map(|signal| 128 + signal) };
        status.and_then(|status| status.try_into().ok()).unwrap_or(u8::MAX)
    }
}
