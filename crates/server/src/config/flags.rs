//! Every setting, as a flag and a variable. The flags' names are also the keys of the file.

use std::path::PathBuf;

use aenv_storaged::DiskExport;
use clap::builder::BoolishValueParser;
use clap::{Args, Command, FromArgMatches, ValueEnum};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum VmmChoice {
    #[default]
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum ExportChoice {
    // `auto` is the default, whatever the host has: ublk can panic some kernels, so it is used only on request.
    #[default]
    #[value(alias = "auto")]
    #[serde(alias = "Auto")]
    Fuse,
    Ublk,
}

impl From<ExportChoice> for DiskExport {
    fn from(choice: ExportChoice) -> Self {
        match choice {
            ExportChoice::Fuse => Self::Fuse,
            ExportChoice::Ublk => Self::Ublk,
        }
    }
}

#[derive(Args, Default)]
pub struct ServeFlags {
    /// Where to listen [default: 127.0.0.1:8080]
    #[arg(long, env = "AENV_LISTEN", value_name = "HOST:PORT")]
    pub(super) listen: Option<String>,
    /// What runs the VMs [default: auto]
    #[arg(long, env = "AENV_VMM", ignore_case = true)]
    pub(super) vmm: Option<VmmChoice>,
    /// How the log is written to standard error [default: text]
    #[arg(long, env = "AENV_LOG_FORMAT", ignore_case = true)]
    pub(super) log_format: Option<LogFormat>,
    /// Where snapshots are kept [default: HOME/store]
    #[arg(long, env = "AENV_STORE", value_name = "DIR|s3://BUCKET/PREFIX")]
    pub(super) store: Option<String>,
    /// Join the cluster that has this catalog; other users of the host can see a flag [default: a file in HOME]
    #[arg(long, env = "AENV_CATALOG", value_name = "postgres://…", hide_env_values = true)]
    pub(super) catalog: Option<String>,
    /// Where the other nodes reach this one [default: where it listens]
    #[arg(long, env = "AENV_ADVERTISE", value_name = "URL")]
    pub(super) advertise: Option<String>,
    /// What the cluster calls this node [default: the host's name]
    #[arg(long, env = "AENV_NODE_NAME", value_name = "NAME")]
    pub(super) node_name: Option<String>,
    /// How long this node may be silent before the cluster takes it for dead [default: 30s]
    #[arg(long, env = "AENV_LEASE", value_name = "TIME")]
    pub(super) lease: Option<String>,
    /// The most disk for copies of what is in a far store or a registry [default: 20GiB]
    #[arg(long, env = "AENV_CACHE_SIZE", value_name = "SIZE")]
    pub(super) cache_size: Option<String>,
    /// The most disk for sandboxes' writes and for what is not yet uploaded [default: half of the home's filesystem]
    #[arg(long, env = "AENV_STAGING_SIZE", value_name = "SIZE")]
    pub(super) staging_size: Option<String>,
    /// The most memory that VMs may really use, together [default: what the host can spare]
    #[arg(long, env = "AENV_MEMORY_LIMIT", value_name = "SIZE")]
    pub(super) memory_limit: Option<String>,
    /// Whether new guests give the host back the memory that they do not use [default: true]
    #[arg(long, env = "AENV_MEMORY_RETURN", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    pub(super) memory_return: Option<bool>,
    /// How many VMMs to start ahead of their use [default: 4]
    #[arg(long, env = "AENV_SPARES", value_name = "COUNT")]
    pub(super) spares: Option<u8>,
    /// How many requests a second each key may make, or 0 for any number [default: 10000]
    #[arg(long, env = "AENV_REQUEST_RATE", value_name = "COUNT")]
    pub(super) request_rate: Option<u32>,
    /// The most that a sandbox may read from and write to each drive in a second, or 0 for no limit [default: 1GiB]
    #[arg(long, env = "AENV_DISK_RATE", value_name = "SIZE")]
    pub(super) disk_rate: Option<String>,
    /// The most requests that it may make to each drive in a second, or 0 for no limit [default: 50000]
    #[arg(long, env = "AENV_DISK_IOPS", value_name = "COUNT")]
    pub(super) disk_iops: Option<u32>,
    /// The most that it may send to the network in a second, and receive, or 0 for no limit [default: 256MiB]
    #[arg(long, env = "AENV_NETWORK_RATE", value_name = "SIZE")]
    pub(super) network_rate: Option<String>,
    /// How long a paused sandbox's VM waits for a resume, up to a minute [default: 1s]
    #[arg(long, env = "AENV_KEEP_PAUSED", value_name = "TIME")]
    pub(super) keep_paused: Option<String>,
    /// The memory of a Docker container that sets no limit [default: 8GiB, or the host's if that is less]
    #[arg(long, env = "AENV_CONTAINER_MEMORY", value_name = "SIZE")]
    pub(super) container_memory: Option<String>,
    /// Its vCPUs [default: 4, or the host's if that is fewer]
    #[arg(long, env = "AENV_CONTAINER_CPUS", value_name = "COUNT")]
    pub(super) container_cpus: Option<u32>,
    /// How long to remember why a sandbox ended [default: 24h]
    #[arg(long, env = "AENV_KEEP_ENDED", value_name = "TIME")]
    pub(super) keep_ended: Option<String>,
    /// How often to delete from the store what nothing needs, or 0 for never [default: 6h]
    #[arg(long, env = "AENV_GC_INTERVAL", value_name = "TIME")]
    pub(super) gc_interval: Option<String>,
    /// Delete templates and snapshots from which nothing was created for this long [default: never]
    #[arg(long, env = "AENV_EXPIRE_UNUSED", value_name = "TIME")]
    pub(super) expire_unused: Option<String>,
    /// Servers to ask before a registry, which is Docker Hub unless it is named
    #[arg(
        long,
        env = "AENV_REGISTRY_MIRROR",
        value_name = "[REGISTRY=]URL",
        value_delimiter = ',',
        hide_env_values = true
    )]
    pub(super) registry_mirror: Option<Vec<String>>,
    /// How disks reach the VMM [default: fuse]
    #[arg(long, env = "AENV_DISK_EXPORT", ignore_case = true)]
    pub(super) disk_export: Option<ExportChoice>,
    /// Registries whose certificates are not verified, and that may speak plain HTTP, besides loopback
    #[arg(long, env = "AENV_INSECURE_REGISTRY", value_name = "HOST[:PORT]|RANGE", value_delimiter = ',')]
    pub(super) insecure_registry: Option<Vec<String>>,
    /// Registries' authorities and client certificates, laid out as Docker has them [default: /etc/docker/certs.d]
    #[arg(long, env = "AENV_REGISTRY_CERTS", value_name = "DIRECTORY")]
    pub(super) registry_certs: Option<PathBuf>,
    /// Where the config.json is whose logins every project's pulls may use [default: HOME/secrets/docker]
    #[arg(long, env = "AENV_DOCKER_CONFIG", value_name = "DIRECTORY")]
    pub(super) docker_config: Option<PathBuf>,
    /// How often to check whether the tag of an image that was pulled on first use has moved; 0 is never [default: 10m]
    #[arg(long, env = "AENV_TAG_CHECK_INTERVAL", value_name = "TIME")]
    pub(super) tag_check_interval: Option<String>,
    /// Guests' ports are at PORT-ID.DOMAIN; give the port that clients use [default: localhost:PORT]
    #[arg(long, env = "AENV_DOMAIN", value_name = "HOST[:PORT]")]
    pub(super) domain: Option<String>,
    /// Serve TLS with this chain of PEM certificates, which covers *.DOMAIN
    #[arg(long, env = "AENV_TLS_CERT", value_name = "FILE")]
    pub(super) tls_cert: Option<PathBuf>,
    /// That certificate's PEM key
    #[arg(long, env = "AENV_TLS_KEY", value_name = "FILE")]
    pub(super) tls_key: Option<PathBuf>,
    /// Serve TLS with a certificate from an authority of the server's own
    #[arg(long, env = "AENV_TLS_GENERATE", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true",
        value_parser = BoolishValueParser::new())]
    pub(super) tls_generate: Option<bool>,
    /// Private or host addresses that guests may reach, such as a package mirror's
    #[arg(long, env = "AENV_OPEN_RANGE", value_name = "ADDRESS[/BITS][:PORT]", value_delimiter = ',')]
    pub(super) open_range: Option<Vec<String>>,
}

impl ServeFlags {
    /// Reads the environment's variables, as `aenv serve` does when it is given no flag.
    pub(crate) fn from_variables() -> Result<Self, clap::Error> {
        Self::from_arg_matches(&Self::command().try_get_matches_from(["serve"])?)
    }

    pub(super) fn command() -> Command {
        Self::augment_args(Command::new("aenv serve"))
    }
}
