//! The server's settings. A flag wins over its variable, and that over `HOME/config.toml`.

use std::path::PathBuf;

use aenv_volume::DiskExport;
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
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
}

impl Config {
    pub(crate) fn load(home: &Home, flags: ServeFlags) -> Result<Self> {
        let path = home.config_file();
        let text = if path.exists() { read_text(&path)? } else { String::new() };
        let file: ServeFlags = toml::from_str(&text).with_context(|| format!("mend {}", path.display()))?;

        let store = flags.store.clone().or(file.store).unwrap_or_else(|| "store".into());
        ensure!(
            !store.to_string_lossy().contains("://"),
            "the store {} is not supported: name a directory",
            store.display()
        );
        Ok(Self {
            listen: flags.listen.or(file.listen).unwrap_or_else(|| "127.0.0.1:8080".into()),
            vmm: flags.vmm.or(file.vmm).unwrap_or_default(),
            // A relative path in the file starts from the file.
            store: if flags.store.is_some() { store } else { home.root().join(store) },
            disk_export: flags.disk_export.or(file.disk_export).unwrap_or_default(),
            plain_http_hosts: flags.insecure_registry.or(file.insecure_registry).unwrap_or_default(),
        })
    }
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
        ] {
            let message = format!("{:#}", load(text, ServeFlags::default()).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
