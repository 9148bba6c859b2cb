//! Sending a request into a guest that runs on this node.

use aenv_control::{Control, Guest, readdress, tls_connector};
use aenv_guest_protocol::AGENT_PORT;
use anyhow::Context;
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use rustls::pki_types::ServerName;

use super::secrets;
use crate::{Error, Result};

/// Sends `request` without this server's secrets.
pub(super) async fn send(control: &Control, guest: &Guest, mut request: Request) -> Result<Response> {
    let &Guest { ref sandbox, ref agent, port } = guest;
    let id = &sandbox.id;
    secrets::remove_from(control, sandbox, request.headers_mut()).await?;
    readdress(&mut request);
    let try_loopback = port != AGENT_PORT && !sandbox.settings.ingress.hides_loopback;
    let exchange = async {
        let stream = agent.connect(port, try_loopback).await?;
        if !sandbox.settings.ingress.https_ports.contains(&port) {
            return agent.exchange(stream, request).await;
        }
        // Only the guest can be at the other end, so its certificate proves nothing more.
        let handshake = tls_connector(None)?.connect(ServerName::try_from("localhost")?, stream);
        agent.exchange(agent.while_running(handshake).await.context("the sandbox stopped")??, request).await
    };
    let cause = match exchange.await {
        // If the sandbox stops, this body fails and the connection breaks, which is how clients learn of it.
        Ok(response) => return Ok(response.map(Body::new)),
        Err(cause) => cause,
    };
    // If the sandbox has ended, that explains more than the broken connection does.
    control.sandboxes.get(id).await.map_err(unreachable)?;
    // Clients match these words.
    let message = match port {
        AGENT_PORT => format!("sandbox {id} was not found running, or did not answer"),
        _ => format!("sandbox {id} is running, but its port is not open, or speaks no HTTP: port {port}"),
    };
    Err(Error::new(StatusCode::BAD_GATEWAY, format!("{message}: {cause:#}")))
}

/// Clients take a 404 here for a missing file. For a sandbox they expect a 502 that says "was not found".
pub(super) fn unreachable(error: aenv_sandbox::Error) -> Error {
    use aenv_sandbox::Error::{Ended, Interrupted, NotFound, Refused};
    match error {
        NotFound(_) | Ended(..) | Interrupted(_) => Error::from(error).with_status(StatusCode::BAD_GATEWAY),
        Refused(id, why) => {
            Error::new(StatusCode::BAD_GATEWAY, format!("sandbox {id} was not found running: it {why}"))
                .with_code("sandbox_paused")
        }
        other => other.into(),
    }
}
