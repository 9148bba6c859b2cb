//! The server's settings. A flag wins over its variable, and that over `HOME/config.toml`.

use std::path::PathBuf;

use aenv_net::Destination;
use aenv_volume::DiskExport;
use anyhow::{Context, Result, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use ipnet::Ipv4Net;
use serde::{Deserialize, Deserializer};

use crate::home::{Home, read_text};

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum VmmChoice {
    #[default]
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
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
    #[arg(long, env = "AENV_STORE", value_name = "DIR")]
    store: Option<PathBuf>,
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

pub(crate) fn name_of(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Debug)]
pub(crate) struct Config {
    pub(crate) listen: String,
    pub(crate) vmm: VmmChoice,
    pub(crate) store: PathBuf,
    pub(crate) disk_export: ExportChoice,
    pub(crate) plain_http_hosts: Vec<String>,
    pub(crate) domain: Option<String>,
    pub(crate) tls: Option<Tls>,
    pub(crate) opened: Vec<Ipv4Net>,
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
        let store = path(flags.store, file.store).unwrap_or_else(|| home.root().join("store"));
        ensure!(
            !store.to_string_lossy().contains("://"),
            "the store {} is not supported: name a directory",
            store.display()
        );
        let domain = flags.domain.or(file.domain).as_deref().map(domain).transpose()?;
        let (certificate, key) = (path(flags.tls_cert, file.tls_cert), path(flags.tls_key, file.tls_key));
        let generate = flags.tls_generate.or(file.tls_generate).unwrap_or_default();
        let opened = flags.open_range.or(file.open_range).unwrap_or_default();
        Ok(Self {
            tls: tls(certificate, key, generate, domain.as_deref())?,
            domain,
            opened: opened.iter().map(|text| range(text)).collect::<Result<_>>()?,
            listen: flags.listen.or(file.listen).unwrap_or_else(|| "127.0.0.1:8080".into()),
            vmm: flags.vmm.or(file.vmm).unwrap_or_default(),
            store,
            disk_export: flags.disk_export.or(file.disk_export).unwrap_or_default(),
            plain_http_hosts: flags.insecure_registry.or(file.insecure_registry).unwrap_or_default(),
        })
    }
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
            (config.listen.as_str(), config.vmm, config.disk_export),
            ("flag:1", VmmChoice::Qemu, ExportChoice::Fuse)
        );
    }

    #[test]
    fn mistakes_are_named_with_their_remedy() {
        for (text, expected) in [
            ("lisen = 'x'", "expected one of `listen`"),
            ("vmm = 'xen'", "use one of auto, firecracker, qemu"),
            ("store = 's3://bucket'", "name a directory"),
            ("domain = 'https://a.test'", "no scheme"),
            ("tls-generate = true", "needs a --domain"),
            ("domain = 'a.test'\ntls-cert = 'a.pem'", "give both"),
            ("open-range = ['mirror.test']", "10.1.0.0/16"),
        ] {
            let message = format!("{:#}", load(text, ServeFlags::default()).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
