//! One process from its start to its end.

use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::keyed::{Ending, Usage};
use aenv_guest_protocol::process::{Config, Signal, Size, Start};
use aenv_sync::lock;
use rustix::process::Pid;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::keys::Key;
use super::kill;
use super::launch::{self, Outputs, Streams};
use super::limits::Enforcer;
use super::output::Transcript;
use super::reaper::Reaped;
use crate::rpc::{Error, Result};

/// How long after a process's exit its descendants' output still counts as its own, as under Docker.
const LINGER: Duration = Duration::from_secs(2);
/// How long the output of a terminal, or of a process that was killed, may take to end.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
const OUTPUT_KEPT: usize = 1 << 20;
const OUTPUT_KEPT_WITH_A_KEY: usize = 8 << 20;

pub(crate) struct Process {
    pub(super) config: Config,
    pub(super) tag: Option<String>,
    pub(super) key: Option<Key>,
    /// The ID under which the host records it.
    pub(super) id: Option<String>,
    pub(crate) transcript: Transcript,
    /// What clients know it by.
    pub(super) shown_pid: u32,
    pid: Pid,
    input: tokio::sync::Mutex<Option<Sender>>,
    terminal: Mutex<Option<OwnedFd>>,
    killed: CancellationToken,
    enforcer: Mutex<Enforcer>,
    /// What its processes had used when they were last signalled.
    used_at_signal: Mutex<Usage>,
}

impl Process {
    /// Also returns the output streams, to be passed to [`Self::supervise`].
    pub(crate) fn new(
        request: Start,
        key: Option<Key>,
        pid: Pid,
        streams: Streams,
        enforcer: Enforcer,
    ) -> (Self, Outputs) {
        let kept = if key.is_some() { OUTPUT_KEPT_WITH_A_KEY } else { OUTPUT_KEPT };
        let process = Self {
            config: request.process,
            tag: request.tag,
            key,
            id: None,
            transcript: Transcript::new(Backlog::new(0, kept), enforcer.max_output()),
            shown_pid: pid.as_raw_nonzero().get().cast_unsigned(),
            pid,
            input: streams.input.into(),
            terminal: streams.terminal.into(),
            killed: CancellationToken::new(),
            enforcer: enforcer.into(),
            used_at_signal: Mutex::default(),
        };
        (process, streams.outputs)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().cast_unsigned()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.transcript.has_ended()
    }

    /// An estimate of the bytes that this record holds.
    pub(super) fn memory_size(&self) -> usize {
        let Config { args, envs, .. } = &self.config;
        self.transcript.memory_size() + args.iter().chain(envs.values()).map(String::len).sum::<usize>()
    }

    pub(crate) async fn write(&self, bytes: &[u8]) -> Result<()> {
        let closed = || {
            Error::new(Code::FailedPrecondition, "the process's stdin is closed: start it with stdin enabled")
        };
        self.input.lock().await.as_mut().ok_or_else(closed)?.write_all(bytes).await.map_err(|_| closed())
    }

    pub(crate) async fn close_input(&self) {
        self.input.lock().await.take();
    }

    pub(crate) fn resize(&self, size: Size) -> Result<()> {
        let terminal = lock(&self.terminal);
        let terminal = terminal.as_ref().ok_or_else(|| Error::invalid("the process has no terminal"))?;
        Ok(launch::resize(terminal, size)?)
    }

    pub(super) fn signal(&self, signal: Signal) {
        let number = match signal {
            Signal::Terminate => rustix::process::Signal::TERM,
            Signal::Kill => rustix::process::Signal::KILL,
        };
        // A terminal's other jobs get a hangup when its shell ends, which `nohup` lets them outlive.
        if lock(&self.terminal).is_none() {
            *lock(&self.used_at_signal) = kill::signal_all(self.pid(), number);
        } else {
            // This fails only if the whole process group has exited.
            let _ = rustix::process::kill_process_group(self.pid, number);
        }
        self.killed.cancel();
    }

    /// For a process that has been killed by other means than [`Self::signal`].
    pub(crate) fn stop_waiting_for_readers(&self) {
        self.killed.cancel();
    }

    /// Returns when the process and its output have ended.
    pub(crate) async fn supervise(&self, outputs: Outputs, exit: impl Future<Output = Reaped>) -> Ending {
        let began = Instant::now();
        let enforcer = std::mem::take(&mut *lock(&self.enforcer));
        let cutoff = CancellationToken::new();
        let _cut_off_on_return = cutoff.drop_guard_ref();
        let record =
            |(source, channel)| tokio::spawn(self.transcript.clone().record(source, channel, cutoff.clone()));
        let mut drained = pin!(futures_util::future::join_all(outputs.into_iter().map(record)));

        let mut exit = pin!(exit);
        let exceeding =
            timeout(enforcer.time.unwrap_or(Duration::MAX), enforcer.until_exceeded(&self.transcript));
        let ((exit, reaped), timed_out) = tokio::select! {
            biased;
            reaped = &mut exit => (reaped, false),
            exceeded = exceeding => {
                self.signal(Signal::Kill);
                enforcer.kill();
                (exit.await, exceeded.is_err())
            }
        };
        if self.killed.is_cancelled() {
            enforcer.kill();
        }
        let at_signal = *lock(&self.used_at_signal);
        let usage = Usage {
            time: began.elapsed(),
            cpu_time: reaped.cpu_time.max(at_signal.cpu_time).max(enforcer.cpu_time()),
            peak_memory_bytes: reaped.peak_memory_bytes.max(at_signal.peak_memory_bytes),
        };

        if lock(&self.terminal).take().is_some() {
            self.killed.cancel();
        }
        let given_up = async {
            if timeout(LINGER, self.killed.cancelled()).await.is_err() {
                cutoff.cancel();
                self.killed.cancelled().await;
            }
            self.transcript.make_room();
            sleep(DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            _ = &mut drained => {}
            () = given_up => {
                cutoff.cancel();
                let _ = timeout(LINGER, drained).await;
            }
        }
        Ending { exit, timed_out, exceeded: enforcer.exceeded(&self.transcript), usage: Some(usage) }
    }
}
