//! Passes on a connection's HTTP requests. Each is judged by its host, and over TLS it gets that host's headers.

use std::io;
use std::sync::{Arc, Mutex};

use aenv_sync::lock;
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{CONNECTION, HOST, HeaderName, HeaderValue, UPGRADE};
use hyper::http::uri::Authority;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio_util::task::AbortOnDropHandle;

use super::opening::name_of;
use super::upstream::Upstream;
use super::{Connection, Stream, relay};
use crate::Header;

type Reply = Response<Either<Incoming, Full<Bytes>>>;
/// What the proxy answers in place of the server.
type Refusal = (StatusCode, String);

struct Session {
    connection: Arc<Connection>,
    /// The name in the guest's TLS hello, if the proxy has ended TLS.
    server_name: Option<String>,
    server: tokio::sync::Mutex<Server>,
    /// Both sides of a request that has switched to another protocol.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

struct Server {
    upstream: Upstream,
    open: Option<(SendRequest<Incoming>, AbortOnDropHandle<hyper::Result<()>>)>,
}

pub(super) async fn serve(
    connection: Arc<Connection>,
    guest: impl Stream,
    upstream: Upstream,
    server_name: Option<String>,
) -> io::Result<()> {
    let server = Server { upstream, open: None }.into();
    let session = Arc::new(Session { connection, server_name, server, upgrade: Mutex::default() });
    let service = service_fn(|request| session.clone().answer(request));
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.preserve_header_case(true).auto_date_header(false).half_close(true);
    builder.serve_connection(TokioIo::new(guest), service).with_upgrades().await.map_err(io::Error::other)?;

    let Some((guest, server)) = lock(&session.upgrade).take() else { return Ok(()) };
    let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
    relay(TokioIo::new(guest), TokioIo::new(server)).await
}

impl Session {
    /// An error closes the guest's connection, as the server has closed the proxy's.
    async fn answer(self: Arc<Self>, mut request: Request<Incoming>) -> io::Result<Reply> {
        let name = match self.prepare(&mut request) {
            Ok(name) => name,
            Err(refusal) => return Ok(refuse(refusal)),
        };
        let Server { upstream, open } = &mut *self.server.lock().await;
        if let Some((sender, _)) = open
            && sender.ready().await.is_err()
        {
            *open = None;
        }
        let (sender, _) = match open {
            Some(open) => open,
            None => {
                let stream = match &self.server_name {
                    Some(name) => match upstream.take_secure(name).await {
                        Ok(stream) => stream,
                        Err(error) => {
                            return Ok(refuse((
                                StatusCode::BAD_GATEWAY,
                                format!("cannot reach {name}: {error}"),
                            )));
                        }
                    },
                    None => upstream.take(name.as_deref()).await?,
                };
                let mut builder = hyper::client::conn::http1::Builder::new();
                let handshake = builder.preserve_header_case(true).handshake(TokioIo::new(stream));
                let (sender, connection) = handshake.await.map_err(io::Error::other)?;
                open.insert((sender, AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()))))
            }
        };
        let (is_tunnel, of_guest) = (request.method() == Method::CONNECT, hyper::upgrade::on(&mut request));
        let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS
            || (is_tunnel && response.status().is_success())
        {
            *lock(&self.upgrade) = Some((of_guest, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(Either::Left))
    }

    /// Judges the request, and sets its headers. Returns its host.
    fn prepare(&self, request: &mut Request<Incoming>) -> Result<Option<String>, Refusal> {
        let forbidden = |error: io::Error| (StatusCode::FORBIDDEN, error.to_string());
        // Requests in HTTP/2 would pass unjudged. A server may ignore this offer, so clients do without.
        let offers_h2c =
            |offer: &HeaderValue| offer.to_str().is_ok_and(|it| it.to_ascii_lowercase().contains("h2c"));
        if request.headers().get_all(UPGRADE).iter().any(offers_h2c) {
            request.headers_mut().remove(UPGRADE);
        }
        let Some(server_name) = &self.server_name else {
            // The target is then itself a proxy, which the rules allow or not as a whole.
            if request.method() == Method::CONNECT {
                return self.connection.admit(None, false).map(|()| None).map_err(forbidden);
            }
            let host = host_of(request)?.unwrap_or(self.connection.target.ip().to_string());
            return self.connection.admit(Some(&host), false).map(|()| Some(host)).map_err(forbidden);
        };
        // A server that has many sites passes a request, and the secret with it, to the one that its host names.
        if host_of(request)?.as_ref() != Some(server_name) {
            let message = format!("this connection is for {server_name}: send that as the Host");
            return Err((StatusCode::MISDIRECTED_REQUEST, message));
        }
        if matches!(*request.method(), Method::TRACE | Method::CONNECT) || request.method() == "TRACK" {
            return Err((
                StatusCode::METHOD_NOT_ALLOWED,
                "this method could reveal a secret: use another".into(),
            ));
        }
        self.connection.rules(|rules| {
            let headers =
                rules.policy.headers_for(server_name).and_then(|it| rules.credentials.headers.get(it));
            headers.into_iter().flatten().try_for_each(|header| set(request.headers_mut(), header))
        })?;
        Ok(Some(server_name.clone()))
    }
}

/// Returns `None` for an address. Servers disagree on which of two hosts counts, so a request may name only one.
fn host_of(request: &Request<Incoming>) -> Result<Option<String>, Refusal> {
    let headers =
        request.headers().get_all(HOST).into_iter().map(|host| Authority::try_from(host.as_bytes()).ok());
    let mut hosts = headers.chain(request.uri().authority().cloned().map(Some)).map(|authority| {
        authority.filter(|it| !it.as_str().contains('@')).map(|authority| name_of(authority.host()))
    });
    match hosts.next().unwrap_or(Some(None)) {
        Some(first) if hosts.all(|other| other.as_ref() == Some(&first)) => Ok(first),
        _ => {
            Err((StatusCode::BAD_REQUEST, "the request's host is malformed, or it has two: send one".into()))
        }
    }
}

fn set(headers: &mut HeaderMap, Header { name, value, only_for }: &Header) -> Result<(), Refusal> {
    let failure = |cause: &str| (StatusCode::BAD_GATEWAY, format!("cannot set the header {name}: {cause}"));
    let key = HeaderName::try_from(name).map_err(|_| failure("its name is malformed"))?;
    if only_for.as_ref().is_some_and(|wanted| !headers.get_all(&key).iter().eq([wanted])) {
        headers.remove(key);
        return Ok(());
    }
    let value = HeaderValue::try_from(value.as_ref().map_err(|cause| failure(cause))?);
    let value = value
        .map_err(|_| failure("its secret has a line break or a control character: update the secret"))?;
    headers.insert(key, value);
    Ok(())
}

fn refuse((status, message): Refusal) -> Reply {
    let mut response = Response::new(Either::Right(format!("aenv: {message}\n").into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}
