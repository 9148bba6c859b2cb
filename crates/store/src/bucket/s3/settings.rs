//! Where a bucket is and how to sign for it, from the variables and the profile that AWS's own tools read.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use aenv_tls::Trust;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider};
use object_store::client::{HttpClient, HttpConnector};
use object_store::{ClientOptions, RetryConfig, StaticCredentialProvider};
use reqwest::{ClientBuilder, Url};

use super::profile::Profile;
use super::{READ_TIMEOUT, failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The variables that tell a role's keys where to come from.
const ROLE_VARIABLES: [(&str, AmazonS3ConfigKey); 8] = [
    ("AWS_WEB_IDENTITY_TOKEN_FILE", AmazonS3ConfigKey::WebIdentityTokenFile),
    ("AWS_ROLE_ARN", AmazonS3ConfigKey::RoleArn),
    ("AWS_ROLE_SESSION_NAME", AmazonS3ConfigKey::RoleSessionName),
    ("AWS_ENDPOINT_URL_STS", AmazonS3ConfigKey::StsEndpoint),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", AmazonS3ConfigKey::ContainerCredentialsRelativeUri),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", AmazonS3ConfigKey::ContainerCredentialsFullUri),
    ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", AmazonS3ConfigKey::ContainerAuthorizationTokenFile),
    ("AWS_EC2_METADATA_SERVICE_ENDPOINT", AmazonS3ConfigKey::MetadataEndpoint),
];

pub(super) struct Settings {
    builder: AmazonS3Builder,
    tls: aenv_tls::ClientConfig,
}

impl Settings {
    pub(super) fn read(bucket: &str, variable: &impl Fn(&str) -> Option<String>) -> io::Result<Self> {
        // This fails only if a provider is installed already.
        let _ = aenv_tls::provider().install_default();
        let profile = Profile::named_by(variable);
        let saved = profile.read()?;
        let setting =
            |names: &[&str], key| names.iter().find_map(|name| variable(name)).or(saved.get(key).cloned());
        let region = setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region").unwrap_or("us-east-1".into());
        let endpoint = setting(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"], "endpoint_url");
        let style =
            setting(&["AWS_S3_ADDRESSING_STYLE"], "addressing_style").map(|it| it.to_ascii_lowercase());
        let is_virtual = match style.as_deref() {
            None | Some("auto") => endpoint.is_none() && !bucket.contains('.'),
            Some("virtual") => true,
            Some("path") => false,
            Some(_) => return Err(refusal("AWS_S3_ADDRESSING_STYLE is unknown: use path or virtual")),
        };
        // The client retries only briefly, because callers that can wait out an outage retry by themselves.
        let retry = RetryConfig { max_retries: 3, retry_timeout: 2 * READ_TIMEOUT, ..RetryConfig::default() };
        let mut builder =
            AmazonS3Builder::new().with_region(region).with_bucket_name(bucket).with_retry(retry);
        builder = builder.clone().with_credentials(credentials(builder, profile, variable)?);

        let mut is_plain = false;
        if let Some(endpoint) = endpoint {
            let url = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            let url =
                url.ok_or(refusal("AWS_ENDPOINT_URL is malformed: write one like https://s3.example.com"))?;
            is_plain = url.scheme() == "http";
            let host = if is_virtual { format!("://{bucket}.") } else { "://".into() };
            builder = builder.with_endpoint(url.as_str().trim_end_matches('/').replacen("://", &host, 1));
        }
        let mut trust = Trust::default();
        match setting(&["AWS_CA_BUNDLE"], "ca_bundle") {
            Some(file) => trust.add_roots(file.as_ref())?,
            None if is_plain => {}
            None => trust.add_system_roots(),
        }
        let builder = builder.with_virtual_hosted_style_request(is_virtual).with_disable_bulk_delete(true);
        Ok(Self { builder, tls: trust.into_config()? })
    }

    pub(super) fn client(
        &self,
        set_timeout: impl Fn(ClientBuilder) -> ClientBuilder,
    ) -> io::Result<AmazonS3> {
        let client = reqwest::Client::builder().user_agent("aenv").connect_timeout(CONNECT_TIMEOUT);
        let client = set_timeout(client).tls_backend_preconfigured(self.tls.clone()).build();
        let connector = Connector(client.map_err(io::Error::other)?);
        self.builder.clone().with_http_connector(connector).build().map_err(failure)
    }
}

/// A builder without credentials asks the cloud's metadata address for some, so that happens only if the operator says so.
/// It has no endpoint yet, because the store's has nothing to do with where a role's keys come from.
fn credentials(
    mut builder: AmazonS3Builder,
    profile: Profile,
    variable: &impl Fn(&str) -> Option<String>,
) -> io::Result<AwsCredentialProvider> {
    let choice = variable("AENV_S3_CREDENTIALS").map(|choice| choice.to_ascii_lowercase());
    match (choice.as_deref(), variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")) {
        (Some("instance-role"), ..) => {
            for (name, key) in ROLE_VARIABLES {
                builder = variable(name).into_iter().fold(builder, |it, value| it.with_config(key, value));
            }
            Ok(builder.build().map_err(failure)?.credentials().clone())
        }
        (None, Some(key_id), Some(secret_key)) => {
            let token = variable("AWS_SESSION_TOKEN");
            Ok(Arc::new(StaticCredentialProvider::new(AwsCredential { key_id, secret_key, token })))
        }
        (None, None, None) => Ok(Arc::new(profile.into_provider()?)),
        _ => Err(refusal(
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AENV_S3_CREDENTIALS=instance-role",
        )),
    }
}

fn refusal(message: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}

#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_credentials_are_looked_for_unasked() {
        for set in ["", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AENV_S3_CREDENTIALS"] {
            let variable = |name: &str| [set, "HOME"].contains(&name).then(|| "/nowhere".into());
            let refusal = Settings::read("bucket", &variable).err().unwrap();
            assert!(refusal.to_string().contains("instance-role"), "{set}");
        }
    }
}
