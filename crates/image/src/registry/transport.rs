//! The connection to a registry: its scheme, and which certificates are trusted. Both follow Docker's rules.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use aenv_tls::{Trust, Verify};
use ipnet::IpNet;
use reqwest::{Client, ClientBuilder, Url};

use crate::{Registries, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// A client for talking to `url`. Loopback needs neither a proxy nor, over plain HTTP, the host's certificates.
pub fn http_client(url: &Url) -> ClientBuilder {
    // This fails only if a provider is installed already.
    let _ = aenv_tls::provider().install_default();
    let client = Client::builder().user_agent("aenv").connect_timeout(CONNECT_TIMEOUT);
    match (is_loopback(url), url.scheme()) {
        (true, "http") => client.no_proxy().tls_certs_only([]),
        (true, _) => client.no_proxy(),
        _ => client,
    }
}

fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_loopback(url: &Url) -> bool {
    host(url) == "localhost" || host(url).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

pub(super) struct Transport {
    pub(super) client: Client,
    /// The repository's URL, ending in a slash.
    pub(super) base: Url,
}

impl Transport {
    /// If the registry is insecure and does not speak TLS, the result's URL has plain HTTP.
    pub(super) async fn open(
        registries: &Registries,
        base: &Url,
        read_timeout: Option<Duration>,
    ) -> Result<Self> {
        let mut builder = read_timeout.into_iter().fold(http_client(base), ClientBuilder::read_timeout);
        let is_insecure = base.scheme() == "https" && is_insecure(&registries.insecure, base).await;
        let directory =
            registries.certificates.iter().map(|all| all.join(base.authority())).find(|it| it.exists());
        if is_insecure || directory.is_some() {
            let mut trust = directory.as_deref().map(trust_in).transpose()?.unwrap_or_default();
            if is_insecure {
                trust.verify = Verify::Nothing;
            }
            builder = builder.tls_backend_preconfigured(trust.into_config()?);
        }
        let (client, mut base) = (builder.build()?, base.clone());
        let ping = |base: &Url| client.get(format!("{}://{}/v2/", base.scheme(), base.authority())).send();
        if is_insecure && ping(&base).await.is_err() {
            // Setting the scheme would drop a port that is the other scheme's default.
            base = Url::parse(&base.as_str().replacen("https", "http", 1)).unwrap_or(base);
            // If this fails too, the registry may only be down, and the next attempt must not settle for HTTP.
            ping(&base).await?;
        }
        Ok(Self { client, base })
    }
}

async fn is_insecure(listed: &[String], url: &Url) -> bool {
    if is_loopback(url) || listed.iter().any(|entry| entry.eq_ignore_ascii_case(url.authority())) {
        return true;
    }
    let ranges = Vec::from_iter(listed.iter().flat_map(|entry| entry.parse::<IpNet>()));
    let is_listed = |address: std::net::SocketAddr| ranges.iter().any(|range| range.contains(&address.ip()));
    !ranges.is_empty()
        && tokio::net::lookup_host((host(url), 0)).await.is_ok_and(|mut all| all.any(is_listed))
}

/// Each `*.crt` is an authority besides the system's. A `*.cert` and its `*.key` are the client's own.
fn trust_in(directory: &Path) -> Result<Trust> {
    let mut trust = Trust::default();
    trust.add_system_roots();
    for file in std::fs::read_dir(directory)? {
        let file = file?.path();
        match file.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("crt") => trust.add_roots(&file)?,
            Some("cert") => trust.set_identity(&file, &file.with_extension("key"))?,
            _ => {}
        }
    }
    Ok(trust)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_loopback_and_listed_hosts_are_insecure() {
        let listed = ["Lab.example:5000".to_owned()];
        let ranges = ["10.1.0.0/16".to_owned()];
        for (listed, host, expected) in [
            (&listed, "localhost", true),
            (&listed, "[::1]:5000", true),
            (&listed, "lab.example:5000", true),
            (&listed, "lab.example", false),
            (&listed, "localhost.example", false),
            (&ranges, "10.1.2.3:5000", true),
            (&ranges, "10.2.2.3:5000", false),
        ] {
            assert_eq!(
                is_insecure(listed, &format!("https://{host}").parse().unwrap()).await,
                expected,
                "{host}"
            );
        }
    }
}
