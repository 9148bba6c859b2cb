//! Starting a template's command, and waiting until it is ready to be captured.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_build_plan::login_shell;
use aenv_guest_protocol::control::Identity;
use aenv_machine::BuildVm;
use aenv_types::{Defaults, Keep, Ready, Start};
use anyhow::{Result, anyhow, bail};
use tokio::time::{sleep, timeout};

use crate::output::Transcript;
use crate::shell::request;

const READY_TIMEOUT: Duration = Duration::from_secs(600);
/// A command that has no readiness check gets this long to start.
const SETTLE_TIME: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

type Env = BTreeMap<String, String>;

pub(crate) fn identity(start: &Start, defaults: &Defaults) -> Identity {
    Identity {
        env: defaults.env.clone(),
        user: start.user.as_ref().or(defaults.user.as_ref()).cloned(),
        working_dir: start.working_dir.as_ref().or(defaults.working_dir.as_ref()).cloned(),
        has_services: true,
    }
}

pub(crate) async fn launch(
    guest: BuildVm,
    start: &Start,
    env: &Env,
    transcript: &mut Transcript<'_>,
) -> Result<Option<Keep>> {
    let mut ready = std::pin::pin!(until_ready(&guest, &start.ready, env));
    if !start.argv.is_empty() {
        let mut command = guest.start(&request(&start.argv)?).await?;
        let exit = tokio::select! {
            biased;
            exit = command.wait(|output| transcript.add(output)) => exit?,
            ready = &mut ready => return ready.map(|()| Some(Keep::Everything)),
        };
        match (exit.exit_code, start.may_fail) {
            // The command may have left a daemon behind, so the checks still decide.
            (0, false) => {}
            (0, true) => return until_ready(&guest, &[], env).await.map(|()| Some(Keep::Everything)),
            (_, false) => bail!("it ended with {} before it was ready", exit.status),
            (_, true) => {
                transcript.line(format!("it ended with {}, so the template runs nothing", exit.status));
                return Ok(None);
            }
        }
    }
    ready.await.map(|()| Some(Keep::Everything))
}

async fn until_ready(guest: &BuildVm, checks: &[Ready], env: &Env) -> Result<()> {
    if checks.is_empty() {
        sleep(SETTLE_TIME).await;
    }
    let mut last_failure = "its check has not ended".to_owned();
    let waiting = async {
        for check in checks {
            while let Some(cause) = why_not_ready(guest, check, env).await? {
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
async fn why_not_ready(guest: &BuildVm, check: &Ready, env: &Env) -> Result<Option<String>> {
    Ok(match check {
        Ready::Port(port) => (!guest.accepts(*port).await).then(|| format!("nothing listens on port {port}")),
        Ready::Http { port, path, status } => match guest.get(*port, path).await {
            Ok(answer) if answer == *status => None,
            Ok(answer) => Some(format!("GET {path} on port {port} answers {answer}, not {status}")),
            Err(error) => Some(format!("GET {path} on port {port} fails: {error:#}")),
        },
        Ready::Command(command) => {
            let mut transcript = Transcript::new(&drop);
            let argv = login_shell(command, env);
            let exit = guest.start(&request(&argv)?).await?.wait(|output| transcript.add(output)).await?;
            let failure = (exit.exit_code != 0).then(|| anyhow!("`{command}` ended with {}", exit.status));
            failure.and_then(|failure| transcript.conclude::<()>(Err(failure)).err()).map(|e| e.to_string())
        }
    })
}
