//! Checks the addresses that users ask the server to connect to. They are held to the same ranges as a guest's traffic.

use std::net::SocketAddr;
use std::time::Duration;

use aenv_net::NetworkConfig;
use reqwest::Url;
use tokio::net::lookup_host;
use tokio::time::timeout;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreachable {
    #[error("the URL is malformed: give one such as https://example.com/hook")]
    Malformed,
    #[error("{0} does not resolve: check its spelling")]
    Unresolved(String),
    #[error(
        "{0} has no public IPv4 address: use another, or have the operator open it with `aenv serve --open-range`"
    )]
    Closed(String),
}

/// Returns the addresses of `host` that are open.
pub(crate) async fn of_host(
    network: &NetworkConfig,
    host: &str,
    port: u16,
) -> Result<Vec<SocketAddr>, Unreachable> {
    let name = format!("{host}:{port}");
    let Ok(Ok(all)) = timeout(LOOKUP_TIMEOUT, lookup_host(&name)).await else {
        return Err(Unreachable::Unresolved(host.into()));
    };
    let open = Vec::from_iter(
        all.filter(|it| matches!(it, SocketAddr::V4(target) if network.is_reachable(*target))),
    );
    if open.is_empty() { Err(Unreachable::Closed(name.clone())) } else { Ok(open) }
}

pub(crate) async fn of_url(
    network: &NetworkConfig,
    url: &str,
) -> Result<(Url, Vec<SocketAddr>), Unreachable> {
    let url = Url::parse(url)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or(Unreachable::Malformed)?;
    let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or(Unreachable::Malformed)?;
    let addresses = of_host(network, host, port).await?;
    Ok((url, addresses))
}
