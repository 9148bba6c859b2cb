//! Calls about a guest's container. Their paths and messages are in [`aenv_guest_protocol::container`].

use aenv_guest_protocol::AGENT_PORT;
use anyhow::Result;
use hyper::Request;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, UPGRADE};
use hyper_util::rt::TokioIo;
use serde::Serialize;

use super::requests::accepted;
use super::{Agent, Stream};

/// Nothing here has a time limit. A refusal is an [`super::AgentError`].
impl Agent {
    pub async fn stream<B>(&self, path: &str, body: B) -> Result<Incoming>
    where
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let request = Request::post(path).header("host", "sandbox").body(body)?;
        let response = self.exchange(self.connect(AGENT_PORT, false).await?, request).await?;
        Ok(accepted(path, response).await?.into_body())
    }

    /// The connection stays open when the sandbox stops, so use it within [`Self::while_running`].
    pub async fn upgrade(&self, path: &str, message: &impl Serialize) -> Result<Box<dyn Stream>> {
        let request = Request::post(path)
            .header("host", "sandbox")
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, "tcp");
        let request = request.body(serde_json::to_string(message)?)?;
        let response = self.exchange(self.connect(AGENT_PORT, false).await?, request).await?;
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(accepted(path, response).await?).await?)))
    }
}
