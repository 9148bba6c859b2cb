//! Requests for the services that users run: HTTP, and whatever it is upgraded to.

use aenv_control::{Control, Guest, Scheme, end_hop, relay_upgraded};
use aenv_types::Sandbox;
use axum::extract::Request;
use axum::http::header::HOST;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;

use super::guest::send;
use super::secrets::{TRAFFIC_TOKEN, carries};
use crate::{Error, Result};

pub(super) fn admit(sandbox: &Sandbox, request: &Request) -> Result<()> {
    if sandbox.traffic_token.as_ref().is_some_and(|token| !carries(request.headers(), TRAFFIC_TOKEN, token)) {
        let message =
            "the sandbox's ports are private: send its trafficAccessToken in E2B-Traffic-Access-Token";
        return Err(Error::new(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

pub(super) async fn forward(control: &Control, guest: Guest, mut request: Request) -> Result<Response> {
    let client = hyper::upgrade::on(&mut request);
    let is_https = Scheme::is_https(request.extensions());
    let headers = request.headers_mut();
    end_hop(headers);
    if is_https {
        headers.insert("x-forwarded-proto", HeaderValue::from_static("https"));
    }
    if let Some(mask) = &guest.sandbox.settings.ingress.host_mask {
        let mask = mask.replace("${PORT}", &guest.port.to_string()).try_into().map_err(Error::internal)?;
        headers.insert(HOST, mask).map(|host| headers.insert("x-forwarded-host", host));
    }

    let mut response = send(control, &guest, request).await?;
    end_hop(response.headers_mut());
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let relay = relay_upgraded(client, hyper::upgrade::on(&mut response));
        tokio::spawn(async move { guest.agent.while_running(relay).await });
    }
    Ok(response)
}
