//! Requests for the services that users run: HTTP, and whatever it is upgraded to.

use aenv_cluster::relay_upgraded;
use aenv_sandbox::Agent;
use aenv_types::Sandbox;
use axum::extract::{ConnectInfo, Request};
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;

use super::send;
use crate::{Api, Error, Result, Scheme, carries};

pub(super) const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// These are about one connection, and each side of the proxy has its own. hyper redoes `Transfer-Encoding`.
const HOP_BY_HOP: [&str; 7] =
    ["connection", "expect", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];

pub(super) fn admit(sandbox: &Sandbox, request: &Request) -> Result<()> {
    if sandbox.traffic_token.as_ref().is_some_and(|token| !carries(request.headers(), TRAFFIC_TOKEN, token)) {
        let message =
            "the sandbox's ports are private: send its trafficAccessToken in E2B-Traffic-Access-Token";
        return Err(Error::new(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

pub(super) async fn forward(
    api: &Api,
    sandbox: &Sandbox,
    agent: Agent,
    port: u16,
    mut request: Request,
) -> Result<Response> {
    let client = hyper::upgrade::on(&mut request);
    let is_https = matches!(request.extensions().get(), Some(ConnectInfo(Scheme::Https)));
    let headers = request.headers_mut();
    end_hop(headers);
    if is_https {
        headers.insert("x-forwarded-proto", HeaderValue::from_static("https"));
    }
    if let Some(mask) = &sandbox.settings.ingress.host_mask {
        let mask = mask.replace("${PORT}", &port.to_string()).try_into().map_err(Error::internal)?;
        headers.insert(HOST, mask).map(|host| headers.insert("x-forwarded-host", host));
    }

    let mut response = send(api, sandbox, &agent, port, request).await?;
    end_hop(response.headers_mut());
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let relay = relay_upgraded(client, hyper::upgrade::on(&mut response));
        tokio::spawn(async move { agent.while_running(relay).await });
    }
    Ok(response)
}

/// Leaves only an upgrade, which the next hop must agree to as well.
pub(crate) fn end_hop(headers: &mut HeaderMap) {
    let upgrade = headers.get(UPGRADE).cloned();
    HOP_BY_HOP.iter().for_each(|name| drop(headers.remove(*name)));
    if let Some(protocol) = upgrade {
        headers.extend([(CONNECTION, HeaderValue::from_static("upgrade")), (UPGRADE, protocol)]);
    }
}
