//! After a reload the old process finishes what it has begun. It passes every other request to the process that
//! serves now, over a socket that only root can reach.

use std::path::Path;

use aenv_cluster::{Hop, relay_upgraded};
use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};

use crate::proxy::{end_hop, readdress};
use crate::{Api, Error, Result, Scheme, Shared};

const HEADER: &str = "aenv-forwarded";

/// What the old process knows of a request. The new one may be of a later version, so a new field needs a default.
#[derive(Serialize, Deserialize)]
struct Forwarded {
    is_https: bool,
    hop: Option<Hop>,
}

impl Api {
    /// Where requests go, once this process has been replaced.
    pub(crate) fn successor(&self) -> Option<&Path> {
        self.sandboxes.is_retired().then_some(&self.local_socket)
    }
}

/// Closing an idle connection could race with its next request. So that request is served, and its reply ends the connection.
pub(crate) async fn forward_if_replaced(
    State(api): Shared,
    request: Request,
    next: Next,
) -> Result<Response> {
    let Some(successor) = api.successor() else { return Ok(next.run(request).await) };
    let mut response = forward(successor, request).await?;
    response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
    Ok(response)
}

/// Both bodies stream, and the reply may be an upgrade.
pub(crate) async fn forward(successor: &Path, mut request: Request) -> Result<Response> {
    let extensions = request.extensions();
    let is_https = matches!(extensions.get(), Some(ConnectInfo(Scheme::Https)));
    let client = extensions.get::<OnUpgrade>().cloned();
    let known = serde_json::to_vec(&Forwarded { is_https, hop: extensions.get().cloned() });
    let known = BASE64_STANDARD.encode(known.map_err(Error::internal)?);
    end_hop(request.headers_mut());
    request.headers_mut().insert(HEADER, known.try_into().map_err(Error::internal)?);
    readdress(&mut request);

    let exchange = async {
        let stream = TokioIo::new(aenv_host::connect(successor).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection.with_upgrades());
        anyhow::Ok(sender.send_request(request).await?)
    };
    let failed =
        |error| Error::unavailable(format!("the reloaded server did not answer ({error:#}): try again"));
    let mut response = exchange.await.map_err(failed)?;
    end_hop(response.headers_mut());
    if let (StatusCode::SWITCHING_PROTOCOLS, Some(client)) = (response.status(), client) {
        tokio::spawn(relay_upgraded(client, hyper::upgrade::on(&mut response)));
    }
    Ok(response.map(Body::new))
}

/// `routes`, for the local socket. They believe what an old process says of a request, so no client may reach them.
pub fn for_old_processes(routes: Router) -> Router {
    routes.layer(from_fn(async |mut request: Request, next: Next| {
        let header =
            request.headers_mut().remove(HEADER).and_then(|value| BASE64_STANDARD.decode(value).ok());
        let Forwarded { is_https, hop } =
            serde_json::from_slice(&header.unwrap_or_default()).map_err(Error::invalid)?;
        request.extensions_mut().insert(ConnectInfo(if is_https { Scheme::Https } else { Scheme::Http }));
        if let Some(hop) = hop {
            request.extensions_mut().insert(hop);
        }
        Ok::<_, Error>(next.run(request).await)
    }))
}
