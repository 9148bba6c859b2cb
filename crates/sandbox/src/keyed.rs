//! Commands that run once for each key. The guest keeps the keys, so they share the fate of their commands' effects.

use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::keyed::{Command, KILL_PATH, LIMITED_PATH, Limits, MAX_WAIT, PATH, Progress};
use aenv_machine::{AgentError, MAX_REPLY};
use aenv_types::SandboxId;

use crate::error::{Error, Result};
use crate::project::ProjectSandboxes;
use crate::recorder::NewCommand;

/// This is within the minute that proxies commonly wait.
const REPLY_TIMEOUT: Duration = MAX_WAIT.saturating_add(Duration::from_secs(30));

impl ProjectSandboxes {
    /// Starts the command, unless a command with its key has started. Whatever fails, the same call can be made again.
    pub async fn run_once(&self, id: &SandboxId, mut command: Command) -> Result<Progress> {
        let (sandbox, agent) = self.running_agent(id).await?;
        let new = NewCommand {
            key: Some(&command.key),
            ..NewCommand::of("aenv", &command.process, command.user.as_deref())
        };
        let entry = new.id_in(&sandbox);
        let log = self.command_log(id, &agent);
        if command.offset.is_none() {
            log.start(&entry, new);
        }
        command.id = Some(entry.clone());

        let path = if command.limits == Limits::default() { PATH } else { LIMITED_PATH };
        let mut progress: Progress =
            agent.ask(path, &command, REPLY_TIMEOUT, MAX_REPLY).await.map_err(|error| {
                if let Some(reply) = AgentError::within(&error).filter(|_| command.offset.is_none()) {
                    log.refuse(&entry, &reply.message, &command.process.envs);
                }
                explain(id, error)
            })?;
        if progress.ending.is_some() {
            log.finish(&entry, progress.results.take(), progress.ending.clone());
        }
        Ok(progress)
    }

    /// Returns whether the key's command was running. A key that has started nothing is used up.
    pub async fn kill_command(&self, id: &SandboxId, key: &str) -> Result<bool> {
        self.agent(id)
            .await?
            .ask(KILL_PATH, &key, REPLY_TIMEOUT, MAX_REPLY)
            .await
            .map_err(|error| explain(id, error))
    }
}

fn explain(id: &SandboxId, error: anyhow::Error) -> Error {
    match AgentError::within(&error).map(|reply| (reply.code, reply.message.clone())) {
        Some((Code::InvalidArgument, message)) => Error::Unusable(message),
        Some((Code::Unauthenticated, message)) => Error::Invalid(message),
        Some((Code::Unimplemented, _)) => Error::Invalid(
            "the sandbox's memory is from an aenv that could neither limit a command nor kill it by its key: start \
             from its disk alone, or build its template again"
                .into(),
        ),
        Some((_, message)) => Error::Conflict(message),
        None => Error::Unresponsive(id.clone(), error),
    }
}
