//! The server's settings. A flag wins over its variable, and that over `HOME/config.toml`.

use std::path::PathBuf;
use std::time::Duration;

use aenv_catalog::PostgresUrl;
use aenv_image::Registries;
use aenv_net::{Destination, Terms};
use aenv_vmm::DiskRate;
use aenv_volume::DiskExport;
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use ipnet::Ipv4Net;
use serde::{Deserialize, Deserializer, Serialize};

use crate::home::{Home, read_text};
use aenv_api::units;

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum VmmChoice {
    #[default]
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum ExportChoice {
    #[default]
    Auto,
    Ublk,
    Fuse,
}

impl ExportChoice {
    pub(crate) fn required(self) -> Option<DiskExport> {
        match self {
            Self::Auto => None,
            Self::Ublk => Some(DiskExport::Ublk),
            Self::Fuse => Some(DiskExport::Fuse),
        }
    }
}

#[derive(Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct ServeFlags {
    /// Where to listen [default: 127.0.0.1:8080]
    #[arg(long, env = "AENV_LISTEN", value_name = "HOST:PORT")]
    listen: Option<String>,
    /// What runs the VMs [default: auto]
    #[arg(long, env = "AENV_VMM", ignore_case = true)]
    #[serde(deserialize_with = "choice")]
    vmm: Option<VmmChoice>,
    /// Where snapshots are kept [default: HOME/store]
    #[arg(long, env = "AENV_STORE", value_name = "DIR|s3://BUCKET/PREFIX")]
    store: Option<String>,
    /// Join the cluster that has this catalog; other users of the host can see a flag [default: a file in HOME]
    #[arg(long, env = "AENV_CATALOG", value_name = "postgres://…", hide_env_values = true)]
    catalog: Option<String>,
    /// Where the other nodes reach this one [default: where it listens]
    #[arg(long, env = "AENV_ADVERTISE", value_name = "URL")]
    advertise: Option<String>,
    /// What the cluster calls this node [default: the host's name]
    #[arg(long, env = "AENV_NODE_NAME", value_name = "NAME")]
    #[serde(alias = "node_name")]
    node_name: Option<String>,
    /// How long this node may be silent before the cluster takes it for dead [default: 30s]
    #[arg(long, env = "AENV_LEASE", value_name = "TIME")]
    lease: Option<String>,
    /// The most disk for copies of what is in a far store or a registry [default: 20GiB]
    #[arg(long, env = "AENV_CACHE_SIZE", value_name = "SIZE")]
    #[serde(alias = "cache_size")]
    cache_size: Option<String>,
    /// The most disk for sandboxes' writes and for what is not yet uploaded [default: half of the home's filesystem]
    #[arg(long, env = "AENV_STAGING_SIZE", value_name = "SIZE")]
    #[serde(alias = "staging_size")]
    staging_size: Option<String>,
    /// The most memory that VMs may really use, together [default: what the host can spare]
    #[arg(long, env = "AENV_MEMORY_LIMIT", value_name = "SIZE")]
    #[serde(alias = "memory_limit")]
    memory_limit: Option<String>,
    /// Whether new guests give the host back the memory that they do not use [default: true]
    #[arg(long, env = "AENV_MEMORY_RETURN", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "memory_return")]
    memory_return: Option<bool>,
    /// How many VMMs to start ahead of their use [default: 4]
    #[arg(long, env = "AENV_SPARES", value_name = "COUNT")]
    spares: Option<u8>,
    /// How many requests a second each key may make, or 0 for any number [default: 10000]
    #[arg(long, env = "AENV_REQUEST_RATE", value_name = "COUNT")]
    #[serde(alias = "request_rate")]
    request_rate: Option<u32>,
    /// The most that a sandbox may read from and write to each drive in a second, or 0 for no limit [default: 1GiB]
    #[arg(long, env = "AENV_DISK_RATE", value_name = "SIZE")]
    #[serde(alias = "disk_rate")]
    disk_rate: Option<String>,
    /// The most requests that it may make to each drive in a second, or 0 for no limit [default: 50000]
    #[arg(long, env = "AENV_DISK_IOPS", value_name = "COUNT")]
    #[serde(alias = "disk_iops")]
    disk_iops: Option<u32>,
    /// The most that it may send to the network in a second, and receive, or 0 for no limit [default: 256MiB]
    #[arg(long, env = "AENV_NETWORK_RATE", value_name = "SIZE")]
    #[serde(alias = "network_rate")]
    network_rate: Option<String>,
    /// How long to remember why a sandbox ended [default: 24h]
    #[arg(long, env = "AENV_KEEP_ENDED", value_name = "TIME")]
    #[serde(alias = "keep_ended")]
    keep_ended: Option<String>,
    /// How often to delete from the store what nothing needs, or 0 for never [default: 6h]
    #[arg(long, env = "AENV_GC_INTERVAL", value_name = "TIME")]
    #[serde(alias = "gc_interval")]
    gc_interval: Option<String>,
    /// Delete templates and snapshots from which nothing was created for this long [default: never]
    #[arg(long, env = "AENV_EXPIRE_UNUSED", value_name = "TIME")]
    #[serde(alias = "expire_unused")]
    expire_unused: Option<String>,
    /// Servers to ask before a registry, which is Docker Hub unless it is named
    #[arg(
        long,
        env = "AENV_REGISTRY_MIRROR",
        value_name = "[REGISTRY=]URL",
        value_delimiter = ',',
        hide_env_values = true
    )]
    #[serde(alias = "registry_mirror")]
    registry_mirror: Option<Vec<String>>,
    /// How disks reach the VMM [default: auto]
    #[arg(long, env = "AENV_DISK_EXPORT", ignore_case = true)]
    #[serde(alias = "disk_export", deserialize_with = "choice")]
    disk_export: Option<ExportChoice>,
    /// Registries to reach over plain HTTP, besides loopback
    #[arg(long, env = "AENV_INSECURE_REGISTRY", value_name = "HOST[:PORT]", value_delimiter = ',')]
    #[serde(alias = "insecure_registry")]
    insecure_registry: Option<Vec<String>>,
    /// Guests' ports are at PORT-ID.DOMAIN; give the port that clients use [default: localhost:PORT]
    #[arg(long, env = "AENV_DOMAIN", value_name = "HOST[:PORT]")]
    domain: Option<String>,
    /// Serve TLS with this chain of PEM certificates, which covers *.DOMAIN
    #[arg(long, env = "AENV_TLS_CERT", value_name = "FILE")]
    #[serde(alias = "tls_cert")]
    tls_cert: Option<PathBuf>,
    /// That certificate's PEM key
    #[arg(long, env = "AENV_TLS_KEY", value_name = "FILE")]
    #[serde(alias = "tls_key")]
    tls_key: Option<PathBuf>,
    /// Serve TLS with a certificate from an authority of the server's own
    #[arg(long, env = "AENV_TLS_GENERATE", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true",
        value_parser = BoolishValueParser::new())]
    #[serde(alias = "tls_generate")]
    tls_generate: Option<bool>,
    /// Private or host addresses that guests may reach, such as a package mirror's
    #[arg(long, env = "AENV_OPEN_RANGE", value_name = "ADDRESS[/BITS]", value_delimiter = ',')]
    #[serde(alias = "open_range")]
    open_range: Option<Vec<String>>,
}

