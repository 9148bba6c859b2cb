//! One process from its start to its end: input, output and who listens.

use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_protocol::connect::Code;
use aenv_protocol::process::{Blob, Config, Event, Exit, Signal, Size, Start};
use bytes::BytesMut;
use rustix::process::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::Sender;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::launch::{self, OutputStream};
use crate::lock;
use crate::rpc::{Error, Result};

/// How long to wait for last words when a descendant may hold the output open for ever.
const LAST_OUTPUT: Duration = Duration::from_millis(500);

enum Audience {
    Listening(Vec<mpsc::Sender<Event>>),
    Ended(Exit),
}

pub(super) struct Process {
    pub(super) config: Config,
    pub(super) tag: Option<String>,
    pid: Pid,
    input: tokio::sync::Mutex<Option<Sender>>,
    terminal: Mutex<Option<OwnedFd>>,
    audience: Mutex<Audience>,
    killed: CancellationToken,
    timed_out: AtomicBool,
}

impl Process {
    pub(super) fn new(request: Start, pid: Pid, input: Option<Sender>, terminal: Option<OwnedFd>) -> Self {
        Self {
            config: request.process,
            tag: request.tag,
            pid,
            input: input.into(),
            terminal: terminal.into(),
            audience: Audience::Listening(Vec::new()).into(),
            killed: CancellationToken::new(),
            timed_out: false.into(),
        }
    }

    pub(super) fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().cast_unsigned()
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(*lock(&self.audience), Audience::Ended(_))
    }

    pub(super) fn timed_out(&self) -> bool {
        self.timed_out.load(Ordering::Relaxed)
    }

    /// A start event, the output from now on, and the end. A slow listener slows the process down.
    pub(super) fn listen(&self) -> mpsc::Receiver<Event> {
        let (listener, events) = mpsc::channel(4);
        let _ = listener.try_send(Event::Start { pid: self.pid() });
        match &mut *lock(&self.audience) {
            Audience::Listening(listeners) => listeners.push(listener),
            Audience::Ended(exit) => drop(listener.try_send(Event::End(exit.clone()))),
        }
        events
    }

    pub(super) async fn write(&self, bytes: &[u8]) -> Result<()> {
        let closed = || {
            Error::new(Code::FailedPrecondition, "the process's stdin is closed: start it with stdin enabled")
        };
        self.input.lock().await.as_mut().ok_or_else(closed)?.write_all(bytes).await.map_err(|_| closed())
    }

    pub(super) async fn close_input(&self) {
        self.input.lock().await.take();
    }

    pub(super) fn resize(&self, size: Size) -> Result<()> {
        let terminal = lock(&self.terminal);
        Ok(launch::resize(
            terminal.as_ref().ok_or_else(|| Error::invalid("the process has no terminal"))?,
            size,
        )?)
    }

    pub(super) fn signal(&self, signal: Signal) {
        let number = match signal {
            Signal::Terminate => rustix::process::Signal::TERM,
            Signal::Kill => rustix::process::Signal::KILL,
        };
        // It fails only if they have all exited.
        let _ = rustix::process::kill_process_group(self.pid, number);
        self.killed.cancel();
    }

    /// Returns when the process and its output have ended.
    pub(super) async fn supervise(
        self: &Arc<Self>,
        outputs: Vec<OutputStream>,
        exit: impl Future<Output = Exit>,
        limit: Option<Duration>,
    ) -> Exit {
        let pumps = outputs.into_iter().map(|output| tokio::spawn(self.clone().pump(output)));
        let drained = futures_util::future::join_all(pumps);
        let mut ended = pin!(async {
            let exit = exit.await;
            if lock(&self.terminal).take().is_some() {
                self.killed.cancel();
            }
            let given_up = async {
                self.killed.cancelled().await;
                tokio::time::sleep(LAST_OUTPUT).await;
            };
            tokio::select! { _ = drained => exit, () = given_up => exit }
        });
        match tokio::time::timeout(limit.unwrap_or(Duration::MAX), &mut ended).await {
            Ok(exit) => exit,
            Err(_) => {
                self.timed_out.store(true, Ordering::Relaxed);
                self.signal(Signal::Kill);
                ended.await
            }
        }
    }

    pub(super) async fn announce(&self, exit: Exit) {
        let audience = std::mem::replace(&mut *lock(&self.audience), Audience::Ended(exit.clone()));
        if let Audience::Listening(listeners) = audience {
            tell(listeners, Event::End(exit)).await;
        }
        self.close_input().await;
    }

    async fn pump(self: Arc<Self>, (mut source, label): OutputStream) {
        loop {
            let mut chunk = BytesMut::with_capacity(32 << 10);
            if !matches!(source.read_buf(&mut chunk).await, Ok(1..)) {
                return;
            }
            let listeners = match &mut *lock(&self.audience) {
                Audience::Listening(listeners) => {
                    listeners.retain(|listener| !listener.is_closed());
                    listeners.clone()
                }
                Audience::Ended(_) => Vec::new(),
            };
            tell(listeners, Event::Data(label(Blob(chunk.freeze())))).await;
        }
    }
}

async fn tell(listeners: Vec<mpsc::Sender<Event>>, event: Event) {
    futures_util::future::join_all(listeners.iter().map(|listener| listener.send(event.clone()))).await;
}
