//! Socket activation. The engine costs nothing until its first client, and a user may still start it with other flags.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;
use std::{fs, io};

use axum::serve::Listener;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::net::{UnixListener, UnixStream};

use super::data;
use super::engine::{Engine, SOCKET};
use crate::account::Accounts;
use crate::error::Context;
use crate::journal::Journal;

/// How long a client that only asks whether the engine is up waits for it.
const POLLER_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) fn listen(program: PathBuf, journal: Journal) -> io::Result<()> {
    let listener =
        fs::create_dir_all("/var/run").and_then(|()| UnixListener::bind(SOCKET)).context(SOCKET)?;
    fs::set_permissions(SOCKET, PermissionsExt::from_mode(0o660))?;
    let engine = Engine { program, journal, agent_socket_inode: fs::metadata(SOCKET)?.ino() };
    tokio::spawn(serve(listener, engine));
    Ok(())
}

pub(crate) fn grant_to_docker_group() -> io::Result<()> {
    match std::os::unix::fs::chown(SOCKET, None, Accounts::load().group_number("docker")) {
        // A dockerd that a user started has removed the socket on its way out.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.context(SOCKET),
    }
}

async fn serve(mut listener: UnixListener, engine: Engine) {
    if data::has_restarting_container() {
        start(&mut listener, &engine, Vec::new()).await;
    }
    loop {
        let (client, _) = Listener::accept(&mut listener).await;
        match engine.connect().await {
            Ok(engine) => drop(tokio::spawn(relay(client, engine))),
            Err(_) => start(&mut listener, &engine, vec![client]).await,
        }
    }
}

/// Holds clients until the engine answers, or has failed to.
async fn start(listener: &mut UnixListener, engine: &Engine, mut waiting: Vec<UnixStream>) {
    let mut starting = pin!(engine.bring_up());
    let mut poller_deadline = pin!(tokio::time::sleep(POLLER_TIMEOUT));
    let outcome = loop {
        tokio::select! {
            outcome = &mut starting => break outcome,
            (client, _) = Listener::accept(listener) => waiting.push(client),
            () = &mut poller_deadline, if waiting.iter().any(is_poller) => {
                for poller in waiting.extract_if(.., |client| is_poller(client)) {
                    tokio::spawn(refuse(poller, "dockerd is still starting: try again".into()));
                }
            }
        }
    };
    for client in waiting {
        if let Err(error) = &outcome {
            tokio::spawn(refuse(client, error.to_string()));
        } else if let Ok(engine) = engine.connect().await {
            tokio::spawn(relay(client, engine));
        }
    }
}

/// Whether the client is `docker info` or `docker version`. Scripts poll with those, and take a slow answer for a hang.
/// The command line is the only clue, because every command's first request is the same.
fn is_poller(client: &UnixStream) -> bool {
    let pid = client.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or_default();
    let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    matches!(command.split(|byte| *byte == 0).nth(1), Some(b"info" | b"version"))
}

async fn refuse(mut client: UnixStream, reason: String) -> io::Result<()> {
    // Go's HTTP client treats a response that arrives before its request as an error.
    client.read_u8().await?;
    let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-type: text/plain";
    let response = format!("{head}\r\ncontent-length: {}\r\n\r\n{reason}", reason.len());
    client.write_all(response.as_bytes()).await?;
    tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)
}

/// Each direction ends separately, because a container that stops reading may still have output to send.
async fn relay(mut client: UnixStream, mut engine: UnixStream) {
    let pass = async |mut from: ReadHalf<'_>, mut to: WriteHalf<'_>| {
        let _ = tokio::io::copy(&mut from, &mut to).await;
        let _ = to.shutdown().await;
    };
    let (client, engine) = (client.split(), engine.split());
    tokio::join!(pass(client.0, engine.1), pass(engine.0, client.1));
}