fn choice<'de, D: Deserializer<'de>, T: ValueEnum>(deserializer: D) -> Result<Option<T>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let allowed: Vec<_> = T::value_variants().iter().map(name_of).collect();
    let unknown =
        |_| serde::de::Error::custom(format!("{text:?} is unknown: use one of {}", allowed.join(", ")));
    T::from_str(text.trim(), true).map(Some).map_err(unknown)
}

fn name_of(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Debug)]
pub(crate) struct Config {
    pub(crate) listen: String,
    pub(crate) vmm: VmmChoice,
    pub(crate) storage: Storage,
    /// In a cluster.
    pub(crate) membership: Option<Membership>,
    pub(crate) memory_limit: Option<u64>,
    pub(crate) returns_memory: bool,
    pub(crate) spares: u8,
    pub(crate) request_rate: u32,
    pub(crate) gc_interval: Option<Duration>,
    pub(crate) expire_unused: Option<Duration>,
    pub(crate) domain: Option<String>,
    pub(crate) tls: Option<Tls>,
    pub(crate) network: Terms,
    pub(crate) disk_rate: DiskRate,
    pub(crate) keep_ended: Duration,
}

#[derive(Debug)]
pub(crate) struct Membership {
    pub(crate) catalog: PostgresUrl,
    /// `HOST:PORT`
    pub(crate) advertise: Option<String>,
    pub(crate) name: String,
    pub(crate) lease: Duration,
}

/// What the volume server is started with.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Storage {
    pub(crate) store: String,
    pub(crate) cache_size: u64,
    pub(crate) staging_size: Option<u64>,
    pub(crate) disk_export: ExportChoice,
    pub(crate) registries: Registries,
}

#[derive(Debug)]
pub(crate) enum Tls {
    Given { certificate: PathBuf, key: PathBuf },
    Generated { host: String },
}

