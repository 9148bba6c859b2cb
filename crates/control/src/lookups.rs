//! The budget for the catalog's work on behalf of callers who have not yet shown who they are.
//!
//! Looking up a key or a sandbox takes constant time, but the catalog has few connections, and a flood of such lookups
//! would fill their queue. So they wait here, and only a few at a time compete with known callers' queries.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_catalog::{CACHE_TIME, Catalog, Key};
use aenv_sync::lock;
use aenv_types::Id;
use tokio::sync::Semaphore;

use crate::{Error, Result};

const MAX_LOOKUPS: usize = 2;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Lookups {
    permits: Semaphore,
    /// The keys that were valid at their last lookup, and when that began, by their hashes. They skip the queue. In a
    /// cluster they also skip the lookup for a moment.
    valid_keys: Mutex<HashMap<Id, (Instant, Key)>>,
}

impl Default for Lookups {
    fn default() -> Self {
        Self { permits: Semaphore::new(MAX_LOOKUPS), valid_keys: Mutex::default() }
    }
}

impl Lookups {
    pub(crate) async fn run<T>(&self, lookup: impl Future<Output = T>) -> Result<T> {
        let _permit = tokio::time::timeout(QUEUE_TIMEOUT, self.permits.acquire())
            .await
            .map_err(|_| Error::unavailable("the catalog is too busy to check this request: try again"))?;
        Ok(lookup.await)
    }

    pub(crate) async fn key(&self, catalog: &Catalog, secret: &str) -> Result<Option<Key>> {
        if !aenv_catalog::is_key_shaped(secret) {
            return Ok(None);
        }
        let hash = Id::derived(&[secret.as_bytes()]);
        let last = lock(&self.valid_keys).get(&hash).cloned();
        let lookup = async { (Instant::now(), catalog.key_with_secret(secret).await) };
        let (began, key) = match last {
            Some((began, key)) if catalog.is_shared() && began.elapsed() < CACHE_TIME => {
                return Ok(Some(key));
            }
            Some(_) => lookup.await,
            None => self.run(lookup).await?,
        };
        let key = key?;
        match &key {
            Some(key) => lock(&self.valid_keys).insert(hash, (began, key.clone())),
            None => lock(&self.valid_keys).remove(&hash),
        };
        Ok(key)
    }
}

#[cfg(test)]
mod tests {
    use aenv_catalog::{Location, new_secret};
    use aenv_types::Project;
    use futures_util::FutureExt;

    use aenv_types::NodeId;

    use super::*;

    #[tokio::test]
    async fn a_key_that_was_valid_passes_the_queue_of_unknown_ones_until_it_is_revoked() {
        let directory = tempfile::tempdir().unwrap();
        let catalog =
            Catalog::open(&Location::File(directory.path().join("db")), NodeId::random()).await.unwrap();
        let (key, secret) = catalog.create_key("ci".into(), Project::default()).await.unwrap().unwrap();
        let lookups = Lookups::default();
        assert_eq!(lookups.key(&catalog, &secret).await.unwrap(), Some(key.clone()));

        let mut flood: Vec<_> = (0..100).map(|_| lookups.run(std::future::pending::<()>()).boxed()).collect();
        assert!(flood.iter_mut().all(|lookup| lookup.now_or_never().is_none()));
        let guess = new_secret();
        let mut unknown = lookups.key(&catalog, &guess).boxed();
        assert!((&mut unknown).now_or_never().is_none());
        assert_eq!(lookups.key(&catalog, &secret).await.unwrap(), Some(key));
        catalog.revoke_key("ci").await.unwrap();
        assert_eq!(lookups.key(&catalog, &secret).await.unwrap(), None);
        assert!(lock(&lookups.valid_keys).is_empty() && (&mut unknown).now_or_never().is_none());

        drop(flood);
        assert_eq!(unknown.await.unwrap(), None);
    }
}
