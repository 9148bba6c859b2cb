//! Decides which user a request acts as, and where its relative paths start.

use std::path::{Path, PathBuf};

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::control::Identity;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::sync::watch;

use crate::account::{Account, Accounts};
use crate::rpc::{Error, Result};

/// Finds the caller of a request, with the defaults that the host sent last.
#[derive(Clone)]
pub(crate) struct Callers(pub(crate) watch::Receiver<Identity>);

impl Callers {
    /// A request that names no user acts as the image's user, or else as root.
    pub(crate) fn named(&self, name: Option<&str>) -> Result<Caller> {
        let identity = self.0.borrow();
        let name = name.filter(|name| !name.is_empty()).or(identity.user.as_deref()).unwrap_or("0");
        let Some(account) = Accounts::load().find(name) else {
            let message = format!("the sandbox has no user {name:?}: see its /etc/passwd");
            return Err(Error::new(Code::Unauthenticated, message));
        };
        Ok(Caller { account, working_dir: identity.working_dir.clone() })
    }

    /// RPCs name their user as `Authorization: Basic base64("name:")`.
    pub(crate) fn of_rpc(&self, headers: &HeaderMap) -> Result<Caller> {
        let Some(header) = headers.get(AUTHORIZATION) else { return self.named(None) };
        let encoded = header.as_bytes().strip_prefix(b"Basic ");
        let Some(pair) = encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()) else {
            return Err(Error::new(Code::Unauthenticated, "name the user with Basic authorization"));
        };
        let pair = String::from_utf8_lossy(&pair);
        self.named(Some(pair.rsplit_once(':').map_or(&pair, |(name, _)| name)))
    }
}

pub(crate) struct Caller {
    pub(crate) account: Account,
    working_dir: Option<String>,
}

impl Caller {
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
