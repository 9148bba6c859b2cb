//! Lets the host connect to services that listen only on the guest's loopback.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use aenv_guest_protocol::connect::Code;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::IntoResponse;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::rpc::{Error, Result, Unary};

pub(crate) async fn open(mut request: Request) -> Result<impl IntoResponse> {
    let upgrade = hyper::upgrade::on(&mut request);
    let Unary(port) = Unary::<u16>::from_request(request, &()).await?;
    let loopbacks =
        [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|ip| SocketAddr::new(ip, port));
    let mut service =
        TcpStream::connect(&loopbacks[..]).await.map_err(|error| Error::new(Code::NotFound, error))?;
    service.set_nodelay(true)?;
    tokio::spawn(async move {
        if let Ok(host) = upgrade.await {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(host), &mut service).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, "tcp")]))
}
