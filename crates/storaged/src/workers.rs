//! Runs the requests that have to wait for a fetch or for room, so that other requests can overtake them.
//!
//! A request waits as a task, for as long as it takes. It has a thread and a read buffer only during one attempt.
//!
//! Requests thus finish in any order, as a real disk's may. A write is answered only once it is in its writable layer,
//! so a flush, which waits for the answers, leaves nothing pending here.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aenv_layer::Reach;
use aenv_store::{Miss, Runner, is_outage};
use aenv_sync::blocking;
use rustix::io::Errno;
use tokio::runtime::Builder;

use crate::STALL_TIMEOUT;
use crate::content::Content;
use crate::fetches::{Fetches, MAX_FETCHES};
use crate::requester::Requester;

/// Threads start on demand and end when idle. There are more than fetches can occupy.
const MAX_THREADS: usize = MAX_FETCHES + 64;
const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// A request that could not be answered at once.
pub(crate) struct Pending {
    pub(crate) content: Content,
    pub(crate) offset: u64,
    /// What the first attempt failed with.
    pub(crate) obstacle: io::Error,
    pub(crate) requester: Requester,
}

pub(crate) struct Workers {
    runner: Runner,
    pub(crate) fetches: Arc<Fetches>,
    pending: Arc<AtomicU64>,
}

impl Workers {
    pub(crate) fn new() -> io::Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).max_blocking_threads(MAX_THREADS).thread_name("worker").enable_time();
        Ok(Self { runner: Runner::build(&mut builder)?, fetches: Arc::default(), pending: Arc::default() })
    }

    /// How many requests wait now.
    pub(crate) fn pending(&self) -> u64 {
        self.pending.load(Relaxed)
    }

    pub(crate) fn read(
        &self,
        request: Pending,
        length: usize,
        reply: impl FnOnce(io::Result<Vec<u8>>) + Send + 'static,
    ) {
        let (content, offset) = (request.content.clone(), request.offset);
        let read = move |reach| {
            let mut bytes = vec![0; length];
            content.read(reach, &mut bytes, offset).map(|()| bytes)
        };
        self.start(request, read, reply);
    }

    pub(crate) fn write(
        &self,
        request: Pending,
        data: Vec<u8>,
        reply: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        let (content, offset) = (request.content.clone(), request.offset);
        self.start(request, move |reach| content.write(reach, &data, offset), reply);
    }

    pub(crate) fn in_background(&self, work: impl FnOnce() + Send + 'static) {
        self.runner.runtime().spawn_blocking(work);
    }

    fn start<T: Send + 'static>(
        &self,
        Pending { content, obstacle, requester, .. }: Pending,
        attempt: impl Fn(Reach) -> io::Result<T> + Send + Sync + 'static,
        reply: impl FnOnce(io::Result<T>) + Send + 'static,
    ) {
        let fetches = self.fetches.clone();
        let pending = self.pending.clone();
        pending.fetch_add(1, Relaxed);
        self.runner.runtime().spawn(async move {
            let stall = async {
                tokio::time::sleep(STALL_TIMEOUT).await;
                content.stall().await
            };
            // An unanswered request blocks its process's exit and its device's removal, so either one cancels it.
            let outcome = tokio::select! {
                outcome = retry(&fetches, obstacle, Arc::new(attempt)) => outcome,
                () = content.closed() => Err(Errno::IO.into()),
                () = requester.gone() => Err(Errno::IO.into()),
                never = stall => match never {},
            };
            pending.fetch_sub(1, Relaxed);
            reply(outcome);
        });
    }
}

/// Returns once an attempt has succeeded, or has failed for another reason than an outage or a lack of room.
async fn retry<T: Send + 'static>(
    fetches: &Fetches,
    mut obstacle: io::Error,
    attempt: Arc<impl Fn(Reach) -> io::Result<T> + Send + Sync + 'static>,
) -> io::Result<T> {
    let mut backoff = MIN_BACKOFF;
    let mut is_logged = false;
    loop {
        let (turn, thread) = match Miss::within(&obstacle) {
            Some(miss) => Some(fetches.wait_for_turn(miss).await).unzip(),
            None => (None, None),
        };
        if turn.is_some() || obstacle.kind() != ErrorKind::WouldBlock {
            let remote = attempt.clone();
            let permits = (turn.clone(), thread);
            // The attempt holds its permits until it ends, even if the request is cancelled first.
            match blocking(move || (remote(Reach::Remote), permits).0).await {
                Err(error) if is_outage(&error) => {
                    if !std::mem::replace(&mut is_logged, true) {
                        tracing::warn!("a read waits until it can be fetched: {error}");
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
        // The request keeps its turn while it sleeps, so that many requests do not hammer a server that is down.
        tokio::time::sleep(backoff).await;
        drop(turn);
        backoff = MAX_BACKOFF.min(2 * backoff);

        let local = attempt.clone();
        obstacle = match blocking(move || io::Result::Ok(local(Reach::Local))).await? {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
    }
}

#[cfg(test)]
mod tests;
