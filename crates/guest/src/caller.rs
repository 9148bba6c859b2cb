//! Decides which user a request acts as, and where its relative paths start.

use std::path::{Path, PathBuf};

use aenv_guest_protocol::connect::Code;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::account::{Account, Accounts};
use crate::agent::Agent;
use crate::rpc::{Error, Result};

pub(crate) struct Caller {
    pub(crate) account: Account,
    working_dir: Option<String>,
}

impl Caller {
    /// A request that names no user acts as the image's user, or else as root.
    pub(crate) fn named(agent: &Agent, name: Option<&str>) -> Result<Self> {
        let identity = agent.identity.borrow();
        let name = name.filter(|name| !name.is_empty()).or(identity.user.as_deref()).unwrap_or("0");
        let Some(account) = Accounts::load().find(name) else {
            let message = format!("the sandbox has no user {name:?}: see its /etc/passwd");
            return Err(Error::new(Code::Unauthenticated, message));
        };
        Ok(Self { account, working_dir: identity.working_dir.clone() })
    }

    /// RPCs name their user as `Authorization: Basic base64("name:")`.
    pub(crate) fn of_rpc(agent: &Agent, headers: &HeaderMap) -> Result<Self> {
        let Some(header) = headers.get(AUTHORIZATION) else { return Self::named(agent, None) };
        let encoded = header.as_bytes().strip_prefix(b"Basic ");
        let Some(pair) = encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()) else {
            return Err(Error::new(Code::Unauthenticated, "name the user with Basic authorization"));
        };
        let pair = String::from_utf8_lossy(&pair);
        Self::named(agent, Some(pair.rsplit_once(':').map_or(&pair, |(name, _)| name)))
    }

    /// An empty path is the image's working directory, else home. Relative paths and `~` start from home.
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
