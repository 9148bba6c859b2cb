//! API keys. A revocation holds on every node by the time that it returns.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use aenv_catalog::{Catalog, Key, KeyHolder};
use aenv_cluster::Cluster;
use aenv_sync::lock;
use aenv_types::{Id, Project};
use subtle::ConstantTimeEq;

use crate::lookups::Lookups;
use crate::{Error, Result};

pub struct Keys {
    operator_key: String,
    catalog: Catalog,
    cluster: Option<Arc<Cluster>>,
    lookups: Arc<Lookups>,
    /// Hashes of the secrets that [`Self::is_secret`] has found. A key stays here after it is revoked.
    known: Mutex<HashSet<Id>>,
}

impl Keys {
    pub(crate) fn new(
        operator_key: String,
        catalog: Catalog,
        cluster: Option<Arc<Cluster>>,
        lookups: Arc<Lookups>,
    ) -> Self {
        Self { operator_key, catalog, cluster, lookups, known: Mutex::default() }
    }

    /// The server's own key.
    pub fn operator_key(&self) -> &str {
        &self.operator_key
    }

    pub async fn holder_of(&self, secret: &str) -> Result<Option<KeyHolder>> {
        if is_same_secret(secret, &self.operator_key) {
            return Ok(Some(KeyHolder::Operator));
        }
        Ok(self.lookups.key(&self.catalog, secret).await?.map(KeyHolder::Of))
    }

    /// Whether `text` is a key of any project or any node, which a guest must not see.
    pub async fn is_secret(&self, text: &str) -> Result<bool> {
        let hash = Id::derived(&[text.as_bytes()]);
        if self.cluster.as_ref().is_some_and(|it| it.knows_key(text)) || lock(&self.known).contains(&hash) {
            return Ok(true);
        }
        Ok(self.holder_of(text).await?.inspect(|_| _ = lock(&self.known).insert(hash)).is_some())
    }

    pub async fn get(&self, id: &Id) -> Result<Option<Key>> {
        Ok(self.catalog.key(id).await?)
    }

    pub async fn list(&self) -> Result<Vec<Key>> {
        Ok(self.catalog.keys().await?)
    }

    /// Returns the key and its secret, which cannot be read again.
    pub async fn create(&self, name: &str, project: Project) -> Result<(Key, String)> {
        let Some((key, secret)) = self.catalog.create_key(name.into(), project).await? else {
            let message =
                format!("there is a key named {name} already: choose another name, or revoke that one");
            return Err(Error::Conflict(message));
        };
        tracing::info!("made the key {name} for the project {}", key.project);
        Ok((key, secret))
    }

    pub async fn revoke(&self, name: &str) -> Result<()> {
        if !self.catalog.revoke_key(name).await? {
            // The message does not quote the name, because the caller may have given the secret by mistake.
            return Err(Error::NotFound("no key has this name: see `aenv key list`".into()));
        }
        tracing::info!("revoked the key {name}");
        Ok(())
    }
}

/// Compares in constant time, so that the time taken does not tell where the two differ.
pub fn is_same_secret(given: impl AsRef<[u8]>, secret: &str) -> bool {
    given.as_ref().ct_eq(secret.as_bytes()).into()
}
