//! A profile in AWS's files, `~/.aws/config` and `~/.aws/credentials`.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use aenv_sync::blocking;
use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde::Deserialize;
use tokio::sync::Mutex;

/// How long keys in a file are used before it is read again.
const REREAD_INTERVAL: SignedDuration = SignedDuration::from_secs(10);
/// Keys from a process are renewed this long before they expire.
const RENEWAL_MARGIN: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug)]
pub(super) struct Profile {
    name: String,
    config: PathBuf,
    credentials: PathBuf,
}

/// What a `credential_process` prints.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Keys {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<Timestamp>,
}

impl Profile {
    pub(super) fn named_by(variable: &impl Fn(&str) -> Option<String>) -> Self {
        let home = variable("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default();
        let file = |name, usual| variable(name).map_or(home.join(".aws").join(usual), Into::into);
        Self {
            name: variable("AWS_PROFILE").unwrap_or("default".into()),
            config: file("AWS_CONFIG_FILE", "config"),
            credentials: file("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
        }
    }

    /// The profile's settings in both files. Nested ones, as those below `s3 =`, are among them.
    pub(super) fn read(&self) -> io::Result<HashMap<String, String>> {
        let mut settings = HashMap::new();
        for (file, prefix) in [(&self.config, "profile "), (&self.credentials, "")] {
            let text = crate::found(std::fs::read_to_string(file))
                .map_err(|it| crate::about(file.display(), &it))?;
            let lines = text.iter().flat_map(|text| text.trim_start_matches('\u{FEFF}').lines());
            let text = Vec::from_iter(lines.map(str::trim)).join("\n");
            let options =
                ini::ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
            let sections = ini::Ini::load_from_str_opt(&text, options).map_err(|error| {
                io::Error::other(format!("mend line {} of {}", error.line, file.display()))
            })?;
            let is_ours = |title: &str| title.strip_prefix(prefix).unwrap_or(title).trim() == self.name;
            let own =
                sections.iter().filter(|(title, _)| title.is_some_and(is_ours)).flat_map(|(_, it)| it.iter());
            settings.extend(own.map(|(key, value)| (key.to_ascii_lowercase(), value.trim().to_owned())));
        }
        settings.retain(|_, value| !value.is_empty());
        Ok(settings)
    }

    /// Returns the profile's keys, and when to ask again. A process may take a while.
    fn keys(&self) -> io::Result<(AwsCredential, Timestamp)> {
        let mut settings = self.read()?;
        let name = &self.name;
        let refuse = |why| io::Error::new(ErrorKind::InvalidInput, format!("the AWS profile {name:?} {why}"));
        let soon = Timestamp::now() + REREAD_INTERVAL;
        if ["role_arn", "sso_session", "sso_start_url"].iter().any(|key| settings.contains_key(*key)) {
            return Err(refuse(format!(
                "needs AWS's own tools: use another that has `credential_process = aws configure export-credentials \
                 --profile {name}`"
            )));
        }
        let pair = settings.remove("aws_access_key_id").zip(settings.remove("aws_secret_access_key"));
        if let Some((key_id, secret_key)) = pair {
            return Ok((
                AwsCredential { key_id, secret_key, token: settings.remove("aws_session_token") },
                soon,
            ));
        }
        let process = settings.remove("credential_process").ok_or_else(|| {
            refuse("has no keys: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or AENV_S3_CREDENTIALS=instance-role".into())
        })?;
        let output = Command::new("sh").args(["-c", &process]).output()?;
        let keys: Keys = serde_json::from_slice(&output.stdout).map_err(|_| {
            refuse(format!(
                "got no keys from its credential_process: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            ))
        })?;
        let due = keys.expiration.map_or(Timestamp::MAX, |time| soon.max(time - RENEWAL_MARGIN));
        Ok((
            AwsCredential {
                key_id: keys.access_key_id,
                secret_key: keys.secret_access_key,
                token: keys.session_token,
            },
            due,
        ))
    }

    pub(super) fn into_provider(self) -> io::Result<ProfileKeys> {
        let (keys, due) = self.keys()?;
        Ok(ProfileKeys { profile: self, current: Mutex::new((keys.into(), due)) })
    }
}

#[derive(Debug)]
pub(super) struct ProfileKeys {
    profile: Profile,
    current: Mutex<(Arc<AwsCredential>, Timestamp)>,
}

#[async_trait]
impl CredentialProvider for ProfileKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let (keys, due) = &mut *self.current.lock().await;
        if *due < Timestamp::now() {
            let profile = self.profile.clone();
            match blocking(move || profile.keys()).await {
                Ok((new, next)) => (*keys, *due) = (new.into(), next),
                // The old keys may work for some minutes more.
                Err(error) => {
                    tracing::warn!("the store's keys are not renewed: {error}");
                    *due = Timestamp::now() + REREAD_INTERVAL;
                }
            }
        }
        Ok(keys.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_profile_is_read_as_people_save_it_and_its_keys_are_renewed() {
        let home = tempfile::tempdir().unwrap();
        let [config, credentials] = ["config", "credentials"].map(|name| home.path().join(name));
        let process = r#"echo '{"Version": 1, "AccessKeyId": "made", "SecretAccessKey": "s"}'"#;
        let text = format!(
            "\u{FEFF}[default]\r\nregion = other\r\n[profile lab]\r\n# why\r\nRegion=eu-west-1\r\ns3 =\r\n  \
             addressing_style = path\r\ncredential_process = {process}\r\n"
        );
        std::fs::write(&config, text).unwrap();
        let profile = Profile { name: "lab".into(), config, credentials: credentials.clone() };
        let settings = profile.read().unwrap();
        assert_eq!([&settings["region"], &settings["addressing_style"]], ["eu-west-1", "path"]);

        let provider = profile.into_provider().unwrap();
        std::fs::write(credentials, "[lab]\nAWS_ACCESS_KEY_ID = saved\naws_secret_access_key = a/b+c=")
            .unwrap();
        assert_eq!(provider.get_credential().await.unwrap().key_id, "made");
        provider.current.lock().await.1 = Timestamp::MIN;
        assert_eq!(provider.get_credential().await.unwrap().secret_key, "a/b+c=");
    }
}
