//! The server's Engine API: the requests that the relay passes on, and those that it makes itself.

use aenv_api_types::docker::PREFIX;
use anyhow::Result;
use hyper::header::{CONNECTION, CONTENT_TYPE, EXPECT, HOST, UPGRADE};
use hyper::http::request::Parts;
use reqwest::{Body, Method, RequestBuilder, StatusCode};
use serde_json::{Value, json};

use crate::connection::Connection;

pub(super) type Response = hyper::Response<Body>;

#[derive(Clone)]
pub(super) struct Engine(pub(super) Connection);

/// A refusal that the client gets with this status. Any other error of the relay's is a 500.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub(super) struct Refusal(pub(super) StatusCode, pub(super) String);

pub(super) fn invalid(message: impl ToString) -> anyhow::Error {
    Refusal(StatusCode::BAD_REQUEST, message.to_string()).into()
}

pub(super) fn json_reply(status: StatusCode, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, hyper::header::HeaderValue::from_static("application/json"));
    response
}

pub(super) fn error_reply(error: &anyhow::Error) -> Response {
    let status = error.downcast_ref().map_or(StatusCode::INTERNAL_SERVER_ERROR, |Refusal(status, _)| *status);
    json_reply(status, json!({"message": format!("{error:#}")}).to_string())
}

impl Engine {
    pub(super) async fn forward(&self, head: &Parts, body: impl Into<Body>) -> Result<reqwest::Response> {
        let mut headers = head.headers.clone();
        headers.remove(HOST);
        headers.remove(EXPECT);
        let path = format!("{PREFIX}{}", head.uri.path());
        let request = self.0.request_as_given(head.method.clone(), &path, head.uri.query(), headers);
        self.0.exchange(request.body(body)).await
    }

    /// A request about one container.
    pub(super) fn request(&self, method: Method, container: &str, rest: &[&str]) -> RequestBuilder {
        self.0.request(method, &[&["docker", "containers", container], rest].concat())
    }

    /// Returns `None` if there is no such container.
    pub(super) async fn inspect(&self, container: &str) -> Result<Option<Value>> {
        match self.0.find(&["docker", "containers", container, "json"]).await? {
            Some(response) => Ok(Some(response.json().await?)),
            None => Ok(None),
        }
    }

    pub(super) async fn connect(&self, container: &str, port: u16) -> Result<reqwest::Upgraded> {
        let request = self.request(Method::POST, container, &["aenv", "ports", &port.to_string()]);
        Ok(self
            .0
            .exchange(request.header(CONNECTION, "upgrade").header(UPGRADE, "tcp"))
            .await?
            .upgrade()
            .await?)
    }
}
