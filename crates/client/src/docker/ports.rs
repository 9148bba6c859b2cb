//! Published ports: listeners on this machine, whose connections go through the server to the container.

use std::net::SocketAddr;
use std::time::Duration;

use aenv_api_types::docker::{PortRequest, PublishedPort};
use anyhow::{Result, anyhow};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::engine::Engine;

/// Dropping this closes the ports.
#[derive(Default)]
pub(super) struct Ports {
    pub(super) published: Vec<PublishedPort>,
    listeners: JoinSet<()>,
}

impl Ports {
    pub(super) async fn open(engine: &Engine, container: &str, requests: &[PortRequest]) -> Result<Self> {
        let mut ports = Self::default();
        for PortRequest { port, address, host_ports } in requests {
            let choices = Vec::from_iter(host_ports.clone().map(|port| SocketAddr::new(*address, port)));
            // Harnesses look for Docker's words, and then try another port.
            let listener = TcpListener::bind(&choices[..]).await.map_err(|error| match error.kind() {
                std::io::ErrorKind::AddrInUse => {
                    anyhow!("Bind for {address}:{} failed: port is already allocated", host_ports.start())
                }
                _ => anyhow!("Bind for {address}:{} failed: {error}", host_ports.start()),
            })?;
            ports.published.push(PublishedPort { port: *port, host: listener.local_addr()? });
            ports.listeners.spawn(serve(listener, engine.clone(), container.into(), *port));
        }
        Ok(ports)
    }

    /// Returns once the ports are free.
    pub(super) async fn close(mut self) {
        self.listeners.shutdown().await;
    }
}

async fn serve(listener: TcpListener, engine: Engine, container: String, port: u16) {
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let (engine, container) = (engine.clone(), container.clone());
        // As under Docker, a connection to a port on which nothing listens is accepted, and then closed.
        tokio::spawn(async move {
            client.set_nodelay(true)?;
            anyhow::Ok(
                tokio::io::copy_bidirectional(&mut client, &mut engine.connect(&container, port).await?)
                    .await?,
            )
        });
    }
}