impl Config {
    pub(crate) fn load(home: &Home, flags: ServeFlags) -> Result<Self> {
        let path = home.config_file();
        let text = if path.exists() { read_text(&path)? } else { String::new() };
        let file: ServeFlags = toml::from_str(&text).with_context(|| format!("mend {}", path.display()))?;

        // A relative path in the file starts from the file.
        let path =
            |flag: Option<PathBuf>, key: Option<PathBuf>| flag.or(key.map(|key| home.root().join(key)));
        let in_home = |store: String| {
            if store.contains("://") { store } else { home.root().join(store).display().to_string() }
        };
        let mirrors = flags.registry_mirror.or(file.registry_mirror).unwrap_or_default();
        let has_store = flags.store.is_some() || file.store.is_some();
        let storage = Storage {
            store: flags.store.unwrap_or_else(|| in_home(file.store.unwrap_or_else(|| "store".into()))),
            cache_size: size("cache-size", flags.cache_size.or(file.cache_size))?.unwrap_or(20 << 30),
            staging_size: size("staging-size", flags.staging_size.or(file.staging_size))?,
            disk_export: flags.disk_export.or(file.disk_export).unwrap_or_default(),
            registries: Registries {
                plain_http_hosts: flags.insecure_registry.or(file.insecure_registry).unwrap_or_default(),
                mirrors: mirrors.iter().map(|text| mirror(text)).collect::<Result<_>>()?,
                logins: home.logins(),
            },
        };
        let domain = flags.domain.or(file.domain).as_deref().map(domain).transpose()?;
        let (certificate, key) = (path(flags.tls_cert, file.tls_cert), path(flags.tls_key, file.tls_key));
        let generate = flags.tls_generate.or(file.tls_generate).unwrap_or_default();
        let opened = flags.open_range.or(file.open_range).unwrap_or_default();
        let tls = tls(certificate, key, generate, domain.as_deref())?;
        // A container's unset setting is often an empty variable.
        let given =
            |flag: Option<String>, key: Option<String>| flag.or(key).filter(|text| !text.trim().is_empty());
        let membership = given(flags.catalog, file.catalog).map(|catalog| {
            ensure!(
                has_store,
                "a cluster's nodes share one store: give --store s3://BUCKET/PREFIX, or a shared directory"
            );
            let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
            let lease = time("lease", given(flags.lease, file.lease).as_deref().unwrap_or("30s"))?;
            Ok(Membership {
                catalog: catalog.parse()?,
                advertise: given(flags.advertise, file.advertise)
                    .map(|url| authority(&url, tls.is_some()))
                    .transpose()?,
                name: given(flags.node_name, file.node_name)
                    .map_or_else(host_name, |name| name.trim().into()),
                lease: lease
                    .filter(|lease| lease.as_secs() >= 3)
                    .context("the lease is too short: make it 3s or more")?,
            })
        });
        Ok(Self {
            membership: membership.transpose()?,
            tls,
            domain,
            network: Terms {
                opened: opened.iter().map(|text| range(text)).collect::<Result<_>>()?,
                rate: rate(
                    "network-rate",
                    flags.network_rate.or(file.network_rate).as_deref().unwrap_or("256MiB"),
                )?,
            },
            disk_rate: DiskRate {
                bytes: rate("disk-rate", flags.disk_rate.or(file.disk_rate).as_deref().unwrap_or("1GiB"))?,
                requests: flags.disk_iops.or(file.disk_iops).unwrap_or(50_000),
            },
            keep_ended: time("keep-ended", flags.keep_ended.or(file.keep_ended).as_deref().unwrap_or("24h"))?
                .unwrap_or_default(),
            listen: flags.listen.or(file.listen).unwrap_or_else(|| "127.0.0.1:8080".into()),
            vmm: flags.vmm.or(file.vmm).unwrap_or_default(),
            storage,
            memory_limit: size("memory-limit", flags.memory_limit.or(file.memory_limit))?,
            returns_memory: flags.memory_return.or(file.memory_return).unwrap_or(true),
            spares: flags.spares.or(file.spares).unwrap_or(4),
            request_rate: flags.request_rate.or(file.request_rate).unwrap_or(10_000),
            gc_interval: time(
                "gc-interval",
                flags.gc_interval.or(file.gc_interval).as_deref().unwrap_or("6h"),
            )?,
            expire_unused: time(
                "expire-unused",
                flags.expire_unused.or(file.expire_unused).as_deref().unwrap_or("0"),
            )?,
        })
    }
}

fn authority(text: &str, has_tls: bool) -> Result<String> {
    let scheme = if has_tls { "https" } else { "http" };
    let url = reqwest::Url::parse(text.trim()).ok().filter(|url| url.scheme() == scheme && url.path() == "/");
    url.and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?))).with_context(
        || format!("advertise is {text:?}: for this server, write one like {scheme}://10.0.0.5:8080"),
    )
}

fn size(name: &str, text: Option<String>) -> Result<Option<u64>> {
    let Some(text) = text else { return Ok(None) };
    let size = units::bytes(&text).map_err(|remedy| anyhow!("{name} is {text:?}: {remedy}"))?;
    ensure!(size >= 8 << 20, "{name} is {text:?}: make it 8MiB or more");
    Ok(Some(size))
}

