//! The proxy to guests. It checks every token here, so a guest holds no secret, and it buffers nothing.

mod agent;
mod port;
mod secrets;
mod signature;
mod signers;

use aenv_cluster::Hop;
use aenv_guest_protocol::AGENT_PORT;
use aenv_sandbox::Agent;
use aenv_types::{Id, Sandbox};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::HOST;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

pub(crate) use self::port::end_hop;
pub use self::secrets::KnownKeys;
use self::signature::Signature;
pub use self::signers::Signers;
use crate::cluster::Found;
use crate::extract::SandboxId;
use crate::{Api, Error, Result, Shared, reload};

/// Takes the requests that are meant for a sandbox, and lets the others through.
pub(crate) async fn divert(State(api): Shared, request: Request, next: Next) -> Result<Response> {
    let signature = Signature::of(&request);
    let passed_on = request.extensions().get::<Hop>().and_then(|hop| hop.guest.clone());
    let (id, port) = match (passed_on, addressee(request.headers(), &api.domain), &signature) {
        (Some((id, port)), ..) => (id.to_string(), port),
        (_, Some((id, port)), _) => {
            let no_port = || Error::invalid(format!("{port:?} is no port: name one from 1 to 65535"));
            (id.into(), port.parse().ok().filter(|port| *port > 0).ok_or_else(no_port)?)
        }
        // Given one URL for all sandboxes, the SDKs make signed URLs that name none.
        (.., Some(signature)) => (api.signers.find(&api.sandboxes, signature).await?.to_string(), AGENT_PORT),
        (None, None, None) => return Ok(next.run(request).await),
    };
    deliver(&api, &SandboxId::parse(&id).map_err(unreachable)?, port, signature, request).await
}

/// Wakes the sandbox if it may be woken, on whichever node that is.
async fn deliver(
    api: &Api,
    id: &Id,
    port: u16,
    signature: Option<Signature>,
    mut request: Request,
) -> Result<Response> {
    let journey = api.routing.as_ref().map(|routing| routing.journey(request.extensions()));
    loop {
        let sandbox = match &journey {
            None => match api.sandboxes.running(id) {
                Some(sandbox) => sandbox,
                None => api.lookups.run(api.sandboxes.get(id)).await?.map_err(unreachable)?,
            },
            Some(journey) => match journey.find(id).await.map_err(unreachable)? {
                Found::Here(sandbox) => *sandbox,
                Found::At(node) => match journey.pass_to_guest(node, (id, port), request).await? {
                    Ok(response) => return Ok(response),
                    Err(unsent) => {
                        request = *unsent;
                        continue;
                    }
                },
            },
        };
        if port != AGENT_PORT {
            port::admit(&sandbox, &request)?;
        } else if let Some(answer) = agent::admit(&sandbox, signature.as_ref(), &request)? {
            return Ok(answer);
        }
        let guest = match (api.sandboxes.agent(id).await, &journey) {
            (Err(error), _) if let (true, Some(successor)) = (error.is_misrouted(), api.successor()) => {
                return reload::forward(successor, request).await;
            }
            (Err(error), Some(journey)) if error.is_misrouted() && journey.wait().await => continue,
            (outcome, _) => outcome.map_err(unreachable)?,
        };
        return match port {
            AGENT_PORT => agent::forward(api, &sandbox, guest, request).await,
            _ => port::forward(api, &sandbox, guest, port, request).await,
        };
    }
}

/// The sandbox and the port, from a `Host` of `PORT-ID.DOMAIN` or else from E2B's two headers.
fn addressee<'a>(headers: &'a HeaderMap, domain: &str) -> Option<(&'a str, &'a str)> {
    fn name(host: &str) -> &str {
        host.split(':').next().unwrap_or(host).trim_end_matches('.')
    }
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let by_host = header(HOST.as_str()).and_then(|host| {
        let (label, parent) = name(host).split_once('.')?;
        let (port, id) = label.split_once('-')?;
        (parent.eq_ignore_ascii_case(name(domain)) && port.parse::<u64>().is_ok()).then_some((id, port))
    });
    by_host.or_else(|| Some((header("e2b-sandbox-id")?, header("e2b-sandbox-port").unwrap_or("49983"))))
}

/// Makes it HTTP/1.1 with a bare path, which is what the next hop takes.
pub(crate) fn readdress(request: &mut Request) {
    let target = request.uri().path_and_query().cloned().map(Uri::from);
    (*request.uri_mut(), *request.version_mut()) = (target.unwrap_or_default(), Default::default());
}

/// Sends `request` without this server's secrets.
async fn send(
    api: &Api,
    sandbox: &Sandbox,
    agent: &Agent,
    port: u16,
    mut request: Request,
) -> Result<Response> {
    let id = &sandbox.id;
    secrets::remove_from_headers(api, sandbox, &mut request).await?;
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
    let response = match async { agent.exchange(agent.connect(port, try_loopback).await?, request).await }
        .await
    {
        Ok(response) => response,
        // Its end is a better reason than a broken connection.
        Err(error) => return Err(api.sandboxes.get(id).await.map_or_else(unreachable, |_| failed(&error))),
    };
    // If the sandbox stops, this body fails and the connection breaks, which is how clients learn of it.
    Ok(response.map(Body::new).into_response())
}

/// Clients take a 404 here for a missing file. For a sandbox they expect a 502 that says "was not found".
fn unreachable(error: aenv_sandbox::Error) -> Error {
    use aenv_sandbox::Error::{Ended, Interrupted, NotFound, Refused};
    match error {
        NotFound(_) | Ended(..) | Interrupted(_) => Error::from(error).with_status(StatusCode::BAD_GATEWAY),
        Refused(id, why) => {
            Error::new(StatusCode::BAD_GATEWAY, format!("sandbox {id} was not found running: it {why}"))
        }
        other => other.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_port_and_an_id_under_our_domain_name_a_sandbox() {
        for (host, expected) in [
            ("80-abc.box.test:8443", Some(("abc", "80"))),
            ("80-abc.BOX.test.", Some(("abc", "80"))),
            ("api.box.test", None),
            ("my-api.box.test", None),
            ("80-abc.elsewhere.test", None),
            ("[::1]:8443", None),
        ] {
            let headers = HeaderMap::from_iter([(HOST, host.parse().unwrap())]);
            assert_eq!(addressee(&headers, "box.test:8443"), expected, "{host}");
        }
    }
}
