//! Gets the password of Amazon's registry with AWS keys.

use std::io;
use std::time::Duration;

use hyper::Request;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use reqwest::{StatusCode, Url};
use serde_json::Value;

use super::{docker_config, http_client};
use crate::{AwsKeys, Credentials, Error, Result};

const TIMEOUT: Duration = Duration::from_secs(30);
const BODY: &str = "{}";

pub(super) async fn log_in(keys: &AwsKeys, endpoint: Option<&str>) -> Result<Credentials> {
    keys.check()?;
    let region = keys.aws_region.trim().to_ascii_lowercase();
    let partition = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let usual = format!("https://api.ecr.{region}.{partition}");
    let url = Url::parse(endpoint.unwrap_or(&usual)).map_err(io::Error::other)?;
    let mut signed = Request::post(url.as_str())
        .header("content-type", "application/x-amz-json-1.1")
        .header("x-amz-target", "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken")
        .body(BODY.to_owned().into())
        .map_err(io::Error::other)?;
    let credential = AwsCredential {
        key_id: keys.aws_access_key_id.trim().into(),
        secret_key: keys.aws_secret_access_key.trim().into(),
        token: None,
    };
    AwsAuthorizer::new(&credential, "ecr", &region)
        .try_authorize(&mut signed, None)
        .map_err(io::Error::other)?;

    let client = http_client(&url).timeout(TIMEOUT).build()?;
    let response = client.post(url).headers(signed.headers().clone()).body(BODY).send().await?;
    let status = response.status();
    let reply: Value = response.json().await.unwrap_or_default();
    let token = reply["authorizationData"][0]["authorizationToken"].as_str();
    token.and_then(docker_config::decode).ok_or_else(|| {
        let cause = reply["message"].as_str().or(reply["__type"].as_str()).unwrap_or("no reason");
        let is_throttled =
            status == StatusCode::TOO_MANY_REQUESTS || reply["__type"] == "ThrottlingException";
        match status.is_server_error() || is_throttled {
            true => Error::Unavailable(format!("ECR gave no password ({cause}): try again")),
            false => Error::Denied(format!(
                "ECR refused the keys ({cause}): they need the right ecr:GetAuthorizationToken"
            )),
        }
    })
}
