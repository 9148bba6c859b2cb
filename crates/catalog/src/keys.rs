//! API keys. The catalog has only their hashes.

use aenv_types::{Id, Project, random_hex};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::sql;
use crate::{Catalog, Result};

/// Older E2B clients insist on this form.
const PREFIX: &str = "e2b_";
const RANDOM_BYTES: usize = 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// Unlike the key's name, its ID is never used again.
    pub id: Id,
    pub name: String,
    pub project: Project,
    pub created_at: Timestamp,
}

/// Whose key a request has.
#[derive(Clone, Serialize, Deserialize)]
pub enum KeyHolder {
    /// The server's own key.
    Operator,
    Of(Key),
}

impl KeyHolder {
    pub fn key_id(&self) -> Option<&Id> {
        if let Self::Of(key) = self { Some(&key.id) } else { None }
    }
}

pub fn new_secret() -> String {
    format!("{PREFIX}{}", random_hex(RANDOM_BYTES))
}

/// Whether `text` has the form of a key's secret. Other text can be refused without a query.
pub fn is_key_shaped(text: &str) -> bool {
    text.strip_prefix(PREFIX).is_some_and(|digits| digits.len() == 2 * RANDOM_BYTES)
}

/// A secret is too random to be guessed from its hash, so a fast hash is enough.
fn hash(secret: &str) -> String {
    Id::derived(&[b"api key", secret.as_bytes()]).to_string()
}

impl Catalog {
    /// Returns the key and its secret, which cannot be read again later. Returns `None` if the name is taken.
    pub async fn create_key(&self, name: String, project: Project) -> Result<Option<(Key, String)>> {
        let key = Key { id: Id::random(), name, project, created_at: Timestamp::now() };
        let secret = new_secret();
        let insert = sql("INSERT INTO api_keys VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
            .bind(&key.id)
            .bind(&key.name)
            .bind(hash(&secret))
            .bind(serde_json::to_string(&key)?);
        Ok(insert.run(&self.database).await?.then_some((key, secret)))
    }

    pub async fn key_with_secret(&self, secret: &str) -> Result<Option<Key>> {
        if !is_key_shaped(secret) {
            return Ok(None);
        }
        let rows = sql("SELECT record FROM api_keys WHERE hash = $1").bind(hash(secret));
        Ok(rows.records(&self.database).await?.pop())
    }

    pub async fn key(&self, id: &Id) -> Result<Option<Key>> {
        let rows = sql("SELECT record FROM api_keys WHERE id = $1").bind(id);
        Ok(rows.records(&self.database).await?.pop())
    }

    pub async fn keys(&self) -> Result<Vec<Key>> {
        sql("SELECT record FROM api_keys ORDER BY name").records(&self.database).await
    }

    /// Returns whether there was such a key.
    pub async fn revoke_key(&self, name: &str) -> Result<bool> {
        let delete = sql("DELETE FROM api_keys WHERE name = $1").bind(name);
        let existed = delete.run(&self.database).await?;
        self.outwait_caches().await;
        Ok(existed)
    }
}
