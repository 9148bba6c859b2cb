//! Calls to the guest of a container that this node has.

use std::io;
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::container::{ACT_PATH, Action, Outcome, PORT_PATH, Program, Spec};
use aenv_machine::{Agent, AgentError, PhaseTimer, Stream};
use aenv_sandbox::{CommandLog, NewCommand};
use aenv_types::{Id, Keep, SandboxId};
use axum::body::Body;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::lookup::{long_id, why_gone};
use super::record::Container;
use crate::{Error, ProjectControl, Result};

/// A list of processes is the largest reply.
const MAX_REPLY: usize = 16 << 20;

/// The sandbox stays awake while this exists. Calls have no time limit, but fail if the agent stops answering.
#[derive(Clone)]
pub struct Guest {
    project: ProjectControl,
    sandbox: SandboxId,
    container: Id,
    /// See [`aenv_guest_protocol::container::Spec::key`].
    key: String,
    is_service: bool,
    agent: Agent,
}

impl Guest {
    /// Wakes the sandbox, unless its user has paused it while the container ran.
    pub async fn of(project: &ProjectControl, container: &Container) -> Result<Self> {
        if container.has_paused_sandbox() && !container.is_stopped() {
            return Err(Error::Conflict(format!(
                "Container {} is paused, unpause the container first",
                long_id(container.id())
            )));
        }
        Self::resuming(project, container).await
    }

    pub(super) async fn resuming(project: &ProjectControl, container: &Container) -> Result<Self> {
        let id = &container.sandbox.id;
        let waking = async {
            match project.sandboxes.agent(id).await {
                Err(aenv_sandbox::Error::Refused(..)) => {
                    project
                        .sandboxes
                        .connect(id, Duration::MAX, Keep::Everything, &mut PhaseTimer::start())
                        .await?;
                    project.sandboxes.agent(id).await
                }
                agent => agent,
            }
        };
        match waking.await {
            Ok(agent) => Ok(Self {
                project: project.clone(),
                sandbox: id.clone(),
                container: container.id.clone(),
                key: container.record.spec.key.clone(),
                is_service: container.is_service(),
                agent,
            }),
            Err(aenv_sandbox::Error::Ended(..) | aenv_sandbox::Error::NotFound(_)) => {
                Err(why_gone(project, id, &container.name).await)
            }
            Err(error) => Err(error.into()),
        }
    }

    pub async fn act(&self, action: &Action) -> Result<Outcome> {
        self.ask(ACT_PATH, action).await
    }

    /// Like [`Self::act`], for an action that starts the entry point of `spec`, which the sandbox's record then has.
    pub(super) async fn act_and_record(&self, action: &Action, spec: &Spec) -> Result<Outcome> {
        let id = Id::random();
        self.record_start(id.as_str(), spec, &spec.program);
        let route = self.route(ACT_PATH, &[("command", id.as_str())]);
        self.run(self.agent.ask(&route, action, Duration::MAX, MAX_REPLY)).await
    }

    /// Adds a process of the container `spec` to the sandbox's record.
    pub fn record_start(&self, id: &str, spec: &Spec, program: &Program) {
        let command = NewCommand {
            api: "docker",
            argv: program.argv.iter().map(String::as_str).collect(),
            variables: Some(&program.env),
            cwd: Some(&program.working_dir),
            user: Some(&program.user),
            key: None,
            service: spec.service.as_ref().map(|service| service.name.as_str()),
        };
        self.commands().start(id, command);
    }

    pub fn commands(&self) -> CommandLog {
        self.project.sandboxes.command_log(&self.sandbox, &self.agent)
    }

    pub async fn ask<T: DeserializeOwned>(&self, path: &str, message: &impl Serialize) -> Result<T> {
        self.run(self.agent.ask(&self.route(path, &[]), message, Duration::MAX, MAX_REPLY)).await
    }

    /// Asks for a reply that streams. That body fails if the sandbox stops.
    pub async fn download(&self, path: &str, message: &impl Serialize) -> Result<Body> {
        let body = serde_json::to_string(message).map_err(Error::internal)?;
        self.run(self.agent.stream(&self.route(path, &[]), body)).await.map(Body::new)
    }

    pub async fn upload(&self, path: &str, query: &[(&str, &str)], body: Body) -> Result<()> {
        self.run(self.agent.stream(&self.route(path, query), body)).await.map(drop)
    }

    /// Use the connection within [`Self::carry`].
    pub async fn upgrade(&self, path: &str, message: &impl Serialize) -> Result<Box<dyn Stream>> {
        self.run(self.agent.upgrade(&self.route(path, &[]), message)).await
    }

    /// The same holds for this connection, to a port of the container's.
    pub async fn connect(&self, port: u16) -> Result<Box<dyn Stream>> {
        if self.is_service {
            return self.upgrade(PORT_PATH, &port).await;
        }
        self.run(async { Ok(self.agent.connect(port, false).await?) }).await
    }

    /// Runs `work` on the guest's connections, and says why if they break.
    pub async fn carry<T>(&self, work: impl Future<Output = io::Result<T>>) -> Result<T> {
        self.run(async { Ok(work.await?) }).await
    }

    fn route(&self, path: &str, query: &[(&str, &str)]) -> String {
        let mut route = form_urlencoded::Serializer::for_suffix(format!("{path}?"), path.len() + 1);
        route.append_pair("container", &self.key).extend_pairs(query).finish()
    }

    async fn run<T>(&self, call: impl Future<Output = anyhow::Result<T>>) -> Result<T> {
        let id = &self.sandbox;
        let cause = tokio::select! {
            outcome = self.agent.while_running(call) => match outcome {
                Some(Ok(reply)) => return Ok(reply),
                Some(Err(cause)) => cause,
                None => anyhow::anyhow!("it has stopped or been paused"),
            },
            () = self.agent.until_unresponsive() => anyhow::anyhow!("its agent does not answer"),
        };
        let name = long_id(&self.container);
        Err(match AgentError::within(&cause).map(|error| (error.code, error.message.clone())) {
            Some((Code::FailedPrecondition, state)) => Error::Conflict(format!("Container {name} {state}")),
            Some((Code::NotFound, message)) => Error::NotFound(message),
            Some((Code::InvalidArgument | Code::PermissionDenied, message)) => Error::Invalid(message),
            Some((_, message)) => Error::Internal(message),
            // The task notices a VM's exit before it answers, so the reason is then on record.
            None => match self.project.sandboxes.agent_if_running(id).await {
                Err(aenv_sandbox::Error::Ended(..) | aenv_sandbox::Error::NotFound(_)) => {
                    why_gone(&self.project, id, &name).await
                }
                _ => Error::Unavailable(format!(
                    "the connection to the sandbox of the container {name} broke: {cause:#}"
                )),
            },
        })
    }
}
