//! Sending a request into a guest that runs on this node.

use aenv_control::{Control, readdress};
use aenv_guest_protocol::AGENT_PORT;
use aenv_machine::Agent;
use aenv_types::Sandbox;
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::secrets;
use crate::{Error, Result};

/// Sends `request` without this server's secrets.
pub(super) async fn send(
    control: &Control,
    sandbox: &Sandbox,
    agent: &Agent,
    port: u16,
    mut request: Request,
) -> Result<Response> {
    let id = &sandbox.id;
    secrets::remove_from_headers(control, sandbox, &mut request).await?;
    readdress(&mut request);
    let failed = |cause: &dyn std::fmt::Display| {
        // Clients match these words.
        let message = match port {
            AGENT_PORT => format!("sandbox {id} was not found running, or did not answer: {cause:#}"),
            _ => format!(
                "sandbox {id} is running, but its port is not open, or speaks no HTTP: port {port}: {cause:#}"
            ),
        };
        Error::new(StatusCode::BAD_GATEWAY, message)
    };
    let try_loopback = port != AGENT_PORT && !sandbox.settings.ingress.hides_loopback;
    let exchange = async { agent.exchange(agent.connect(port, try_loopback).await?, request).await };
    let response = match exchange.await {
        Ok(response) => response,
        // If the sandbox has ended, that explains more than the broken connection does.
        Err(error) => {
            return Err(control.sandboxes.get(id).await.map_or_else(unreachable, |_| failed(&error)));
        }
    };
    // If the sandbox stops, this body fails and the connection breaks, which is how clients learn of it.
    Ok(response.map(Body::new).into_response())
}

/// Clients take a 404 here for a missing file. For a sandbox they expect a 502 that says "was not found".
pub(super) fn unreachable(error: aenv_sandbox::Error) -> Error {
    use aenv_sandbox::Error::{Ended, Interrupted, NotFound, Refused};
    match error {
        NotFound(_) | Ended(..) | Interrupted(_) => Error::from(error).with_status(StatusCode::BAD_GATEWAY),
        Refused(id, why) => {
            Error::new(StatusCode::BAD_GATEWAY, format!("sandbox {id} was not found running: it {why}"))
        }
        other => other.into(),
    }
}
