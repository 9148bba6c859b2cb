//! The flags of `aenv key`, `aenv secret` and `aenv quota`.

use aenv_api_types::units::mebibytes;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Make a key and print it, which cannot be done again
    Create {
        name: String,
        /// Whose sandboxes and templates it sees; a new name is a new project
        #[arg(long, default_value = "default")]
        project: String,
    },
    /// List the keys' names and projects
    #[command(visible_alias = "ls")]
    List,
    /// End a key at once; its project keeps what it has
    #[command(visible_aliases = ["rm", "delete"])]
    Revoke { name: String },
}

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store what standard input has as a secret, or as its next version, and print its placeholder
    Set { name: String },
    /// List the secrets' names and versions
    #[command(visible_alias = "ls")]
    List,
    /// Delete a secret
    #[command(visible_alias = "rm")]
    Delete { name: String },
}

#[derive(Subcommand)]
pub enum QuotaCommand {
    /// Show a project's quota, and what it uses
    Show {
        /// [default: the key's own]
        project: Option<String>,
    },
    /// Replace a project's quota; what is left out has no limit
    Set {
        project: String,
        /// Running sandboxes
        #[arg(long, value_name = "COUNT")]
        running: Option<u32>,
        /// The vCPUs of running sandboxes and builds, together
        #[arg(long = "cpu", value_name = "COUNT")]
        vcpus: Option<u32>,
        /// The memory of running sandboxes and builds, together
        #[arg(long = "memory", value_name = "MIB", value_parser = mebibytes)]
        memory_mib: Option<u32>,
        /// Sandboxes, running or paused
        #[arg(long, value_name = "COUNT")]
        sandboxes: Option<u32>,
        /// Templates and snapshots
        #[arg(long, value_name = "COUNT")]
        templates: Option<u32>,
        /// Builds that run a step at once
        #[arg(long, value_name = "COUNT")]
        builds: Option<u32>,
        /// What templates, snapshots, volumes, uploads and cached build steps store, together
        #[arg(long = "storage", value_name = "MIB", value_parser = mebibytes)]
        storage_mib: Option<u32>,
    },
}

#[derive(clap::Args)]
pub struct Login {
    /// Such as docker.io; without a flag, the login that Docker has for it is copied
    pub(crate) registry: Option<String>,
    /// The password is read from standard input
    #[arg(long, short, requires = "registry")]
    pub(crate) username: Option<String>,
    /// For ECR: the server renews the password with $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY
    #[arg(long, value_name = "REGION", requires = "registry", conflicts_with = "username")]
    pub(crate) aws_region: Option<String>,
}
