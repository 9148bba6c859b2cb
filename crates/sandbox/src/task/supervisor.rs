//! What surrounds a task: the lock that makes its sandbox this process's, and a fresh start after a panic.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use aenv_machine::{Locks, Subject};
use aenv_types::SandboxId;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::sleep;

use crate::queue::{KILL_TIMEOUT, Queue};
use crate::registry::Registry;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn supervise(
    locks: Arc<Locks>,
    registry: Arc<Registry>,
    id: SandboxId,
    mut queue: Queue,
    run: impl Fn(&mut Queue) -> BoxFuture<'_, ()>,
) {
    // After a reload, the old process has the lock until it has carried out the commands that it had.
    let announce_kill = async {
        queue.kills.oldest().await;
        let _announcement = locks.lock(Subject::Kill(&id)).await;
        std::future::pending().await
    };
    let _lock = tokio::select! {
        biased;
        lock = locks.lock(Subject::Sandbox(&id)) => lock,
        never = announce_kill => never,
    };

    let killed_by_successor = async {
        registry.retired.cancelled().await;
        while !locks.is_held_elsewhere(Subject::Kill(&id)) {
            sleep(POLL_INTERVAL).await;
        }
        sleep(KILL_TIMEOUT).await;
    };
    tokio::select! {
        () = restart_on_panic(&id, &mut queue, run) => {}
        () = killed_by_successor => registry.remove(&id),
    }
}

/// A panic fails the one command that met it.
async fn restart_on_panic(id: &SandboxId, queue: &mut Queue, run: impl Fn(&mut Queue) -> BoxFuture<'_, ()>) {
    // All that a task could leave half changed is dropped with it. Its VM runs on, and the next task adopts it.
    while AssertUnwindSafe(run(queue)).catch_unwind().await.is_err() {
        tracing::error!("the task of sandbox {id} has panicked, and starts afresh");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Command;
    use crate::error::Error;
    use crate::queue::Inbox;

    #[tokio::test]
    async fn the_commands_behind_a_panic_are_still_answered() {
        let (inbox, mut queue) = Inbox::new();
        let [fatal, next] = [Command::CheckFault, Command::Leave].map(|command| inbox.post(command));
        restart_on_panic(&SandboxId::random(), &mut queue, |queue| {
            Box::pin(async {
                let (command, reply) = queue.commands.recv().await.unwrap();
                assert!(matches!(command, Command::Leave), "a bug");
                drop(reply.send(Err(Error::Closing)));
            })
        })
        .await;
        assert!(fatal.await.is_err());
        assert!(matches!(next.await, Ok(Err(Error::Closing))));
    }
}
