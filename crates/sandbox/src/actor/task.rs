//! What surrounds an actor: the lock that makes its sandbox this process's, and a fresh start after a panic.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use aenv_sync::lock;
use aenv_types::Id;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::sleep;

use super::{Actor, Context};
use crate::locks::Subject;
use crate::orders::{KILL_TIMEOUT, Queue};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn run(context: Arc<Context>, id: Id, mut queue: Queue) {
    let locks = context.node.locks();
    // After a reload, the old process has the lock until it has carried out the orders that it had.
    let announce_kill = async {
        queue.kills.oldest().await;
        let _announcement = locks.lock(Subject::Kill(&id)).await;
        std::future::pending().await
    };
    let _lock = tokio::select! {
        biased;
        lock = locks.lock(Subject::Machine(&id)) => lock,
        never = announce_kill => never,
    };

    let serving = restart_on_panic(&id, &mut queue, |queue| {
        // The last actor may have published a record. Its VM runs on, and the new one adopts it.
        lock(&context.inboxes).entry(id.clone()).and_modify(|inbox| inbox.running = None);
        Actor::new(context.clone(), id.clone()).serve(queue).boxed()
    });
    let killed_by_successor = async {
        context.retired.cancelled().await;
        while !locks.is_held_elsewhere(Subject::Kill(&id)) {
            sleep(POLL_INTERVAL).await;
        }
        sleep(KILL_TIMEOUT).await;
    };
    tokio::select! {
        () = serving => {}
        () = killed_by_successor => drop(lock(&context.inboxes).remove(&id)),
    }
}

/// A panic fails the one order that met it.
async fn restart_on_panic(id: &Id, queue: &mut Queue, serve: impl Fn(&mut Queue) -> BoxFuture<'_, ()>) {
    // All that an actor could leave half changed is dropped with it.
    while AssertUnwindSafe(serve(queue)).catch_unwind().await.is_err() {
        tracing::error!("the task of sandbox {id} has panicked, and starts afresh");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::orders::{Inbox, Order};

    #[tokio::test]
    async fn the_orders_behind_a_panic_are_still_answered() {
        let (inbox, mut queue) = Inbox::new();
        let [fatal, next] = [Order::NoteHarm, Order::Leave].map(|order| inbox.post(order));
        restart_on_panic(&Id::random(), &mut queue, |queue| {
            Box::pin(async {
                let (order, reply) = queue.orders.recv().await.unwrap();
                assert!(matches!(order, Order::Leave), "a bug");
                drop(reply.send(Err(Error::Closing)));
            })
        })
        .await;
        assert!(fatal.await.is_err());
        assert!(matches!(next.await, Ok(Err(Error::Closing))));
    }
}
