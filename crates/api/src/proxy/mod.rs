//! The proxy to guests. It checks every token here, so a guest holds no secret, and it buffers at most one message.

mod agent;
mod commands;
mod guest;
mod port;
mod secrets;
mod signature;
mod signers;

use std::sync::Arc;

use aenv_control::{Control, Hop, Reply, parse_sandbox_id};
use aenv_guest_protocol::AGENT_PORT;
use aenv_types::Sandbox;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::HOST;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use self::guest::unreachable;
use self::signature::Signature;
use self::signers::Signers;
use crate::{Error, Result};

pub(crate) struct Proxy {
    control: Arc<Control>,
    domain: String,
    signers: Signers,
}

impl Proxy {
    pub(crate) fn new(control: Arc<Control>, domain: String) -> Self {
        Self { control, domain, signers: Signers::default() }
    }
}

/// Takes the requests that are meant for a sandbox, and lets the others through.
pub(crate) async fn divert(
    State(proxy): State<Arc<Proxy>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let Proxy { control, domain, signers } = &*proxy;
    let signature = Signature::of(&request);
    let forwarded = request.extensions().get::<Hop>().and_then(|hop| hop.guest.clone());
    let (id, port) = match (forwarded, addressee(request.headers(), domain), &signature) {
        (Some(guest), ..) => guest,
        (_, Some((id, port)), _) => {
            let no_port = || Error::invalid(format!("{port:?} is no port: name one from 1 to 65535"));
            let port = port.parse().ok().filter(|port| *port > 0).ok_or_else(no_port)?;
            (parse_sandbox_id(id).map_err(unreachable)?, port)
        }
        // Given one URL for all sandboxes, the SDKs make signed URLs that name none.
        (.., Some(signature)) => (signers.find(&control.sandboxes, signature).await?, AGENT_PORT),
        (None, None, None) => return Ok(next.run(request).await),
    };

    let check_token = |sandbox: &Sandbox, request: &Request| {
        let answer = match port {
            AGENT_PORT => agent::admit(sandbox, signature.as_ref(), request),
            _ => port::admit(sandbox, request).map(|()| None),
        };
        answer.unwrap_or_else(|refusal| Some(refusal.into_response()))
    };
    match control.traffic.deliver(&id, port, request, check_token).await {
        Ok(Reply::Done((guest, request))) if port == AGENT_PORT => {
            agent::forward(control, guest, request).await
        }
        Ok(Reply::Done((guest, request))) => port::forward(control, guest, request).await,
        Ok(Reply::Answered(response)) => Ok(response),
        Err(aenv_control::Error::Sandbox(error)) => Err(unreachable(error)),
        Err(error) => Err(error.into()),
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
