//! A bucket in S3, or in a server that speaks it.

mod upload;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use reqwest::Url;

use super::{Bucket, Content, Listing, Object, Piece};
use crate::{Runner, tls_provider};

/// A read that receives nothing for this long is retried.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct S3 {
    reader: AmazonS3,
    writer: AmazonS3,
    prefix: Path,
    runner: Runner,
}

impl S3 {
    /// `location` is `BUCKET/PREFIX`.
    pub(super) fn open(location: &str) -> io::Result<Self> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let variable = |name: &str| {
            std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|it| !it.is_empty())
        };
        let (builder, is_plain) = configure(bucket, variable)?;
        // This fails only if a provider is installed already.
        let _ = tls_provider().install_default();
        let options = ClientOptions::new()
            .with_allow_http(is_plain)
            .with_no_system_certificates(is_plain)
            .with_http1_only();
        let client = |options| builder.clone().with_client_options(options).build().map_err(failure);
        Ok(Self {
            reader: client(options.clone().with_timeout_disabled().with_read_timeout(READ_TIMEOUT))?,
            writer: client(options.with_timeout(WRITE_TIMEOUT))?,
            prefix: Path::parse(prefix).map_err(io::Error::other)?,
            runner: Runner::new()?,
        })
    }

    fn path(&self, key: &str) -> Path {
        key.split('/').fold(self.prefix.clone(), Path::join)
    }

    fn fetch(&self, key: &str, range: Option<Range<u64>>) -> io::Result<Piece> {
        let (client, path) = (self.reader.clone(), self.path(key));
        self.runner.run(async move {
            let reply = client.get_opts(&path, GetOptions::new().with_range(range)).await.map_err(failure)?;
            let (start, size) = (reply.range.start, reply.meta.size);
            Ok(Piece { start, bytes: reply.bytes().await.map_err(failure)?, size })
        })
    }
}

/// Returns the client's builder, and whether the endpoint is plain HTTP. A client without credentials would ask the
/// cloud's metadata address for some, so that is allowed only if the operator asks for it.
fn configure(bucket: &str, variable: impl Fn(&str) -> Option<String>) -> io::Result<(AmazonS3Builder, bool)> {
    let refuse = |message: &str| Err(io::Error::new(ErrorKind::InvalidInput, message));
    let choice = |name| variable(name).map(|value| value.to_ascii_lowercase());
    let mut builder = match (
        choice("AENV_S3_CREDENTIALS").as_deref(),
        variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")),
    ) {
        (Some("instance-role"), _) => AmazonS3Builder::from_env(),
        (None, Some((id, secret))) => {
            let builder = AmazonS3Builder::new().with_access_key_id(id).with_secret_access_key(secret);
            variable("AWS_SESSION_TOKEN").into_iter().fold(builder, AmazonS3Builder::with_token)
        }
        _ => {
            return refuse(
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AENV_S3_CREDENTIALS=instance-role",
            );
        }
    };
    let endpoint =
        ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"].into_iter().find_map(&variable);
    let is_virtual = match choice("AWS_S3_ADDRESSING_STYLE").as_deref() {
        None | Some("auto") => endpoint.is_none() && !bucket.contains('.'),
        Some("virtual") => true,
        Some("path") => false,
        Some(_) => return refuse("AWS_S3_ADDRESSING_STYLE is unknown: use path or virtual"),
    };
    let mut is_plain = false;
    if let Some(endpoint) = endpoint {
        let Some(url) = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
        else {
            return refuse("AWS_ENDPOINT_URL is malformed: write one like https://s3.example.com");
        };
        is_plain = url.scheme() == "http";
        let endpoint = url.as_str().trim_end_matches('/');
        builder = builder.with_endpoint(if is_virtual {
            endpoint.replacen("://", &format!("://{bucket}."), 1)
        } else {
            endpoint.into()
        });
    }
    let region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
    // The client retries only briefly, because callers that can wait out an outage retry by themselves.
    let retry = RetryConfig { max_retries: 3, retry_timeout: 2 * READ_TIMEOUT, ..RetryConfig::default() };
    let builder = region.into_iter().fold(builder, AmazonS3Builder::with_region).with_retry(retry);
    let builder = builder.with_bucket_name(bucket).with_virtual_hosted_style_request(is_virtual);
    Ok((builder.with_disable_bulk_delete(true), is_plain))
}

fn failure(error: object_store::Error) -> io::Error {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let message = error.to_string();
    let kind = match error {
        // An object that ends before the range has been cut short.
        _ if message.contains("<Code>InvalidRange</Code>") => ErrorKind::InvalidData,
        NotFound { .. } if !message.contains("NoSuchBucket") => ErrorKind::NotFound,
        NotFound { .. } | PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::ConnectionRefused,
        _ => ErrorKind::NotConnected,
    };
    io::Error::new(kind, message)
}

impl Bucket for S3 {
    fn get(&self, key: &str) -> io::Result<Bytes> {
        self.fetch(key, None).map(|piece| piece.bytes)
    }

    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Piece> {
        self.fetch(key, Some(range))
    }

    fn put(&self, key: &str, content: Content<'_>) -> io::Result<()> {
        upload::put(self, key, content)
    }

    fn abort_upload(&self, name: &str) -> io::Result<()> {
        upload::abort(self, name)
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        let (client, path) = (self.writer.clone(), self.path(key));
        crate::found(self.runner.run(async move { client.delete(&path).await.map_err(failure) })).map(drop)
    }

    fn list(&self, shelf: &str) -> Listing<'_> {
        let mut pages = Some(self.writer.list(Some(&self.path(shelf))).ready_chunks(1000));
        let next_page = move || {
            let mut stream = pages.take()?;
            match self.runner.run(async move { Ok((stream.next().await, stream)) }) {
                Ok((page, stream)) => {
                    pages = Some(stream);
                    Some(page?.into_iter().map(|object| object.map_err(failure)).collect())
                }
                Err(error) => Some(vec![Err(error)]),
            }
        };
        Box::new(std::iter::from_fn(next_page).flatten().map(|object| {
            let object = object?;
            let name = object.location.filename().unwrap_or_default().into();
            Ok(Object { name, size: object.size, modified: object.last_modified.into() })
        }))
    }

    fn local(&self) -> Option<&PathBuf> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_credentials_are_looked_for_unasked() {
        for set in ["", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AENV_S3_CREDENTIALS"] {
            let refusal = configure("bucket", |name| (name == set).then(|| "x".into())).unwrap_err();
            assert!(refusal.to_string().contains("instance-role"), "{set}");
        }
    }
}
