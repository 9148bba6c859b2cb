//! Prints a build's log on standard error, and waits for its outcome.

use std::io::Write;
use std::time::Duration;

use aenv_api_types::{BuildStatus, BuildView, NewBuild};
use anyhow::{Result, anyhow, bail};
use reqwest::Method;
use tokio::signal::unix::{SignalKind, signal};

use crate::connection::Connection;
use crate::retry::{when_reachable, with_retries};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Takes each line of a build's log.
pub(crate) type Log<'a> = &'a (dyn Fn(&str) + Sync);

/// A build goes on even if no one reads its log.
pub(crate) fn to_standard_error(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Starts a build and follows it, and returns its template's ID.
pub(crate) async fn until_cancelled(
    server: &Connection,
    request: &NewBuild,
    log: Log<'_>,
    cancelled: impl Future<Output = ()>,
) -> Result<String> {
    let BuildView { id, .. } =
        serde_json::from_value(server.post(&["aenv", "v1", "builds"], request).await?)?;
    tokio::select! {
        outcome = follow(server, &id, true, log) => outcome.map(|_| id.clone()),
        () = cancelled => server.delete(&["aenv", "v1", "builds", &id]).await.and(Err(anyhow!("the build was cancelled"))),
    }
}

/// Starts a build and follows it, and returns its template's name.
pub(super) async fn build(server: &Connection, request: &NewBuild) -> Result<String> {
    until_interrupted(server, request).await.map(name_of)
}

fn name_of(build: BuildView) -> String {
    build.names.into_iter().next().unwrap_or(build.id)
}

/// Starts a build and follows it. An interrupt cancels it.
pub(crate) async fn until_interrupted(server: &Connection, request: &NewBuild) -> Result<BuildView> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let start = || server.request(Method::POST, &["aenv", "v1", "builds"]).json(request);
    let BuildView { id, .. } = tokio::select! {
        reply = when_reachable(server, start) => reply?.json().await?,
        _ = interrupts.recv() => bail!("the build may have started: see `aenv template watch {}`", request.name),
    };
    let cancel = async {
        interrupts.recv().await;
        let path = ["aenv", "v1", "builds", &id];
        tokio::select! {
            Err(error) = with_retries(server, true, || server.request(Method::DELETE, &path)) => return Err(error),
            _ = interrupts.recv() => {}
        }
        bail!("the build may not have ended: see `aenv template watch {id}`")
    };
    tokio::select! {
        outcome = follow(server, &id, true, &to_standard_error) => outcome,
        cancelled = cancel => cancelled,
    }
}

pub(crate) async fn watch(server: &Connection, id_or_name: &str) -> Result<String> {
    follow(server, id_or_name, false, &to_standard_error).await.map(name_of)
}

/// A build outlives its server, so this waits for one that restarts.
async fn follow(
    server: &Connection,
    id_or_name: &str,
    mut has_connected: bool,
    log: Log<'_>,
) -> Result<BuildView> {
    let mut id = id_or_name.to_owned();
    let mut offset = 0;
    loop {
        let request =
            || server.request(Method::GET, &["aenv", "v1", "builds", &id]).query(&[("offset", offset)]);
        let build: BuildView = serde_json::from_slice(&with_retries(server, has_connected, request).await?)?;
        has_connected = true;
        // Go on by ID, because another build may take the name meanwhile.
        id.clone_from(&build.id);
        offset += build.lines.len();
        build.lines.iter().for_each(|line| log(&printable(line)));
        match build.status {
            _ if !build.lines.is_empty() => {}
            BuildStatus::Waiting | BuildStatus::Building => tokio::time::sleep(POLL_INTERVAL).await,
            BuildStatus::Ready => return Ok(build),
            BuildStatus::Error => {
                let [place, message] =
                    [build.place, build.message].map(|text| printable(&text.unwrap_or_default()));
                bail!("the build failed at {place}: {message}")
            }
        }
    }
}

/// Removes control characters, so that a guest cannot drive the terminal. Colour sequences are removed whole.
fn printable(text: &str) -> String {
    let mut pieces = text.split("\u{1B}[");
    let first = pieces.next();
    let is_parameter = |character| matches!(character, '0'..='9' | ';' | '?');
    let rest = pieces.map(|piece| piece.trim_start_matches(is_parameter).get(1..).unwrap_or_default());
    let characters = first.into_iter().chain(rest).flat_map(str::chars);
    characters.filter(|character| !character.is_control() || "\t\n".contains(*character)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_its_layout_and_loses_its_controls() {
        assert_eq!(printable("\u{1B}[1;31mred\u{1B}[0m\ta\u{7}\n\u{1B}cb\u{1B}["), "red\ta\ncb");
    }
}
