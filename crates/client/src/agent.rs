//! Requests to one sandbox's agent.

use anyhow::Result;
use reqwest::{Method, RequestBuilder};
use serde::Serialize;

use crate::connection::{Connection, text};
use crate::lookup;

#[derive(Clone)]
pub(super) struct Agent {
    server: Connection,
    sandbox: String,
    token: String,
}

impl Agent {
    pub(super) async fn of(server: &Connection, sandbox: &str) -> Result<Self> {
        let sandbox = server.get(&["sandboxes", &lookup::sandbox(server, sandbox).await?]).await?;
        let (id, token) = (text(&sandbox, "sandboxID")?, text(&sandbox, "envdAccessToken")?);
        Ok(Self { server: server.clone(), sandbox: id.into(), token: token.into() })
    }

    pub(super) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.server.request(method, &path.split('/').skip(1).collect::<Vec<_>>());
        request.header("e2b-sandbox-id", &self.sandbox).header("x-access-token", &self.token)
    }

    pub(super) fn rpc(&self, method: &str) -> RequestBuilder {
        self.request(Method::POST, &format!("/process.Process/{method}"))
    }

    pub(super) async fn call(&self, method: &str, message: &impl Serialize) -> Result<()> {
        self.server.send(self.rpc(method).json(message)).await.map(drop)
    }
}
