//! Changing a record and its GC root together.
//!
//! A row in `intents` marks each such change. After a failure or a crash, the root is rewritten to match the record.
//!
//! A create and a resume need no intent, because a root that is wrong after their crash only keeps too much for a while.

use aenv_store::Store;
use aenv_sync::blocking;
use aenv_types::{GcRoot, Holder, Id, Sandbox};

use crate::database::{Statement, sql};
use crate::gc_roots::root_id;
use crate::{Catalog, Error, ProjectCatalog, Result, parse};

impl ProjectCatalog {
    /// Stores `root`, and then lets `write` make the record that needs it. Nothing else may be changing `subject`.
    pub async fn with_root<T>(
        &self,
        (store, subject, root): (&Store, &Id, GcRoot),
        write: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (intent, id) = self.begin_intent(subject).await?;
        let written = async {
            store.put_root(&id, &root)?;
            write.await
        }
        .await;
        if written.is_ok() || self.repair_root(store, subject, Some(root)).await.is_ok() {
            self.finish_intent(intent);
        }
        written
    }

    /// Lets `delete` remove the record, and then ends its `root`. After a failure the intent stays, for
    /// [`Catalog::recover`].
    pub async fn without_root(
        &self,
        (store, subject, root): (&Store, &Id, GcRoot),
        delete: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (intent, id) = self.begin_intent(subject).await?;
        delete.await?;
        if store.put_root(&id, &root.ended()).is_ok() {
            self.finish_intent(intent);
        }
        Ok(())
    }

    /// The store cannot check who owns a sandbox, so this refuses a node that has lost it before that node writes a root.
    /// Returns the intent, and the ID of the subject's root.
    async fn begin_intent(&self, subject: &Id) -> Result<(String, Id)> {
        let intent = Id::random().to_string();
        let insert = sql("INSERT INTO intents SELECT $1, $2, $3, $4 \
             WHERE NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = $2 AND COALESCE(node, '') <> $4) \
             RETURNING COALESCE((SELECT value FROM facts WHERE name = 'root ' || $2), $2)");
        let insert = insert.bind(&intent).bind(subject).bind(&self.project).bind(&self.node);
        Ok((intent, insert.ids(&self.database).await?.pop().ok_or(Error::NotOwner)?))
    }

    /// Deletes the intent in the background. If that fails, the next start only writes the same root again.
    fn finish_intent(&self, intent: String) {
        let database = self.database.clone();
        let delete = sql("DELETE FROM intents WHERE id = $1").bind(intent);
        tokio::spawn(async move { delete.run(&database).await });
    }

    /// Makes the root of `subject` match its record. `stored` is the root that the store has, if the caller knows it.
    async fn repair_root(&self, store: &Store, subject: &Id, stored: Option<GcRoot>) -> Result<()> {
        let template = self.template(subject.as_str()).await?.filter(|template| *template.id == *subject);
        let id = root_id(&self.database, subject).await?;
        let root = match (self.sandbox(&subject.clone().into()).await?, template, stored) {
            (Some(sandbox), ..) => Some(sandbox.root()),
            (_, Some(template), _) => Some(template.root()),
            (.., Some(stored)) => Some(stored.ended()),
            (None, None, None) => {
                let (store, id) = (store.clone(), id.clone());
                blocking(move || store.root(&id)).await?.map(GcRoot::ended)
            }
        };
        Ok(root.iter().try_for_each(|root| store.put_root(&id, root))?)
    }
}

impl Catalog {
    /// Adds a running sandbox, after its root. If the record never comes, the root lapses after the sandbox's deadline,
    /// unless [`Self::end_unrecorded_root`] ends it first.
    pub async fn add_with_root(&self, store: &Store, sandbox: &Sandbox) -> Result<()> {
        store.put_root(&sandbox.id, &sandbox.root())?;
        self.add_sandbox(sandbox).await
    }

    /// For an ID that has neither a record nor an ending.
    pub async fn end_unrecorded_root(&self, store: &Store, id: &Id) -> Result<()> {
        let (store, id) = (store.clone(), id.clone());
        blocking(move || match store.root(&id)? {
            Some(root @ GcRoot { holder: Holder::RunningSandbox { .. }, .. }) => {
                Ok(store.put_root(&id, &root.ended())?)
            }
            _ => Ok(()),
        })
        .await
    }

