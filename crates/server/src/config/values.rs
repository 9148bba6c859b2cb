//! Parses the values of settings.

use std::time::Duration;

use aenv_api_types::units;
use aenv_types::Destination;
use anyhow::{Context, Result, anyhow, ensure};

pub(super) fn address(text: &str) -> Result<String> {
    let (host, port) = text.trim().rsplit_once(':').unwrap_or_default();
    let is_whole = !host.is_empty() && port.parse::<u16>().is_ok();
    ensure!(is_whole, "listen is {text:?}: write HOST:PORT, such as 0.0.0.0:8080");
    Ok(text.trim().into())
}

pub(super) fn lease(text: &str) -> Result<Duration> {
    let lease = time("lease", text)?.filter(|lease| lease.as_secs() >= 3);
    lease.context("the lease is too short: make it 3s or more")
}

pub(super) fn authority(text: &str, has_tls: bool) -> Result<String> {
    let scheme = if has_tls { "https" } else { "http" };
    let url = reqwest::Url::parse(text.trim()).ok().filter(|url| url.scheme() == scheme && url.path() == "/");
    url.and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?))).with_context(
        || format!("advertise is {text:?}: for this server, write one like {scheme}://10.0.0.5:8080"),
    )
}

pub(super) fn size(name: &str, text: &str) -> Result<u64> {
    let size = units::bytes(text).map_err(|remedy| anyhow!("{name} is {text:?}: {remedy}"))?;
    ensure!(size >= 8 << 20, "{name} is {text:?}: make it 8MiB or more");
    Ok(size)
}

/// Parses a rate in bytes a second. Zero means no limit.
pub(super) fn rate(name: &str, text: &str) -> Result<u64> {
    let rate = units::bytes(text).map_err(|remedy| anyhow!("{name} is {text:?}: {remedy}"))?;
    // A lower rate would not pass a single packet, and the kernel cannot count a higher one.
    ensure!(
        rate == 0 || (128 << 10..=16 << 30).contains(&rate),
        "{name} is {text:?}: make it 128KiB to 16GiB, or 0"
    );
    Ok(rate)
}

/// Parses a duration. Zero means never, and gives `None`.
pub(super) fn time(name: &str, text: &str) -> Result<Option<Duration>> {
    let seconds = units::seconds(text).map_err(|remedy| anyhow!("{name} is {text:?}: {remedy}"))?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds.into())))
}

pub(super) fn short_time(name: &str, text: &str) -> Result<Duration> {
    let time = time(name, text)?.unwrap_or_default();
    ensure!(time.as_secs() <= 60, "{name} is {text:?}: give a minute or less");
    Ok(time)
}

pub(super) fn mirror(text: &str) -> Result<(String, String)> {
    let (registry, url) = text.split_once('=').unwrap_or(("docker.io", text));
    let url = reqwest::Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    // The error does not quote the URL, because it may hold a password.
    let url =
        url.context("a registry-mirror is malformed: write one like ghcr.io=https://mirror.example.com")?;
    Ok((registry.trim().to_ascii_lowercase(), url.into()))
}

/// Reads a registry's host or a range of addresses.
pub(super) fn registry(text: &str) -> Result<String> {
    let is_range = text.trim().split_once('/').is_some_and(|(_, bits)| bits.parse::<u8>().is_ok());
    Ok(if is_range { text.trim().into() } else { aenv_image::parse_registry(text)? })
}

pub(super) fn domain(text: &str) -> Result<String> {
    let domain = text.trim().to_ascii_lowercase();
    let (host, port) = domain.split_once(':').unwrap_or((&domain, "443"));
    ensure!(
        aenv_types::is_domain(host) && port.parse::<u16>().is_ok(),
        "the domain {text:?} is malformed: write one like sandbox.example.com:8443, with no scheme or wildcard"
    );
    Ok(domain)
}

pub(super) fn range(text: &str) -> Result<Destination> {
    let range = text.parse::<Destination>().ok().filter(|destination| destination.range().is_some());
    range.with_context(|| {
        format!("the open range {text:?} is malformed: write one like 10.1.2.3, 10.1.2.3:8000 or 10.1.0.0/16")
    })
}
