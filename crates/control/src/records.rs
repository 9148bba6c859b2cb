//! Reading a project's records: its sandboxes, those that have ended, and its quota.

use aenv_catalog::{ProjectCatalog, Quota, Usage, Window};
use aenv_types::{Ended, Project, Sandbox, SandboxId};

use crate::Result;

/// How many records are read at once, when a filter has left a page short.
const BATCH: u32 = 1000;

#[derive(Clone)]
pub struct Records {
    pub(crate) catalog: ProjectCatalog,
}

impl Records {
    pub fn project(&self) -> &Project {
        self.catalog.project()
    }

    /// Lists the sandboxes in `window` that pass the filters. The list may be longer than the window's limit.
    pub async fn sandboxes(
        &self,
        window: Window,
        is_paused: Option<bool>,
        matches: impl Fn(&Sandbox) -> bool,
    ) -> Result<Vec<Sandbox>> {
        gather(window, |window| self.catalog.sandboxes_in(window, is_paused), Sandbox::position, matches)
            .await
    }

    /// Like [`Self::sandboxes`], for those that have ended.
    pub async fn ended_sandboxes(
        &self,
        window: Window,
        matches: impl Fn(&Ended) -> bool,
    ) -> Result<Vec<Ended>> {
        gather(window, |window| self.catalog.ended_in(window), |ended| ended.sandbox.position(), matches)
            .await
    }

    pub async fn ended_sandbox(&self, id: &SandboxId) -> Result<Option<Ended>> {
        Ok(self.catalog.ended(id).await?)
    }

    pub async fn quota(&self) -> Result<(Quota, Usage)> {
        Ok((self.catalog.quota().await?, self.catalog.usage().await?))
    }
}

/// Text that is not an ID is reported as a sandbox that was not found.
pub fn parse_sandbox_id(text: &str) -> aenv_sandbox::Result<SandboxId> {
    text.trim().to_ascii_lowercase().try_into().map_err(|_| aenv_sandbox::Error::NotFound(text.into()))
}

/// Reads batches of records until enough of them match to fill `window`, or none are left.
async fn gather<T, F: Future<Output = aenv_catalog::Result<Vec<T>>>>(
    mut window: Window,
    read: impl Fn(Window) -> F,
    position: impl Fn(&T) -> (i64, String),
    matches: impl Fn(&T) -> bool,
) -> Result<Vec<T>> {
    let wanted = window.limit as usize;
    let mut found = Vec::new();
    window.limit = window.limit.min(BATCH);
    while found.len() < wanted {
        let batch = read(window.clone()).await?;
        let Some(last) = batch.last() else { break };
        window = Window { after: Some(position(last)), limit: BATCH, ..window };
        found.extend(batch.into_iter().filter(&matches));
    }
    Ok(found)
}
