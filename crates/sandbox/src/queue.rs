//! The queue of one sandbox's commands. A kill waits its turn too, but the task can see it coming.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use crate::command::{Command, Outcome};
use crate::error::Result;

pub(crate) type Reply = oneshot::Sender<Result<Outcome>>;

/// How long a kill waits for the commands before it, and then for the VM to be gone.
pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The senders' end of a task's queue.
pub(crate) struct Inbox {
    sender: mpsc::Sender<(Command, Reply)>,
    kills: Kills,
}

/// The task's end.
pub(crate) struct Queue {
    pub(crate) commands: mpsc::Receiver<(Command, Reply)>,
    pub(crate) kills: Kills,
}

impl Inbox {
    pub(crate) fn new() -> (Self, Queue) {
        // The channel is bounded only so that it can tell its length: a kill or a shutdown always gets in.
        let (sender, commands) = mpsc::channel(Semaphore::MAX_PERMITS);
        let kills = Kills::default();
        (Self { sender, kills: kills.clone() }, Queue { commands, kills })
    }

    pub(crate) fn waiting(&self) -> usize {
        self.sender.max_capacity() - self.sender.capacity()
    }

    pub(crate) fn post(&self, command: Command) -> oneshot::Receiver<Result<Outcome>> {
        if command.is_kill() {
            self.kills.0.send_modify(|kills| kills.push_back(Instant::now()));
        }
        let (reply, outcome) = oneshot::channel();
        let _ = self.sender.try_send((command, reply));
        outcome
    }
}

/// When each kill in a queue was posted.
#[derive(Clone, Default)]
pub(crate) struct Kills(watch::Sender<VecDeque<Instant>>);

impl Kills {
    /// Returns when the oldest was posted, as soon as there is one.
    pub(crate) async fn oldest(&self) -> Instant {
        let mut kills = self.0.subscribe();
        let waiting = kills.wait_for(|kills| !kills.is_empty()).await;
        waiting.expect("this is a sender")[0]
    }

    /// Returns once a kill has waited for long enough.
    pub(crate) async fn overdue(&self) {
        sleep_until(self.oldest().await + KILL_TIMEOUT).await;
    }

    /// A kill that has left the queue interrupts nothing more, even if it fails.
    pub(crate) fn take_one(&self) {
        self.0.send_modify(|kills| _ = kills.pop_front());
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::lifecycle::Input;

    #[tokio::test]
    async fn only_a_kill_that_is_still_in_the_queue_can_interrupt() {
        let (inbox, queue) = Inbox::new();
        let _replies = [Input::Look, Input::Kill, Input::Kill].map(|it| inbox.post(Command::Apply(it)));
        for waits in [true, true, false] {
            assert_eq!(queue.kills.oldest().now_or_never().is_some(), waits);
            queue.kills.take_one();
        }
    }
}