/// Zero is no limit.
fn rate(name: &str, text: &str) -> Result<u64> {
    let rate = units::bytes(text).map_err(|remedy| anyhow!("{name} is {text:?}: {remedy}"))?;
    // Less would not pass a packet, and the kernel counts no more.
    ensure!(
        rate == 0 || (128 << 10..=16 << 30).contains(&rate),
        "{name} is {text:?}: make it 128KiB to 16GiB, or 0"
    );
    Ok(rate)
}

/// Zero is never.
fn time(name: &str, text: &str) -> Result<Option<Duration>> {
    let seconds = units::seconds(text).map_err(|remedy| anyhow!("{name} is {text:?}: {remedy}"))?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds.into())))
}

fn mirror(text: &str) -> Result<(String, String)> {
    let (registry, url) = text.split_once('=').unwrap_or(("docker.io", text));
    let url = reqwest::Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    // It is not quoted, because it may hold a password.
    let url =
        url.context("a registry-mirror is malformed: write one like ghcr.io=https://mirror.example.com")?;
    Ok((registry.trim().to_ascii_lowercase(), url.into()))
}

fn domain(text: &str) -> Result<String> {
    let domain = text.trim().to_ascii_lowercase();
    let (host, port) = domain.split_once(':').unwrap_or((&domain, "443"));
    ensure!(
        aenv_net::is_domain(host) && port.parse::<u16>().is_ok(),
        "the domain {text:?} is malformed: write one like sandbox.example.com:8443, with no scheme or wildcard"
    );
    Ok(domain)
}

fn tls(
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    generate: bool,
    domain: Option<&str>,
) -> Result<Option<Tls>> {
    // Clients take no wildcard that stands directly under a name like `localhost`.
    let host = domain.and_then(|domain| domain.split(':').next()).filter(|host| host.contains('.'));
    Ok(match (certificate, key, generate, host) {
        (None, None, false, _) => None,
        (.., None) => bail!("TLS needs a --domain with a dot in it, such as aenv.localhost:8080"),
        (Some(certificate), Some(key), false, _) => Some(Tls::Given { certificate, key }),
        (None, None, true, Some(host)) => Some(Tls::Generated { host: host.into() }),
        _ => bail!("for TLS give both --tls-cert and --tls-key, or else --tls-generate alone"),
    })
}

fn range(text: &str) -> Result<Ipv4Net> {
    let range = text.parse::<Destination>().ok().and_then(|destination| destination.range());
    range.with_context(|| {
        format!("the open range {text:?} is malformed: write one like 10.1.2.3 or 10.1.0.0/16")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str, flags: ServeFlags) -> Result<Config> {
        let directory = tempfile::tempdir().unwrap();
        let home = Home::new(directory.path()).unwrap();
        std::fs::write(home.config_file(), text).unwrap();
        Config::load(&home, flags)
    }

    #[test]
    fn a_file_from_windows_loads_and_flags_win() {
        let flags = ServeFlags { listen: Some("flag:1".into()), ..ServeFlags::default() };
        let config =
            load("\u{FEFF}listen = 'file:2'\r\nvmm = 'QEMU'\r\ndisk_export = 'Fuse'\r\n", flags).unwrap();
        assert_eq!(
            (config.listen.as_str(), config.vmm, config.storage.disk_export),
            ("flag:1", VmmChoice::Qemu, ExportChoice::Fuse)
        );
    }

    #[test]
    fn mistakes_are_named_with_their_remedy() {
        for (text, expected) in [
            ("lisen = 'x'", "expected one of `listen`"),
            ("vmm = 'xen'", "use one of auto, firecracker, qemu"),
            ("cache-size = 'big'", "like 512MiB"),
            ("network-rate = '1KiB'", "128KiB to 16GiB"),
            ("registry-mirror = ['mirror.test']", "https://mirror.example.com"),
            ("domain = 'https://a.test'", "no scheme"),
            ("tls-generate = true", "needs a --domain"),
            ("domain = 'a.test'\ntls-cert = 'a.pem'", "give both"),
            ("catalog = 'postgres://db/aenv'", "share one store"),
            ("store = 's'\ncatalog = 'mysql://me:secret@db/aenv'", "like postgres://USER"),
            ("store = 's'\ncatalog = 'postgres://db/aenv'\nadvertise = 'https://a:1'", "like http://10."),
            ("store = 's'\ncatalog = 'postgres://db/aenv'\nlease = '0'", "3s or more"),
            ("open-range = ['mirror.test']", "10.1.0.0/16"),
        ] {
            let message = format!("{:#}", load(text, ServeFlags::default()).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
