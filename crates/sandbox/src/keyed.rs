//! Commands that run once for each key. The guest keeps the keys, so they share the fate of their commands' effects.

use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::keyed::{Command, MAX_WAIT, PATH, Progress};
use aenv_machine::{AgentError, MAX_REPLY};
use aenv_types::SandboxId;

use crate::error::{Error, Result};
use crate::project::ProjectSandboxes;

/// This is within the minute that proxies commonly wait.
const REPLY_TIMEOUT: Duration = MAX_WAIT.saturating_add(Duration::from_secs(30));

impl ProjectSandboxes {
    /// Starts the command, unless a command with its key has started. Whatever fails, the same call can be made again.
    pub async fn run_once(&self, id: &SandboxId, command: &Command) -> Result<Progress> {
        let agent = self.agent(id).await?;
        agent.ask(PATH, command, REPLY_TIMEOUT, MAX_REPLY).await.map_err(|error| {
            match AgentError::within(&error).map(|reply| (reply.code, reply.message.clone())) {
                Some((Code::InvalidArgument | Code::Unauthenticated, message)) => Error::Invalid(message),
                Some((_, message)) => Error::Conflict(message),
                None => Error::Unresponsive(id.clone(), error),
            }
        })
    }
}
