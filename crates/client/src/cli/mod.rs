//! Commands and flags.

mod common;
mod project;
mod sandbox;
mod template;
mod volume;

use std::ffi::OsString;
use std::path::PathBuf;

use aenv_api_types::units::seconds;
use clap::Subcommand;

pub(crate) use self::common::Pair;
use self::common::{IdleTime, idle_time, variable};
pub(crate) use self::project::{KeyCommand, Login, QuotaCommand, SecretCommand};
pub(crate) use self::sandbox::{Chosen, DEFAULT_TIMEOUT, Diff, Exec, Start, Timeout, Transfer};
pub(crate) use self::template::{Build, Pull, Recipe, SnapshotCommand, Startup, TemplateCommand};
pub(crate) use self::volume::{Mount, VolumeCommand};
use crate::credentials::DEFAULT_URL;

#[derive(Subcommand)]
pub enum Command {
    /// Check a server's address and key, and save them for later commands
    Auth {
        #[arg(long, env = "AENV_URL", default_value = DEFAULT_URL)]
        url: String,
        /// Read from standard input unless given; other users of the host can see a flag
        #[arg(long, env = "AENV_API_KEY", hide_env_values = true)]
        api_key: Option<String>,
    },
    /// Print the exports that point E2B's SDKs at the server
    Env,
    /// Run a command whose Docker clients get microVMs for containers, and exit with its status
    WithDocker {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Serve Docker's API on a socket of your own, until interrupted
    DockerSocket { path: PathBuf },
    /// Make a template of an image
    Pull(Pull),
    /// Give the server a login for this project's pulls from a registry, or list those that it has
    Login(Login),
    /// Delete this project's login for a registry
    Logout { registry: String },
    /// Make a template of a Dockerfile
    Build(Build),
    /// List, delete and make templates
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Start a sandbox and open a shell in it, which ends the sandbox when it exits
    Start(Start),
    /// Open a shell in a sandbox, resuming it if it is paused; it outlasts the shell
    #[command(visible_alias = "connect")]
    Cn {
        sandbox: String,
        /// Run as this user, or user:group [default: the image's]
        #[arg(long, short)]
        user: Option<String>,
        /// Open it in this service [default: the main one]
        #[arg(long, short, value_name = "NAME")]
        service: Option<String>,
        #[command(flatten)]
        timeout: Timeout,
    },
    /// Run a program in a sandbox, with no shell between, and exit with its status
    Exec(Exec),
    /// Kill the program that was started with this key
    Cancel { sandbox: String, key: String },
    /// Show an image's or a directory's files in a sandbox, which reads them on demand
    Mount {
        sandbox: String,
        #[arg(value_name = "IMAGE-OR-DIRECTORY:/PATH")]
        source: String,
    },
    /// Copy a file or a directory into a sandbox, with its modes and links
    Upload(Transfer),
    /// Copy a file or a directory out of a sandbox, with its modes and links
    Download(Transfer),
    /// Show what has happened to a sandbox, and the commands it has run
    Logs {
        sandbox: String,
        /// Keep printing until the sandbox ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Print a sandbox's commands, events and usage, also after it has ended; for a job, as JSON Lines
    Record(Chosen),
    /// Set the time that a sandbox has left
    Timeout {
        sandbox: String,
        /// Such as 90, 15m or 24h
        #[arg(value_parser = seconds)]
        time: u32,
    },
    /// Set how long a sandbox must be idle before it sleeps; any call wakes it
    Idle {
        sandbox: String,
        /// Such as 30 or 5m, or `off`; without it, tell whether the sandbox sleeps, or why not
        #[arg(value_parser = idle_time)]
        time: Option<IdleTime>,
    },
    /// List sandboxes
    #[command(visible_alias = "list")]
    Ls {
        /// Also those that have ended, each with the reason
        #[arg(long, short)]
        all: bool,
        /// Only those with this metadata
        #[arg(long, short, visible_alias = "selector", value_name = "KEY=VALUE", value_parser = variable)]
        metadata: Vec<Pair>,
    },
    /// Store a sandbox's memory and disk, and stop its VM
    Pause {
        #[command(flatten)]
        chosen: Chosen,
        /// Store only its files, which ends its processes
        #[arg(long)]
        no_memory: bool,
    },
    /// Run a paused sandbox again
    Resume {
        #[command(flatten)]
        chosen: Chosen,
        /// Start from the disk alone, as after a power cut
        #[arg(long)]
        no_memory: bool,
        /// Let it run this long, such as 90, 15m or 24h [default: the time that it had left, else 1h]
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        timeout: Option<u32>,
    },
    /// Start copies of a sandbox as it is now, and print their IDs
    Fork {
        sandbox: String,
        #[arg(long, short = 'n', default_value_t = 1)]
        count: u32,
        #[command(flatten)]
        timeout: Timeout,
    },
    /// Keep a sandbox's state as a template
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Put a sandbox back to a snapshot, memory and disk, with the same ID and tokens
    Rollback { sandbox: String, snapshot: String },
    /// Show what sandboxes, forks and snapshots come from
    Tree {
        /// A sandbox or a snapshot, for its whole lineage, or a template [default: all that exist]
        of: Option<String>,
    },
    /// List the files that were added, changed and deleted
    Diff(Diff),
    /// Look after the store
    #[command(subcommand)]
    Store(StoreCommand),
    /// Make and fill the volumes that sandboxes share
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// Keep the keys that sandboxes use and never see
    #[command(subcommand)]
    Secret(SecretCommand),
    /// Make, list and revoke projects' keys
    #[command(subcommand)]
    Key(KeyCommand),
    /// Limit what a project may have
    #[command(subcommand)]
    Quota(QuotaCommand),
    /// List and drain a cluster's nodes
    #[command(subcommand)]
    Node(NodeCommand),
    /// Move a sandbox to another node, with its memory
    Move {
        sandbox: String,
        /// Its ID or name
        node: String,
    },
    /// End sandboxes, running or paused
    #[command(visible_aliases = ["rm", "kill"])]
    Delete {
        #[arg(required_unless_present = "selector")]
        sandboxes: Vec<String>,
        /// Every sandbox and unnamed snapshot that has this metadata; repeat it to narrow the choice
        #[arg(long, short = 'l', conflicts_with = "sandboxes", value_name = "KEY=VALUE", value_parser = variable)]
        selector: Vec<Pair>,
    },
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// List the nodes, and how full they are
    #[command(visible_alias = "ls")]
    List,
    /// Move a node's sandboxes away, and give it no more until it restarts
    Drain {
        /// Its ID or name, or `self` for the node that answers
        node: String,
    },
    /// Give a drained node sandboxes again
    Undrain { node: String },
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Show what is cached, and what waits to be uploaded
    Status,
    /// Delete what nothing needs
    Gc {
        /// Keep what was needed this recently; less is safe only while no server that uses the store is busy
        #[arg(long, value_name = "TIME", value_parser = seconds, default_value = "1h")]
        grace: u32,
    },
    /// Check that every template and sandbox has all its parts
    Check {
        /// Read every byte, and not only the indexes
        #[arg(long)]
        deep: bool,
    },
    /// Add to the catalog the templates, snapshots and paused sandboxes of servers that do not run
    Reindex,
    /// After a reindex, stop keeping data for the servers that it adopted from, because they are lost for good
    Forget,
}
