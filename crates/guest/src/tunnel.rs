//! Lets the host connect to the ports that it cannot reach by itself: those on a loopback, and those of services.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::control::{SERVICE_TUNNEL_PATH, TUNNEL_PATH};
use axum::Router;
use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::agent::Agent;
use crate::rpc::{Error, Result, Unary};

pub(crate) const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub(crate) fn routes() -> Router<Agent> {
    let route = |tries_loopback| {
        post(move |State(agent): State<Agent>, request| {
            open(request, move |port| connect(agent, port, tries_loopback))
        })
    };
    Router::new().route(TUNNEL_PATH, route(true)).route(SERVICE_TUNNEL_PATH, route(false))
}

async fn connect(agent: Agent, port: u16, tries_loopback: bool) -> io::Result<TcpStream> {
    agent.containers.until_up().await;
    match agent.containers.serving(port) {
        Some((service, port)) => service.connect(port, tries_loopback).await,
        None if tries_loopback => {
            TcpStream::connect(&LOOPBACKS.map(|address| (address, port).into())[..]).await
        }
        None => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}

/// The request has the port for `connect`.
pub(crate) async fn open<F: Future<Output = io::Result<TcpStream>>>(
    mut request: Request,
    connect: impl FnOnce(u16) -> F,
) -> Result<Response> {
    let upgrade = hyper::upgrade::on(&mut request);
    let Unary(port) = Unary::<u16>::from_request(request, &()).await?;
    let mut service = connect(port).await.map_err(|error| Error::new(Code::NotFound, error))?;
    service.set_nodelay(true)?;
    tokio::spawn(async move {
        if let Ok(host) = upgrade.await {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(host), &mut service).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, "tcp")]).into_response())
}
