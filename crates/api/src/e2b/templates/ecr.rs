//! Gets the password of Amazon's registry, which a build may ask for with AWS keys.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::Request;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use reqwest::Url;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

const TIMEOUT: Duration = Duration::from_secs(30);
const BODY: &str = "{}";

pub struct Ecr {
    /// The operator's URL for ECR's API, in place of each region's.
    pub endpoint: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct AwsKeys {
    aws_access_key_id: String,
    aws_secret_access_key: String,
    aws_region: String,
}

impl AwsKeys {
    /// The region becomes part of a host's name, and the key's ID part of a header.
    pub(super) fn check(&self) -> Result<(), &'static str> {
        let is_plain =
            |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
        let are_plain = is_plain(self.aws_region.trim()) && is_plain(self.aws_access_key_id.trim());
        are_plain
            .then_some(())
            .ok_or("awsRegion or awsAccessKeyId is malformed: give ones like us-east-1 and AKIA…")
    }
}

impl Ecr {
    /// Returns a user's name and a password, which lasts twelve hours.
    pub(super) async fn log_in(&self, keys: &AwsKeys) -> Result<(String, String)> {
        let region = keys.aws_region.trim().to_ascii_lowercase();
        let partition = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url =
            Url::parse(&self.endpoint.clone().unwrap_or(format!("https://api.ecr.{region}.{partition}")))?;
        let mut signed = Request::post(url.as_str())
            .header("content-type", "application/x-amz-json-1.1")
            .header("x-amz-target", "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken")
            .body(BODY.to_owned().into())?;
        let credential = AwsCredential {
            key_id: keys.aws_access_key_id.trim().into(),
            secret_key: keys.aws_secret_access_key.trim().into(),
            token: None,
        };
        AwsAuthorizer::new(&credential, "ecr", &region).try_authorize(&mut signed, None)?;

        let client = aenv_image::http_client(&url).timeout(TIMEOUT).build()?;
        let response = client.post(url).headers(signed.headers().clone()).body(BODY).send().await;
        let response = response.context("cannot reach ECR: check awsRegion")?;
        let status = response.status();
        let reply: Value = response.json().await.unwrap_or_default();
        let cause = reply["message"].as_str().or(reply["__type"].as_str()).unwrap_or("no reason");
        ensure!(
            status.is_success(),
            "ECR refused the keys ({cause}): they need the right ecr:GetAuthorizationToken"
        );
        let token = reply["authorizationData"][0]["authorizationToken"].as_str().unwrap_or_default();
        let login = String::from_utf8(BASE64_STANDARD.decode(token)?)?;
        login
            .split_once(':')
            .map(|(user, password)| (user.into(), password.into()))
            .context("ECR gave no password")
    }
}
