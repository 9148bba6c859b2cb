//! A client's HTTP request as the transport between nodes, and between the processes of one server.

use std::path::Path;

use aenv_cluster::{Hop, relay_upgraded};
use axum::body::{Body, Bytes};
use axum::extract::{ConnectInfo, Request};
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::{Extensions, HeaderMap, HeaderValue, StatusCode, Uri};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const FORWARDED_HEADER: &str = "aenv-forwarded";
/// These headers describe one connection, so a proxy must not pass them on. hyper redoes `Transfer-Encoding` itself.
const HOP_BY_HOP: [&str; 7] =
    ["connection", "expect", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];

/// A client's request with its whole body. This crate may forward it, and never parses it.
pub type Call = Request<Bytes>;

pub enum Reply<T> {
    /// This process has carried out the operation.
    Done(T),
    /// The response for the client exists already. It comes from another node, from a newer process, or from an
    /// earlier request with the same idempotency key.
    Answered(Response),
}

impl<T> Reply<T> {
    /// `respond` formats a result in the client's protocol.
    pub fn respond(self, respond: impl FnOnce(T) -> Response) -> Response {
        match self {
            Self::Done(result) => respond(result),
            Self::Answered(response) => response,
        }
    }
}

/// How a client connected. The listener puts it in each request, where the client's address usually goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    Http,
    Https,
}

impl Scheme {
    pub fn is_https(request: &Extensions) -> bool {
        matches!(request.get(), Some(ConnectInfo(Self::Https)))
    }

    pub(crate) fn set(request: &mut Extensions, is_https: bool) {
        request.insert(ConnectInfo(if is_https { Self::Https } else { Self::Http }));
    }
}

/// What a replaced process tells its successor about a request. The two may be of different versions, so a new field
/// needs a default.
#[derive(Serialize, Deserialize)]
struct Forwarded {
    is_https: bool,
    hop: Option<Hop>,
}

/// Sends a request to the process that listens on `socket`. Both bodies stream, and the reply may be an upgrade.
pub(crate) async fn to_successor(socket: &Path, mut request: Request) -> Result<Response> {
    let extensions = request.extensions();
    let client = extensions.get::<OnUpgrade>().cloned();
    // The body is read on its way there, so the node that sent it cannot take it back.
    let hop = extensions.get::<Hop>().map(|hop| Hop { may_decline: false, ..hop.clone() });
    let known = Forwarded { is_https: Scheme::is_https(extensions), hop };
    let known = BASE64_STANDARD.encode(serde_json::to_vec(&known).map_err(Error::internal)?);
    end_hop(request.headers_mut());
    request.headers_mut().insert(FORWARDED_HEADER, known.try_into().map_err(Error::internal)?);
    readdress(&mut request);

    let exchange = async {
        let stream = TokioIo::new(aenv_host::connect(socket).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection.with_upgrades());
        anyhow::Ok(sender.send_request(request).await?)
    };
    let failed =
        |error| Error::Unavailable(format!("the reloaded server did not answer ({error:#}): try again"));
    let mut response = exchange.await.map_err(failed)?;
    end_hop(response.headers_mut());
    if let (StatusCode::SWITCHING_PROTOCOLS, Some(client)) = (response.status(), client) {
        tokio::spawn(relay_upgraded(client, hyper::upgrade::on(&mut response)));
    }
    Ok(response.map(Body::new))
}

/// Restores what a replaced process knew about a request. That is believed without proof, so this is only for a socket
/// that no client can reach.
pub fn accept_from_predecessor(request: &mut Request) -> Result<()> {
    let header = request.headers_mut().remove(FORWARDED_HEADER);
    let json = header.and_then(|value| BASE64_STANDARD.decode(value).ok()).unwrap_or_default();
    let Forwarded { is_https, hop } =
        serde_json::from_slice(&json).map_err(|error| Error::Invalid(error.to_string()))?;
    Scheme::set(request.extensions_mut(), is_https);
    if let Some(hop) = hop {
        request.extensions_mut().insert(hop);
    }
    Ok(())
}

/// Removes the hop-by-hop headers, except for an upgrade, which the next hop must agree to as well.
pub fn end_hop(headers: &mut HeaderMap) {
    let upgrade = headers.get(UPGRADE).cloned();
    HOP_BY_HOP.iter().for_each(|name| drop(headers.remove(*name)));
    if let Some(protocol) = upgrade {
        headers.extend([(CONNECTION, HeaderValue::from_static("upgrade")), (UPGRADE, protocol)]);
    }
}

/// Makes a request HTTP/1.1 with a bare path, which is what the next hop takes.
pub fn readdress(request: &mut Request) {
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.version_mut() = Default::default();
}
