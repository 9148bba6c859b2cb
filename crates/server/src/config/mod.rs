//! The server's settings. A flag wins over its variable, and that over `HOME/config.toml`.

mod file;
mod flags;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use aenv_catalog::{Location, PostgresUrl};
use aenv_image::Registries;
use aenv_net::NetworkConfig;
use aenv_types::{DiskRate, Shape};
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use self::file::File;
pub(crate) use self::flags::{ExportChoice, LogFormat, ServeFlags, VmmChoice};
use self::values::{address, authority, domain, mirror, range, rate, short_time, size, time};
use crate::home::Home;

const HOUR: Duration = Duration::from_secs(3600);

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
    pub(crate) tag_check_interval: Option<Duration>,
    pub(crate) domain: Option<String>,
    pub(crate) tls: Option<Tls>,
    pub(crate) network: NetworkConfig,
    pub(crate) disk_rate: DiskRate,
    pub(crate) keep_ended: Duration,
    pub(crate) keep_paused: Duration,
    pub(crate) container_size: Shape,
}

#[derive(Debug)]
pub(crate) struct Membership {
    pub(crate) catalog: PostgresUrl,
    /// `HOST:PORT`
    pub(crate) advertise: Option<String>,
    pub(crate) name: String,
    pub(crate) lease: Duration,
}

/// What the storage daemon is started with.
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
        let command = ServeFlags::command();
        let names: Vec<_> = command.get_arguments().filter_map(clap::Arg::get_long).collect();
        let file = File::read(home.config_file(), &names)?;

        // A relative path in the file starts from the file.
        let path = |name| anyhow::Ok(file.plain::<PathBuf>(name)?.map(|path| home.root().join(path)));
        let in_home = |store: String| {
            if store.contains("://") { store } else { home.root().join(store).display().to_string() }
        };
        let store = flags.store.or(file.plain("store")?.map(in_home));
        let domain = file.text("domain", flags.domain, |_, text| domain(text))?;
        let certificate = flags.tls_cert.or(path("tls-cert")?);
        let key = flags.tls_key.or(path("tls-key")?);
        let generate = flags.tls_generate.or(file.plain("tls-generate")?).unwrap_or_default();
        let tls = tls(certificate, key, generate, domain.as_deref())?;

        let catalog = file.unless_blank("catalog", flags.catalog, |url| Ok(url.parse::<PostgresUrl>()?))?;
        let advertise =
            file.unless_blank("advertise", flags.advertise, |url| authority(url, url.contains("https:")))?;
        let name = file.unless_blank("node-name", flags.node_name, |_| Ok(()))?;
        let lease = file.unless_blank("lease", flags.lease, values::lease)?;
        let membership = catalog.map(|catalog| {
            ensure!(
                store.is_some(),
                "a cluster's nodes share one store: give --store s3://BUCKET/PREFIX, or a shared directory"
            );
            let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
            Ok(Membership {
                catalog: catalog.parse()?,
                advertise: advertise.map(|url| authority(&url, tls.is_some())).transpose()?,
                name: name.map_or_else(host_name, |name| name.trim().into()),
                lease: values::lease(lease.as_deref().unwrap_or("30s"))?,
            })
        });
        Ok(Self {
            membership: membership.transpose()?,
            tls,
            domain,
            storage: Storage {
                store: store.unwrap_or_else(|| in_home("store".into())),
                cache_size: file.text("cache-size", flags.cache_size, size)?.unwrap_or(20 << 30),
                staging_size: file.text("staging-size", flags.staging_size, size)?,
                disk_export: flags.disk_export.or(file.choice("disk-export")?).unwrap_or_default(),
                registries: Registries {
                    insecure: file.list("insecure-registry", flags.insecure_registry, values::registry)?,
                    certificates: (flags.registry_certs.or(path("registry-certs")?))
                        .or(Some(Registries::DOCKERS_CERTIFICATES.into())),
                    docker_config: flags
                        .docker_config
                        .or(path("docker-config")?)
                        .or(Some(home.docker_config())),
                    ecr_endpoint: aenv_client::local::variable("AWS_ENDPOINT_URL_ECR"),
                    project_logins: home.project_logins(),
                    mirrors: file.list("registry-mirror", flags.registry_mirror, mirror)?,
                    logins: home.logins(),
                },
            },
            network: NetworkConfig {
                opened: aenv_types::Targets::of(&file.list("open-range", flags.open_range, range)?),
                rate: file.text("network-rate", flags.network_rate, rate)?.unwrap_or(256 << 20),
            },
            disk_rate: DiskRate {
                bytes: file.text("disk-rate", flags.disk_rate, rate)?.unwrap_or(1 << 30),
                requests: flags.disk_iops.or(file.plain("disk-iops")?).unwrap_or(50_000),
            },
            listen: file
                .text("listen", flags.listen, |_, text| address(text))?
                .unwrap_or("127.0.0.1:8080".into()),
            log_format: flags.log_format.or(file.choice("log-format")?).unwrap_or_default(),
            vmm: flags.vmm.or(file.choice("vmm")?).unwrap_or_default(),
            memory_limit: file.text("memory-limit", flags.memory_limit, size)?,
            returns_memory: flags.memory_return.or(file.plain("memory-return")?).unwrap_or(true),
            spares: flags.spares.or(file.plain("spares")?).unwrap_or(4),
            request_rate: flags.request_rate.or(file.plain("request-rate")?).unwrap_or(10_000),
            keep_ended: file
                .text("keep-ended", flags.keep_ended, time)?
                .map_or(24 * HOUR, Option::unwrap_or_default),
            keep_paused: file
                .text("keep-paused", flags.keep_paused, short_time)?
                .unwrap_or(Duration::from_secs(1)),
            container_size: container_size(
                flags.container_cpus.or(file.plain("container-cpus")?),
                file.text("container-memory", flags.container_memory, size)?,
            )?,
            gc_interval: file.text("gc-interval", flags.gc_interval, time)?.unwrap_or(Some(6 * HOUR)),
            tag_check_interval: file
                .text("tag-check-interval", flags.tag_check_interval, time)?
                .unwrap_or(Some(HOUR / 6)),
            expire_unused: file.text("expire-unused", flags.expire_unused, time)?.flatten(),
        })
    }
}

/// Most harnesses set no limit, and expect what a workstation has.
fn container_size(vcpus: Option<u32>, memory_bytes: Option<u64>) -> Result<Shape> {
    let cores = std::thread::available_parallelism()?.get().try_into()?;
    let host_bytes = aenv_host::HostMemory::read()?.iter().map(|memory| memory.total).fold(8 << 30, u64::min);
    let shape = Shape {
        vcpus: vcpus.unwrap_or(4.min(cores)),
        memory_mib: (memory_bytes.unwrap_or(host_bytes) >> 20).try_into().unwrap_or(u32::MAX),
        ..Shape::default()
    };
    aenv_machine::check_shape(shape)
        .map_err(|error| anyhow::anyhow!("container-cpus or container-memory is wrong: {error}"))?;
    Ok(shape)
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
    fn every_flag_is_read_from_the_file() {
        for name in ServeFlags::command().get_arguments().filter_map(clap::Arg::get_long) {
            let message = load(&format!("{name} = 1.5"), ServeFlags::default()).unwrap_err().to_string();
            assert!(message.contains(&format!("line 1, {name}: ")), "{message}");
        }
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
