//! Commands and flags.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::config::{ExportChoice, ServeFlags};

/// Runs AI agents' code in microVMs, behind E2B's API.
#[derive(Parser)]
#[command(name = "aenv", version)]
pub(crate) struct Cli {
    /// The server's directory
    #[arg(long, global = true, env = "AENV_HOME", default_value = "/var/lib/aenv", value_name = "DIR")]
    pub(crate) home: PathBuf,
    /// How lists print [default: table on a terminal, else json]
    #[arg(long, short, global = true, ignore_case = true)]
    pub(crate) output: Option<Output>,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Output {
    Table,
    Json,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Fetch the guest kernel and a VMM into $AENV_ASSETS (default HOME/assets)
    Setup(SetupFlags),
    /// Show what this host has, what is missing, and how to mend it
    Doctor,
    /// Run the server
    Serve(ServeFlags),
    #[command(hide = true)]
    VolumeServer { store: PathBuf, disk_export: ExportChoice },
    #[command(flatten)]
    Client(ClientCommand),
}

#[derive(Args)]
pub(crate) struct SetupFlags {
    /// Use this guest kernel (bzImage or vmlinux, Linux 6.8 or later) in place of the distribution's
    #[arg(long, value_name = "FILE")]
    pub(crate) kernel: Option<PathBuf>,
    /// That kernel's lib/modules/RELEASE, unless it has its drivers built in
    #[arg(long, value_name = "DIR", requires = "kernel")]
    pub(crate) modules: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum ClientCommand {
    /// Check a server's address and key, and save them for later commands
    Auth {
        #[arg(long, env = "AENV_URL", default_value = "http://127.0.0.1:8080")]
        url: String,
        /// Read from standard input unless given
        #[arg(long, env = "AENV_API_KEY", hide_env_values = true)]
        api_key: Option<String>,
    },
    /// Print the exports that point E2B's SDKs at the server
    Env,
    /// Make a template of an image
    Pull {
        /// A registry reference, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE
        reference: String,
        /// The template's name [default: the image's]
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        size: Size,
    },
    /// List, delete and make templates
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Start a sandbox and open a shell in it, which ends the sandbox when it exits
    Start {
        #[arg(default_value = "base")]
        template: String,
        /// Leave the sandbox running and print only its ID
        #[arg(long, short)]
        detach: bool,
        /// Set a variable in the sandbox
        #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
        env: Vec<(String, String)>,
        #[command(flatten)]
        timeout: Timeout,
        #[command(flatten)]
        size: Size,
    },
    /// Run a program in a sandbox, with no shell between, and exit with its status
    Exec(Exec),
    /// List sandboxes
    #[command(visible_alias = "list")]
    Ls,
    /// Store a sandbox's memory and disk, and stop its VM
    Pause { sandbox: String },
    /// Run a paused sandbox again
    Resume {
        sandbox: String,
        /// Start from the disk alone, as after a power cut
        #[arg(long)]
        no_memory: bool,
        #[command(flatten)]
        timeout: Timeout,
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
    /// End sandboxes, running or paused
    #[command(visible_aliases = ["rm", "kill"])]
    Delete {
        #[arg(required = true)]
        sandboxes: Vec<String>,
    },
}

#[derive(Subcommand)]
pub(crate) enum TemplateCommand {
    /// List templates and snapshots
    #[command(visible_alias = "ls")]
    List,
    /// Delete a template; sandboxes made from it carry on
    Delete { template: String },
    /// Make `base`, the default template of E2B's SDKs, from this host's apt sources
    Base {
        /// Write the image to a file, for `aenv pull docker-archive:FILE`, and contact no server
        #[arg(long, value_name = "FILE")]
        save: Option<PathBuf>,
    },
}

#[derive(Subcommand)]
pub(crate) enum SnapshotCommand {
    /// Capture a sandbox, which runs on, and print the snapshot's ID
    Create {
        sandbox: String,
        #[arg(long)]
        name: Option<String>,
    },
    /// Delete a snapshot; sandboxes made from it carry on
    Delete { snapshot: String },
}

#[derive(Args)]
pub(crate) struct Exec {
    /// Run as this user, or user:group [default: the image's]
    #[arg(long, short)]
    pub(crate) user: Option<String>,
    /// Run in this directory [default: the image's, else home]
    #[arg(long, short = 'w', value_name = "DIR")]
    pub(crate) cwd: Option<String>,
    /// Set a variable
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
    pub(crate) env: Vec<(String, String)>,
    /// Pass standard input on
    #[arg(long, short)]
    pub(crate) interactive: bool,
    /// Give the program a terminal
    #[arg(long, short)]
    pub(crate) tty: bool,
    pub(crate) sandbox: String,
    #[arg(required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<String>,
}

#[derive(Args, Clone, Copy)]
pub(crate) struct Timeout {
    /// End the sandbox after this long
    #[arg(long = "timeout", default_value_t = 3600)]
    pub(crate) seconds: u32,
}

#[derive(Args, Clone, Copy, Default)]
pub(crate) struct Size {
    /// vCPUs [default: the template's, at first 1]
    #[arg(long, value_name = "COUNT")]
    pub(crate) cpu: Option<u32>,
    /// Memory [default: the template's, at first 1024]
    #[arg(long, value_name = "MIB")]
    pub(crate) memory: Option<u32>,
    /// Disk [default: the template's, at first 20480]
    #[arg(long, value_name = "MIB")]
    pub(crate) disk: Option<u32>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}
