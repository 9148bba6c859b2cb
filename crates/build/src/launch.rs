//! Starting a template's command, and waiting until it is ready.

use std::time::Duration;

use aenv_build_plan::login_shell;
use aenv_guest_protocol::control::Identity;
use aenv_machine::{Agent, Running};
use aenv_types::{Defaults, Keep, Ready, Start};
use anyhow::{Result, anyhow, bail};
use tokio::time::{sleep, timeout};

use crate::output::Transcript;
use crate::shell::request;

pub const READY_TIMEOUT: Duration = Duration::from_secs(600);
/// A command that has no readiness check gets this long to start.
const SETTLE_TIME: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) fn identity(defaults: &Defaults) -> Identity {
    let Defaults { env, user, working_dir, .. } = defaults.clone();
    Identity { env, user, working_dir, has_services: true, removed_services: Vec::new() }
}

/// Runs the command for a build, and says what is worth capturing.
pub(crate) async fn launch(
    agent: &Agent,
    start: &Start,
    transcript: &mut Transcript<'_>,
) -> Result<Option<Keep>> {
    let mut ready = std::pin::pin!(until_ready(agent, start, &start.ready));
    if !start.argv.is_empty() {
        let mut command = spawn(agent, start, &start.argv).await?;
        let exit = tokio::select! {
            biased;
            exit = command.wait(|output| transcript.add(output)) => exit,
            ready = &mut ready => return ready.map(|()| Some(Keep::Everything)),
        };
        let failure = match exit {
            Ok(exit) if exit.exit_code == 0 => None,
            Ok(exit) => Some(format!("it ended with {}", exit.status)),
            Err(error) if start.may_fail && agent.health().await.is_ok() => Some(format!("{error:#}")),
            Err(error) => return Err(error),
        };
        match (failure, start.may_fail) {
            // The command may have left a daemon behind, so the checks still decide.
            (None, false) => {}
            (None, true) if agent.activity().await?.pid_sum == 0 => return Ok(Some(Keep::DiskOnly)),
            (None, true) => return until_ready(agent, start, &[]).await.map(|()| Some(Keep::Everything)),
            (Some(failure), false) => bail!("{failure} before it was ready"),
            (Some(failure), true) => {
                transcript.line(format!("{failure}, so the template runs nothing"));
                return Ok(None);
            }
        }
    }
    ready.await.map(|()| Some(Keep::Everything))
}

/// Runs a template's command in a sandbox that has started from the template's disk.
pub async fn start_anew(agent: &Agent, start: &Start) -> Result<()> {
    let mut transcript = Transcript::new(&drop);
    let started = if start.may_fail {
        // It is a Dockerfile's command, which Docker does not wait for either.
        spawn(agent, start, &start.argv).await.map(drop)
    } else {
        launch(agent, start, &mut transcript).await.map(drop)
    };
    transcript.conclude(started)
}

/// The checks run as the command does.
async fn spawn(agent: &Agent, start: &Start, argv: &[String]) -> Result<Running> {
    let mut request = request(argv)?;
    request.process.cwd.clone_from(&start.working_dir);
    agent.start(&request, start.user.as_deref()).await
}

async fn until_ready(agent: &Agent, start: &Start, checks: &[Ready]) -> Result<()> {
    if checks.is_empty() {
        sleep(SETTLE_TIME).await;
    }
    let mut last_failure = "its check has not ended".to_owned();
    let waiting = async {
        for check in checks {
            while let Some(cause) = why_not_ready(agent, start, check).await? {
                last_failure = cause;
                sleep(CHECK_INTERVAL).await;
            }
        }
        Ok(())
    };
    let outcome = timeout(READY_TIMEOUT, waiting).await;
    outcome.map_err(|_| anyhow!("it was not ready after 10 minutes: {last_failure}"))?
}

/// Runs a check once. Returns why it failed, or `None` if it passed.
async fn why_not_ready(agent: &Agent, start: &Start, check: &Ready) -> Result<Option<String>> {
    Ok(match check {
        Ready::Port(port) => (!agent.accepts(*port).await).then(|| format!("nothing listens on port {port}")),
        Ready::Http { port, path, status } => match agent.get(*port, path).await {
            Ok(answer) if answer == *status => None,
            Ok(answer) => Some(format!("GET {path} on port {port} answers {answer}, not {status}")),
            Err(error) => Some(format!("GET {path} on port {port} fails: {error:#}")),
        },
        Ready::Command(command) => {
            let mut transcript = Transcript::new(&drop);
            let exit = spawn(agent, start, &login_shell(command))
                .await?
                .wait(|output| transcript.add(output))
                .await?;
            let failure = (exit.exit_code != 0).then(|| anyhow!("`{command}` ended with {}", exit.status));
            failure.and_then(|failure| transcript.conclude::<()>(Err(failure)).err()).map(|e| e.to_string())
        }
    })
}
