//! The proxy to guests' agents. It checks the sandbox's token here, so the guest holds no secret, and buffers nothing.

use aenv_catalog::State as Life;
use aenv_protocol::AGENT_PORT;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::extract::SandboxId;
use crate::{Api, Error, Result, Shared, carries};

/// Headers pass, either way, only if their names start with one of these. Keys, tokens and cookies do not.
const FORWARDED: [&str; 6] =
    ["content-type", "content-encoding", "authorization", "connect-", "keepalive-ping-", "x-metadata-"];

/// Takes the requests that name a sandbox in `E2b-Sandbox-Id`, and lets the others through.
pub(crate) async fn divert(State(api): Shared, request: Request, next: Next) -> Response {
    match request
        .headers()
        .get("e2b-sandbox-id")
        .map(|id| String::from_utf8_lossy(id.as_bytes()).into_owned())
    {
        Some(id) => forward(&api, &id, request).await.into_response(),
        None => next.run(request).await,
    }
}

async fn forward(api: &Api, id: &str, request: Request) -> Result<Response> {
    let id = SandboxId::parse(id).map_err(unreachable)?;
    let sandbox = api.sandboxes.get(&id).await.map_err(unreachable)?;
    let (parts, body) = request.into_parts();
    let path = parts.uri.path();
    if parts.headers.get("e2b-sandbox-port").is_some_and(|port| *port != AGENT_PORT.to_string()) {
        return Err(Error::new(
            StatusCode::NOT_IMPLEMENTED,
            format!("only the agent's port, {AGENT_PORT}, is proxied"),
        ));
    }
    if !carries(&parts.headers, "x-access-token", &sandbox.access_token) {
        // Health needs no token, but without one it must not wake or touch the guest.
        return match (path, sandbox.state) {
            ("/health", Life::Paused { .. }) => {
                Err(unreachable(aenv_sandbox::Error::Refused(id, aenv_sandbox::Refusal::Paused)))
            }
            ("/health", _) => Ok(StatusCode::NO_CONTENT.into_response()),
            _ => Err(Error::new(
                StatusCode::UNAUTHORIZED,
                "the sandbox's token is missing or wrong: send its envdAccessToken in X-Access-Token",
            )),
        };
    }
    if !is_public(path) {
        return Err(Error::new(StatusCode::NOT_IMPLEMENTED, format!("the agent has no route {path}")));
    }

    let agent = api.sandboxes.agent(&id).await.map_err(unreachable)?;
    let target = parts.uri.path_and_query().map_or(path, |target| target.as_str());
    let mut request = Request::builder()
        .method(&parts.method)
        .uri(target)
        .header("host", "sandbox")
        .body(body)
        .map_err(Error::invalid)?;
    request.headers_mut().extend(forwarded(&parts.headers));
    let response = agent.send(request).await.map_err(|error| {
        Error::new(
            StatusCode::BAD_GATEWAY,
            format!("sandbox {id} was not found running, or did not answer: {error:#}"),
        )
    })?;
    // If the sandbox stops, this body fails and the connection breaks, which is how clients learn of it.
    Ok((response.status(), forwarded(response.headers()), Body::new(response.into_body())).into_response())
}

/// The agent's other routes are the host's own.
fn is_public(path: &str) -> bool {
    let method =
        path.strip_prefix("/process.Process/").or_else(|| path.strip_prefix("/filesystem.Filesystem/"));
    matches!(path, "/health" | "/files")
        || method.is_some_and(|method| method.bytes().all(|byte| byte.is_ascii_alphabetic()))
}

fn forwarded(headers: &HeaderMap) -> HeaderMap {
    let passing =
        headers.iter().filter(|(name, _)| FORWARDED.iter().any(|prefix| name.as_str().starts_with(prefix)));
    passing.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// Clients take a 404 here for a missing file. For a sandbox they expect a 502 that says "was not found".
fn unreachable(error: aenv_sandbox::Error) -> Error {
    match error {
        aenv_sandbox::Error::NotFound(_) => Error::new(StatusCode::BAD_GATEWAY, error),
        aenv_sandbox::Error::Refused(id, why) => {
            Error::new(StatusCode::BAD_GATEWAY, format!("sandbox {id} was not found running: it {why}"))
        }
        other => other.into(),
    }
}
