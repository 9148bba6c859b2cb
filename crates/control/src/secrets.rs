//! A project's secrets. Their values go in, and come out only at the egress proxy.

use std::collections::BTreeMap;

use aenv_catalog::Window;
use aenv_types::{Secret, random_hex};
use jiff::Timestamp;

use crate::{Error, ProjectControl, Result, detached, peers};

const MAX_SECRETS: i64 = 10_000;
const MAX_VALUE: usize = 64 << 10;
const MAX_ENTRIES: usize = 32;
const MAX_KEY: usize = 128;
const MAX_ENTRY_VALUE: usize = 1024;
const MAX_METADATA: usize = 8192;

pub struct NewSecret {
    pub name: String,
    pub value: String,
    pub metadata: BTreeMap<String, String>,
    /// It can then be used only through a placeholder that cannot be guessed.
    pub is_randomized: bool,
}

pub async fn create(project: &ProjectControl, new: NewSecret) -> Result<Secret> {
    let name = new.name.to_ascii_lowercase();
    if !Secret::is_name(&name) || name.starts_with(Secret::ID_PREFIX) {
        let message =
            "a secret's name must be 1 to 128 letters, digits, - and _, and must not start with sec_";
        return Err(Error::Invalid(message.into()));
    }
    check(&new.value, &new.metadata)?;
    let catalog = &project.records.catalog;
    if catalog.secret_totals().await?[0] >= MAX_SECRETS {
        return Err(Error::TooManySecrets(MAX_SECRETS));
    }
    let now = Timestamp::now();
    let secret = Secret {
        id: format!("{}{}", Secret::ID_PREFIX, random_hex(12)),
        reference: if new.is_randomized { Secret::random_reference() } else { name.clone() },
        name,
        version: 1,
        metadata: new.metadata,
        created_at: now,
        updated_at: now,
    };
    if !catalog.add_secret(&secret, &project.encrypt(new.value)).await? {
        return Err(Error::Conflict(format!(
            "a secret named {} exists: update it, or choose another name",
            secret.name
        )));
    }
    announce(project).await.map(|()| secret)
}

pub async fn get(project: &ProjectControl, id_or_name: &str) -> Result<Secret> {
    project.records.catalog.secret(&id_or_name.to_ascii_lowercase()).await?.ok_or_else(|| missing(id_or_name))
}

pub async fn list(project: &ProjectControl, window: Window) -> Result<Vec<Secret>> {
    Ok(project.records.catalog.secrets(window).await?)
}

/// Adds a version, which sandboxes' requests have from now on.
pub async fn update(
    project: &ProjectControl,
    id_or_name: &str,
    value: String,
    metadata: Option<BTreeMap<String, String>>,
) -> Result<Secret> {
    check(&value, metadata.as_ref().unwrap_or(&BTreeMap::new()))?;
    let value = project.encrypt(value);
    loop {
        let old = get(project, id_or_name).await?;
        let metadata = metadata.clone().unwrap_or(old.metadata);
        let new = Secret { version: old.version + 1, metadata, updated_at: Timestamp::now(), ..old };
        if project.records.catalog.update_secret(&new, &value).await? {
            return announce(project).await.map(|()| new);
        }
    }
}

pub async fn delete(project: &ProjectControl, id_or_name: &str) -> Result<()> {
    if !project.records.catalog.delete_secret(&id_or_name.to_ascii_lowercase()).await? {
        return Err(missing(id_or_name));
    }
    announce(project).await
}

/// Has every node give its proxy the change. One that fails to will notice it by itself within seconds.
async fn announce(project: &ProjectControl) -> Result<()> {
    let control = project.control.clone();
    detached(async move {
        let _ =
            tokio::join!(control.node.refresh_secrets(), peers::refresh_secrets(control.router.cluster()));
        Ok(())
    })
    .await
}

fn missing(id_or_name: &str) -> Error {
    Error::NotFound(format!("the secret {id_or_name:.200?} was not found: see `aenv secret list`"))
}

fn check(value: &str, metadata: &BTreeMap<String, String>) -> Result<()> {
    if value.is_empty() || value.len() > MAX_VALUE {
        return Err(Error::Invalid(format!("a secret's value must have 1 to {MAX_VALUE} bytes")));
    }
    if metadata.len() > MAX_ENTRIES
        || metadata.iter().any(|(key, value)| key.len() > MAX_KEY || value.len() > MAX_ENTRY_VALUE)
        || metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA
    {
        return Err(Error::Invalid(format!(
            "the metadata is over a limit: give at most {MAX_ENTRIES} entries, with keys of {MAX_KEY} bytes, values of \
             {MAX_ENTRY_VALUE}, and {MAX_METADATA} in all"
        )));
    }
    Ok(())
}
