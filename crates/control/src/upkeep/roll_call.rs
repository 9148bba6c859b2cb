//! Finding out which GC roots belong to servers that run. Servers of different catalogs share only the store, so one writes
//! a call there, and all the others poll for it and answer with the roots that they use.
//!
//! Roots name no owner, so this also works after a single node has moved into a cluster. A server that was away answers
//! the last call when it is back.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use aenv_catalog::Catalog;
use aenv_store::Store;
use aenv_store::adoption::{self, Answer};
use aenv_sync::blocking;
use aenv_types::{Id, NodeId};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_secs(3);
/// A server that has not begun to answer by then counts as gone.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a server may take to finish its answer. It may have millions of records to list.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Roll {
    /// The roots of the servers that have answered.
    pub(crate) present: HashSet<Id>,
    /// The earlier answers of the servers that have not answered, each with its server's ID.
    pub(crate) absent: Vec<(NodeId, Answer)>,
}

/// Every root that was in the store before this was called, and that a server that runs uses, is `present`.
pub(crate) async fn call(store: &Store) -> Result<Roll> {
    let mut call = ask(store, adoption::call_roll).await?;
    let mut began = Instant::now();
    loop {
        sleep(SILENCE_TIMEOUT.saturating_sub(began.elapsed()).max(Duration::from_secs(1))).await;
        let answers = ask(store, adoption::answers).await?;
        // Servers answer only the latest call. Another server's later one serves this caller as well.
        if let Some(later) = ask(store, adoption::latest_roll_call).await?.filter(|latest| *latest != call) {
            call = later;
            began = Instant::now();
            continue;
        }
        let (present, absent): (Vec<_>, _) = answers.into_iter().partition(|(_, answer)| answer.call == call);
        match present.iter().find(|(_, answer)| answer.roots.is_none()) {
            Some((server, _)) if began.elapsed() > ANSWER_TIMEOUT => {
                return Err(Error::Conflict(format!(
                    "the server {server} uses this store, but has not said which records are its own: see its log, or stop it"
                )));
            }
            Some(_) => {}
            None => {
                let present = present.into_iter().flat_map(|(_, answer)| answer.roots).flatten().collect();
                return Ok(Roll { present, absent });
            }
        }
    }
}

pub(crate) async fn keep_answering(catalog: Catalog, store: Store) {
    let mut answering: Option<(Id, JoinHandle<()>)> = None;
    loop {
        // Errors are ignored here, because the operations that need the store report an outage.
        if let Ok(Some(call)) = ask(&store, adoption::latest_roll_call).await
            && answering.as_ref().is_none_or(|(known, _)| *known != call)
        {
            answering.take().inspect(|(_, task)| task.abort());
            let task = tokio::spawn(answer_until_stored(catalog.clone(), store.clone(), call.clone()));
            answering = Some((call, task));
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn answer_until_stored(catalog: Catalog, store: Store, call: Id) {
    while let Err(error) = answer(&catalog, &store, &call).await {
        tracing::warn!("cannot tell other servers which records are this one's yet: {error}");
        sleep(POLL_INTERVAL).await;
    }
}

async fn answer(catalog: &Catalog, store: &Store, call: &Id) -> Result<()> {
    let node = catalog.node();
    let put = async |roots| {
        let node = node.clone();
        let answer = Answer { call: call.clone(), roots };
        ask(store, move |store| adoption::put_answer(store, &node, &answer)).await
    };
    let own = node.clone();
    match ask(store, move |store| adoption::answer(store, &own)).await {
        Ok(Some(Answer { call: last, roots: Some(_) })) if last == *call => return Ok(()),
        _ => put(None).await?,
    }
    // In a cluster, the first node to see the call lists the catalog for all.
    let is_first = !catalog.is_shared()
        || catalog.agree_on(&format!("roll call {call}"), node.as_str()).await? == node.as_str();
    let mut roots = HashSet::new();
    if is_first {
        roots = catalog.root_ids().await?;
        // A volume has no root, and its own ID stands for its journal.
        roots.extend(catalog.all_volumes().await?.into_iter().map(|volume| Id::from(volume.id)));
    }
    // A record may be deleted already, while the tombstone of its root is not yet uploaded.
    roots.extend(store.staged_holders()?);
    put(Some(roots.into_iter().collect())).await
}

/// Runs `request` off the runtime's threads.
pub(crate) async fn ask<T: Send + 'static>(
    store: &Store,
    request: impl FnOnce(&Store) -> std::io::Result<T> + Send + 'static,
) -> Result<T> {
    let store = store.clone();
    Ok(blocking(move || request(&store)).await?)
}
