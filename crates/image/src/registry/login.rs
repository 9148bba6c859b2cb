//! Logins, and the places where they are kept.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::docker_login;
use crate::{Error, Result};

/// Docker's user name for a password that is really a refresh token.
pub(super) const IDENTITY_TOKEN: &str = "<token>";

#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl Credentials {
    pub fn identity_token(token: String) -> Self {
        Self { username: IDENTITY_TOKEN.into(), password: token }
    }
}

/// Keys with which to ask for ECR's password, which lasts only twelve hours.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AwsKeys {
    pub aws_access_key_id: String,
    pub aws_secret_access_key: String,
    pub aws_region: String,
}

impl AwsKeys {
    /// The region becomes part of a host's name, and the key's ID part of a header.
    pub fn check(&self) -> Result<()> {
        let is_plain =
            |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
        if is_plain(self.aws_region.trim()) && is_plain(self.aws_access_key_id.trim()) {
            return Ok(());
        }
        Err(Error::Invalid(
            "awsRegion or awsAccessKeyId is malformed: give ones like us-east-1 and AKIA…".into(),
        ))
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "username and password, or awsAccessKeyId, awsSecretAccessKey and awsRegion")]
pub enum Login {
    Password(Credentials),
    Aws(AwsKeys),
}

impl Login {
    pub fn as_saved(&self) -> String {
        let mut saved = serde_json::json!(self);
        saved["version"] = 1.into();
        saved.to_string()
    }
}

/// Where a login may be. It is read anew each time that a registry asks for one, so one that expires gets renewed.
pub(super) enum Source {
    Given(Login),
    /// A file with [`Login::as_saved`].
    Saved(PathBuf),
    /// The directory of a `config.json`.
    Docker(PathBuf),
}

impl Source {
    /// `ecr` is the operator's URL for ECR's API, in place of each region's.
    pub(super) async fn credentials(&self, registry: &str, ecr: Option<&str>) -> Result<Option<Credentials>> {
        let login = match self {
            Self::Given(login) => Some(login.clone()),
            Self::Saved(file) => serde_json::from_slice(&std::fs::read(file).unwrap_or_default()).ok(),
            Self::Docker(directory) => return docker_login(directory, registry).await,
        };
        match (login, ecr) {
            (Some(Login::Password(credentials)), _) => Ok(Some(credentials)),
            #[cfg(feature = "store")]
            (Some(Login::Aws(keys)), endpoint) => super::ecr::log_in(&keys, endpoint).await.map(Some),
            _ => Ok(None),
        }
    }
}