    /// Repairs the GC roots that this node's last server was changing. No change may be under way.
    pub async fn recover(&self, store: &Store) -> Result<()> {
        let intents = sql("SELECT id, subject, project FROM intents WHERE node = $1").bind(&self.node);
        self.repair_roots(store, intents).await
    }

    /// Ends the staged GC roots of paused sandboxes that another node ended while this one was down. Uploading such a
    /// root would keep its layers for ever. This is only for a cluster: on a single node, a root with no record is
    /// what a reindex restores.
    pub async fn end_orphaned_roots(&self, store: &Store) -> Result<()> {
        for holder in &store.staged_holders()? {
            if let Some(root @ GcRoot { holder: Holder::PausedSandbox(_), .. }) = store.root(holder)?
                && let Some(sandbox) = root.record_id()
                && self.sandbox(&sandbox.into()).await?.is_none()
            {
                store.put_root(holder, &root.ended())?;
            }
        }
        Ok(())
    }

    /// Repairs the GC roots that expelled nodes were changing. A sandbox that has a new owner is left to that owner.
    pub async fn recover_for_the_expelled(&self, store: &Store) -> Result<()> {
        let intents = sql(
            "SELECT id, subject, project FROM intents WHERE node NOT IN (SELECT id FROM nodes) \
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE sandboxes.id = subject AND sandboxes.node IS NOT NULL)",
        );
        self.repair_roots(store, intents).await
    }

    async fn repair_roots(&self, store: &Store, intents: Statement) -> Result<()> {
        for (intent, subject, project) in intents.rows::<(String, String, String)>(&self.database).await? {
            let catalog = self.of(&parse(project)?);
            catalog.repair_root(store, &parse(subject)?, None).await?;
            catalog.finish_intent(intent);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;
    use crate::tests::{SANDBOX_V1, open};
    use aenv_types::State;

    /// Drops `change` once it has reached `point`, as a crash would.
    async fn crash_in<F: Future>(change: impl FnOnce(oneshot::Sender<()>) -> F) {
        let (point, reached) = oneshot::channel();
        tokio::select! {
            _ = change(point) => panic!("it went on"),
            _ = reached => {}
        }
    }

    async fn halt(point: oneshot::Sender<()>) -> Result<()> {
        point.send(()).unwrap();
        std::future::pending().await
    }

    #[tokio::test]
    async fn a_root_follows_its_record_after_a_failure_or_a_crash() {
        let (place, catalog) = open().await;
        let path = |name| place.directory.path().join(name);
        let store = Store::open(path("store").to_str().unwrap(), &path("staging")).unwrap();
        let paused: Sandbox = serde_json::from_str(SANDBOX_V1).unwrap();
        let running = Sandbox { state: State::Running { deadline: paused.started_at }, ..paused.clone() };
        let (own, of) =
            (catalog.of(&paused.project), |sandbox: &Sandbox| (&store, &*paused.id, sandbox.root()));
        let holder = || store.root(&paused.id).unwrap().unwrap().holder;

        crash_in(|point| own.with_root(of(&paused), halt(point))).await;
        catalog.recover(&store).await.unwrap();
        assert!(matches!(holder(), Holder::Ended { .. }), "a create is undone");

        own.with_root(of(&paused), catalog.add_sandbox(&paused)).await.unwrap();
        own.with_root(of(&running), async { Err::<(), _>(Error::TooNew(0)) }).await.unwrap_err();
        assert!(matches!(holder(), Holder::PausedSandbox(_)), "a failed resume is undone");
        crash_in(|point| own.with_root(of(&running), halt(point))).await;
        catalog.recover(&store).await.unwrap();
        assert!(matches!(holder(), Holder::PausedSandbox(_)), "so is one that was cut short");

        let delete = sql("DELETE FROM sandboxes").run(&catalog.database);
        crash_in(|point| own.without_root(of(&paused), delete.then(|_| halt(point)))).await;
        catalog.recover(&store).await.unwrap();
        assert!(matches!(holder(), Holder::Ended { .. }), "a kill is finished");

        let lost = Id::random();
        store.put_root(&lost, &Sandbox { id: lost.clone().into(), ..paused.clone() }.root()).unwrap();
        catalog.recover(&store).await.unwrap();
        assert!(!store.root(&lost).unwrap().unwrap().has_ended(), "a reindex may need it");
        catalog.end_orphaned_roots(&store).await.unwrap();
        assert!(store.root(&lost).unwrap().unwrap().has_ended());
    }
}
