//! Decides which service a request is for, which user it acts as, and where its relative paths start.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_guest_protocol::connect::Code;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::account::{Account, Accounts};
use crate::agent::Agent;
use crate::container::Container;
use crate::mount_namespace::MountNamespace;
use crate::rpc::{Error, Result};

pub(crate) struct Caller {
    pub(crate) account: Account,
    pub(crate) service: Option<Arc<Container>>,
    /// Where its paths have their meaning.
    pub(crate) files: MountNamespace,
    working_dir: Option<String>,
}

impl Caller {
    /// A request that names no user acts as the image's user, or else as root. In a sandbox that has services, a
    /// request that names none is for the main one.
    pub(crate) fn named(agent: &Agent, name: Option<&str>, service: Option<&str>) -> Result<Self> {
        let service = agent.containers.service(service)?;
        let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        let (user, working_dir) = match service.as_ref().and_then(|service| service.spec()) {
            Some(spec) => (given(&spec.program.user), given(&spec.program.working_dir)),
            None => (agent.identity.borrow().user.clone(), agent.identity.borrow().working_dir.clone()),
        };
        let files = service.as_ref().map_or(Ok(MountNamespace::default()), |service| service.files())?;
        let name = name.filter(|name| !name.is_empty()).or(user.as_deref()).unwrap_or("0");
        let Some(account) = files.enter(|| Result::Ok(Accounts::load().find(name)))? else {
            let message = format!("the sandbox has no user {name:?}: see its /etc/passwd");
            return Err(Error::new(Code::Unauthenticated, message));
        };
        Ok(Self { account, service, files, working_dir })
    }

    /// RPCs name their user as `Authorization: Basic base64("name:")`.
    pub(crate) fn of_rpc(agent: &Agent, headers: &HeaderMap, service: Option<&str>) -> Result<Self> {
        let Some(header) = headers.get(AUTHORIZATION) else { return Self::named(agent, None, service) };
        let encoded = header.as_bytes().strip_prefix(b"Basic ");
        let Some(pair) = encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()) else {
            return Err(Error::new(Code::Unauthenticated, "name the user with Basic authorization"));
        };
        let pair = String::from_utf8_lossy(&pair);
        Self::named(agent, Some(pair.rsplit_once(':').map_or(&pair, |(name, _)| name)), service)
    }

    /// Runs `work` among the caller's files, on a thread that may block.
    pub(crate) async fn blocking<T: Send + 'static>(
        self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.files.clone().blocking(move || work(&self)).await
    }

    /// An empty path is the image's working directory, else home. Relative paths and `~` start from home.
    /// Call this within [`Self::files`].
    pub(crate) fn resolve(&self, path: &str) -> PathBuf {
        let home = &self.account.home;
        let full = match (path, &self.working_dir) {
            ("", Some(working_dir)) => Path::new("/").join(working_dir),
            ("", None) if !home.is_dir() => "/".into(),
            ("~", _) => home.clone(),
            _ => home.join(path.strip_prefix("~/").unwrap_or(path)),
        };
        full.components().collect()
    }
}
