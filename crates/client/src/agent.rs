//! Requests to one sandbox's agent.

use anyhow::Result;
use reqwest::{Method, RequestBuilder};

use super::{Connection, lookup, text};

#[derive(Clone)]
pub(super) struct Agent {
    pub(super) server: Connection,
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
}
