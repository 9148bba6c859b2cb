//! What the proxy needs for a policy, and no record may hold in the clear.

use std::collections::BTreeMap;
use std::io;

use aenv_types::{Destination, Policy, Project};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::Authority;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Credentials {
    /// It has the keys of [`Policy::headers`].
    pub headers: BTreeMap<Destination, Vec<Header>>,
    /// Set if there are headers.
    pub authority: Option<Authority>,
    pub socks_password: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub name: String,
    /// The value with its secrets filled in, or why there is none.
    pub value: Result<String, String>,
    /// If set, a request gets the value only in place of this one, and otherwise loses the header.
    pub only_for: Option<String>,
}

/// Where secrets are kept.
#[async_trait]
pub trait Vault: Send + Sync {
    async fn credentials(&self, project: &Project, policy: &Policy) -> io::Result<Credentials>;
    /// It changes whenever a secret of the project does.
    async fn revision(&self, project: &Project) -> io::Result<String>;
}
