//! API keys. The catalog has only their hashes.

use aenv_store::{Id, random_hex};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_scalar};

use crate::{Catalog, Project, Result, parse};

/// Older E2B clients insist on this form.
const PREFIX: &str = "e2b_";
const RANDOM_BYTES: usize = 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// Unlike its name, never used again.
    pub id: Id,
    pub name: String,
    pub project: Project,
    pub created_at: Timestamp,
}

pub fn new_secret() -> String {
    format!("{PREFIX}{}", random_hex(RANDOM_BYTES))
}

/// A secret is too random to be guessed from its hash, so a quick one will do.
fn hash(secret: &str) -> String {
    Id::derived(&[b"api key", secret.as_bytes()]).to_string()
}

impl Catalog {
    /// Returns the key and its secret, which cannot be had again; or nothing, if the name is taken.
    pub async fn create_key(&self, name: String, project: Project) -> Result<Option<(Key, String)>> {
        let (key, secret) =
            (Key { id: Id::random(), name, project, created_at: Timestamp::now() }, new_secret());
        let insert = query("INSERT INTO api_keys VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
            .bind(key.id.as_str())
            .bind(&key.name)
            .bind(hash(&secret))
            .bind(serde_json::to_string(&key)?);
        Ok((insert.execute(&self.pool).await?.rows_affected() == 1).then_some((key, secret)))
    }

    pub async fn key_with_secret(&self, secret: &str) -> Result<Option<Key>> {
        if secret.strip_prefix(PREFIX).is_none_or(|digits| digits.len() != 2 * RANDOM_BYTES) {
            return Ok(None);
        }
        let rows = query_scalar("SELECT record FROM api_keys WHERE hash = $1").bind(hash(secret));
        Ok(parse(rows.fetch_all(&self.pool).await?)?.pop())
    }

    pub async fn key(&self, id: &Id) -> Result<Option<Key>> {
        let rows = query_scalar("SELECT record FROM api_keys WHERE id = $1").bind(id.as_str());
        Ok(parse(rows.fetch_all(&self.pool).await?)?.pop())
    }

    pub async fn keys(&self) -> Result<Vec<Key>> {
        parse(query_scalar("SELECT record FROM api_keys ORDER BY name").fetch_all(&self.pool).await?)
    }

    /// Says whether there was one.
    pub async fn revoke_key(&self, name: &str) -> Result<bool> {
        let delete = query("DELETE FROM api_keys WHERE name = $1").bind(name);
        Ok(delete.execute(&self.pool).await?.rows_affected() == 1)
    }
}
