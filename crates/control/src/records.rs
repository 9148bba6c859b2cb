//! Reading a project's records: its sandboxes, those that have ended, and its quota.

use aenv_catalog::{Prefilter, ProjectCatalog, Quota, Usage, Window};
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

    /// Lists the sandboxes in `window` that pass the filters. `prefilter` must let all through that `matches` does.
    pub async fn sandboxes(
        &self,
        window: Window,
        is_paused: Option<bool>,
        prefilter: &Prefilter,
        matches: impl Fn(&Sandbox) -> bool,
    ) -> Result<Vec<Sandbox>> {
        let read = |window| self.catalog.sandboxes_in(window, is_paused, prefilter);
        gather(window, read, Sandbox::position, matches).await
    }

    /// Like [`Self::sandboxes`], for those that have ended.
    pub async fn ended_sandboxes(
        &self,
        window: Window,
        prefilter: &Prefilter,
        matches: impl Fn(&Ended) -> bool,
    ) -> Result<Vec<Ended>> {
        gather(window, |window| self.catalog.ended_in(window, prefilter), |it| it.sandbox.position(), matches)
            .await
    }

    /// Visits sandboxes, newest first, until `visit` returns false.
    pub async fn each_sandbox(
        &self,
        is_paused: Option<bool>,
        prefilter: &Prefilter,
        visit: impl FnMut(Sandbox) -> bool,
    ) -> Result<()> {
        let read = |window| self.catalog.sandboxes_in(window, is_paused, prefilter);
        each(Window::newest(BATCH), read, Sandbox::position, visit).await
    }

    /// Like [`Self::each_sandbox`], for those that have ended.
    pub async fn each_ended(&self, prefilter: &Prefilter, visit: impl FnMut(Ended) -> bool) -> Result<()> {
        let read = |window| self.catalog.ended_in(window, prefilter);
        each(Window::newest(BATCH), read, |it| it.sandbox.position(), visit).await
    }

    pub async fn count_sandboxes(&self, is_paused: Option<bool>) -> Result<u64> {
        Ok(self.catalog.count_sandboxes(is_paused).await?.unsigned_abs())
    }

    pub async fn count_ended(&self) -> Result<u64> {
        Ok(self.catalog.count_ended().await?.unsigned_abs())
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

/// Reads records until enough of them match to fill `window`, or none are left.
async fn gather<T, F: Future<Output = aenv_catalog::Result<Vec<T>>>>(
    window: Window,
    read: impl Fn(Window) -> F,
    position: impl Fn(&T) -> (i64, String),
    matches: impl Fn(&T) -> bool,
) -> Result<Vec<T>> {
    let wanted = window.limit as usize;
    let mut found = Vec::new();
    let keep = |record| {
        found.extend(Some(record).filter(&matches));
        found.len() < wanted
    };
    each(window, read, position, keep).await.map(|()| found)
}

/// Reads batches of records, the first as small as `window`, until `visit` returns false.
async fn each<T, F: Future<Output = aenv_catalog::Result<Vec<T>>>>(
    mut window: Window,
    read: impl Fn(Window) -> F,
    position: impl Fn(&T) -> (i64, String),
    mut visit: impl FnMut(T) -> bool,
) -> Result<()> {
    window.limit = window.limit.min(BATCH);
    loop {
        let batch = read(window.clone()).await?;
        let Some(last) = batch.last() else { return Ok(()) };
        window = Window { after: Some(position(last)), limit: BATCH, ..window };
        if !batch.into_iter().all(&mut visit) {
            return Ok(());
        }
    }
}
