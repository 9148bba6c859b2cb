//! The server's settings. A flag wins over its variable, and that over `HOME/config.toml`.

mod file;
mod flags;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use aenv_catalog::{Location, PostgresUrl};
use aenv_image::Registries;
use aenv_net::NetworkConfig;
use aenv_vmm::DiskRate;
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub(crate) use self::flags::{ExportChoice, LogFormat, ServeFlags, VmmChoice};
use self::values::{address, authority, domain, lease, mirror, range, rate, size, time};
use crate::home::Home;

#[derive(Debug)]
pub(crate) struct Config {
    pub(crate) listen: String,
    pub(crate) log_format: LogFormat,
    pub(crate) vmm: VmmChoice,
    pub(crate) storage: Storage,
    /// `None` on a single node.
    pub(crate) membership: Option<Membership>,
    pub(crate) memory_limit: Option<u64>,
    pub(crate) returns_memory: bool,
    pub(crate) spares: u8,
    pub(crate) request_rate: u32,
    pub(crate) gc_interval: Option<Duration>,
    pub(crate) expire_unused: Option<Duration>,
    pub(crate) domain: Option<String>,
    pub(crate) tls: Option<Tls>,
    pub(crate) network: NetworkConfig,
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
    pub(crate) fn catalog(&self, home: &Home) -> Location {
        match &self.membership {
            Some(membership) => Location::Postgres(membership.catalog.clone()),
            None => Location::File(home.catalog_file()),
        }
    }

    pub(crate) fn load(home: &Home, flags: ServeFlags) -> Result<Self> {
        let file = file::read(&home.config_file())?;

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
        let certificate = path(flags.tls_cert, file.tls_cert);
        let key = path(flags.tls_key, file.tls_key);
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
            Ok(Membership {
                catalog: catalog.parse()?,
                advertise: given(flags.advertise, file.advertise)
                    .map(|url| authority(&url, tls.is_some()))
                    .transpose()?,
                name: given(flags.node_name, file.node_name)
                    .map_or_else(host_name, |name| name.trim().into()),
                lease: lease(given(flags.lease, file.lease).as_deref().unwrap_or("30s"))?,
            })
        });
        Ok(Self {
            membership: membership.transpose()?,
            tls,
            domain,
            network: NetworkConfig {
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
            listen: address(flags.listen.or(file.listen).as_deref().unwrap_or("127.0.0.1:8080"))?,
            log_format: flags.log_format.or(file.log_format).unwrap_or_default(),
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

fn tls(
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    generate: bool,
    domain: Option<&str>,
) -> Result<Option<Tls>> {
    // Clients reject a wildcard directly under a name with no dot, such as `*.localhost`.
    let host = domain.and_then(|domain| domain.split(':').next()).filter(|host| host.contains('.'));
    Ok(match (certificate, key, generate, host) {
        (None, None, false, _) => None,
        (.., None) => bail!("TLS needs a --domain with a dot in it, such as aenv.localhost:8080"),
        (Some(certificate), Some(key), false, _) => Some(Tls::Given { certificate, key }),
        (None, None, true, Some(host)) => Some(Tls::Generated { host: host.into() }),
        _ => bail!("for TLS give both --tls-cert and --tls-key, or else --tls-generate alone"),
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
    fn disks_use_fuse_unless_ublk_is_named() {
        let export = |text| load(text, ServeFlags::default()).unwrap().storage.disk_export;
        assert_eq!(
            ["", "disk-export = 'Auto'", "disk-export = 'ublk'"].map(export),
            [ExportChoice::Fuse, ExportChoice::Fuse, ExportChoice::Ublk]
        );
    }

    #[test]
    fn sizes_and_times_may_be_bare_numbers() {
        let config =
            load("cache-size = 1073741824\ngc-interval = 0\nkeep-ended = 90", ServeFlags::default()).unwrap();
        assert_eq!(
            (config.storage.cache_size, config.gc_interval, config.keep_ended.as_secs()),
            (1 << 30, None, 90)
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_without_its_password() {
        for (mistake, place) in [
            ("lisen = 'x'", "line 3: unknown field `lisen`"),
            ("listen = 8080", "line 3, listen: "),
            ("vmm = 'xen'", "line 3, vmm: "),
            ("spares = 'many'", "line 3, spares: "),
            ("cache_size = 'big'", "line 3, cache_size: it is \"big\""),
            ("disk-rate = true", "line 3, disk-rate: write text"),
            ("gc-interval = '1y'", "line 3, gc-interval: "),
            ("lease = 1", "line 3, lease: "),
            ("advertise = 'node'", "line 3, advertise: "),
            ("domain = 'https://a.test'", "line 3, domain: "),
            ("open-range = [\r\n'x']", "line 3, open-range: "),
            ("registry-mirror = 'https://me:secret@a.test'", "line 3, registry-mirror: write a list"),
            ("catalog = 'mysql://me:secret@db/aenv'", "line 3, catalog: "),
            ("catalog = postgres://me:secret@db/aenv", "line 3, catalog: "),
        ] {
            let text = format!("\u{FEFF}# é\r\nstore = 's'\r\n{mistake}\r\n");
            let message = format!("{:#}", load(&text, ServeFlags::default()).unwrap_err());
            assert!(message.contains(place) && !message.contains("secret"), "{message}");
        }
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
