//! Commands that run once for each key. The guest keeps the keys, so they share the fate of their commands' effects.

use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::keyed::{Command, MAX_WAIT, PATH, Progress};
use aenv_types::Id;

use crate::agent::{MAX_REPLY, Rebuff};
use crate::{Error, ProjectSandboxes, Result};

/// Within the minute that proxies commonly wait.
const TIMEOUT: Duration = MAX_WAIT.saturating_add(Duration::from_secs(30));

impl ProjectSandboxes {
    /// Starts it, unless its key has. Whatever fails, the same call can be made again.
    pub async fn run_once(&self, id: &Id, command: &Command) -> Result<Progress> {
        let agent = self.agent(id).await?;
        agent.ask(PATH, command, TIMEOUT, MAX_REPLY).await.map_err(|error| {
            match Rebuff::within(&error).map(|reply| (reply.code, reply.message.clone())) {
                Some((Code::InvalidArgument | Code::Unauthenticated, message)) => Error::Invalid(message),
                Some((Code::Unimplemented, _)) => Error::Conflict(format!(
                    "sandbox {id} has an agent from before there were keys: pause it with memory=false and resume it"
                )),
                Some((_, message)) => Error::Conflict(message),
                None => Error::Unresponsive(id.clone(), error),
            }
        })
    }
}
