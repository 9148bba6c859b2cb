//! The flags of the commands that start and use sandboxes.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;

use aenv_api_types::units::{mebibytes, seconds};
use aenv_guest_protocol::service;
use clap::Args;

use super::common::{Pair, Size, variable};

/// In seconds.
pub(crate) const DEFAULT_TIMEOUT: u32 = 3600;

#[derive(Args)]
pub struct Start {
    /// A template, a snapshot, or an image with its tag; with --cold any image
    #[arg(default_value = "base", required_if_eq("cold", "true"))]
    pub(crate) template: String,
    /// Pull the image first, as `aenv pull` does
    #[arg(long)]
    pub(crate) cold: bool,
    /// Run a Compose file's services in the sandbox, and wait until they are healthy
    #[arg(long, value_name = "FILE", conflicts_with_all = ["template", "cold"])]
    pub(crate) compose: Option<PathBuf>,
    /// The main service, which gets commands and files [default: `main` or `default`, else the first]
    #[arg(long, short, value_name = "NAME", requires = "compose")]
    pub(crate) service: Option<String>,
    /// Leave the sandbox running and print only its ID
    #[arg(long, short)]
    pub(crate) detach: bool,
    /// Set a variable in the sandbox
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
    pub(crate) env: Vec<Pair>,
    /// Give it metadata, which a selector can match
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = variable)]
    pub(crate) metadata: Vec<Pair>,
    /// Add an image's or a directory's files over the template's, or at a path
    #[arg(long, value_name = "IMAGE-OR-DIRECTORY[:/PATH]")]
    pub(crate) layer: Vec<String>,
    /// Mount a volume, read-only with `:ro`
    #[arg(long, value_name = "NAME:/PATH[:ro]", value_parser = super::Mount::parse, conflicts_with = "compose")]
    pub(crate) volume: Vec<super::Mount>,
    /// Copy the files that this snapshot has changed into the clean template, and nothing else of it
    #[arg(long, value_name = "SNAPSHOT", conflicts_with = "compose")]
    pub(crate) changes: Option<String>,
    /// Take only the changes at or within these paths [default: all]
    #[arg(long, value_name = "GLOB", requires = "changes")]
    pub(crate) include: Vec<String>,
    /// Leave out the changes at or within these paths
    #[arg(long, value_name = "GLOB", requires = "changes")]
    pub(crate) exclude: Vec<String>,
    /// Let it sleep when it has had no call and no work for this long; the next call wakes it
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    pub(crate) idle: Option<u32>,
    #[command(flatten)]
    pub(crate) timeout: Timeout,
    #[command(flatten)]
    pub(crate) size: Size,
}

#[derive(Args)]
pub struct Transfer {
    /// Start relative paths from this user's home, and give it what is uploaded [default: the image's]
    #[arg(long, short)]
    pub(crate) user: Option<String>,
    /// Use this service's files [default: the main one's]
    #[arg(long, short, value_name = "NAME")]
    pub(crate) service: Option<String>,
    pub(crate) sandbox: String,
    pub(crate) source: String,
    /// The copy's path, or a directory to put it in
    #[arg(default_value = ".")]
    pub(crate) destination: String,
}

#[derive(Args, Default)]
pub struct Exec {
    /// Run as this user, or user:group [default: the image's]
    #[arg(long, short)]
    pub(crate) user: Option<String>,
    /// Run in this service [default: the main one]
    #[arg(long, short, value_name = "NAME")]
    pub(crate) service: Option<String>,
    /// Run in this directory [default: the image's, else home]
    #[arg(long, short = 'w', value_name = "DIR")]
    pub(crate) cwd: Option<String>,
    /// Set a variable
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
    pub(crate) env: Vec<Pair>,
    /// Pass standard input on even if it is a terminal
    #[arg(long, short)]
    pub(crate) interactive: bool,
    /// Leave standard input unread, as a shell's loop may need
    #[arg(long, short, conflicts_with = "interactive")]
    pub(crate) no_stdin: bool,
    /// Give the program a terminal
    #[arg(long, short)]
    pub(crate) tty: bool,
    /// Run it only once under this key, with no input; a repeat gives its output and status again
    #[arg(long, short, conflicts_with_all = ["interactive", "tty"])]
    pub(crate) key: Option<String>,
    /// Skip this many bytes of its two outputs together
    #[arg(long, requires = "key", value_name = "BYTES")]
    pub(crate) offset: Option<u64>,
    #[command(flatten)]
    pub(crate) limits: Limits,
    pub(crate) sandbox: String,
    #[arg(required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<String>,
}

/// A program that has any of these gets no input, like one with a key.
#[derive(Args, Default, PartialEq)]
#[group(conflicts_with_all = ["interactive", "tty"])]
pub(crate) struct Limits {
    /// Kill it after this long
    #[arg(long, value_name = "TIME", value_parser = positive_seconds)]
    pub(crate) timeout: Option<NonZeroU32>,
    /// Kill it if it needs more memory
    #[arg(long, value_name = "MIB", value_parser = positive_mebibytes)]
    pub(crate) max_memory: Option<NonZeroU32>,
    /// Kill it once it has used this much CPU time
    #[arg(long, value_name = "TIME", value_parser = positive_seconds)]
    pub(crate) max_cpu: Option<NonZeroU32>,
    /// Kill it if it prints more
    #[arg(long, value_name = "BYTES")]
    pub(crate) max_output: Option<NonZeroU64>,
}

fn positive_mebibytes(text: &str) -> Result<NonZeroU32, &'static str> {
    NonZeroU32::new(mebibytes(text)?).ok_or("ask for 1 MiB or more")
}

fn positive_seconds(text: &str) -> Result<NonZeroU32, &'static str> {
    NonZeroU32::new(seconds(text)?).ok_or("ask for a second or more")
}

impl Exec {
    /// The variables for the command. One of them chooses the service.
    pub(crate) fn variables(&self) -> impl Iterator<Item = Pair> {
        self.env.iter().cloned().chain(self.service.clone().map(|name| (service::VARIABLE.into(), name)))
    }
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Chosen {
    pub(crate) sandbox: Option<String>,
    /// Every sandbox that has this metadata; repeat it to narrow the choice
    #[arg(long, short = 'l', value_name = "KEY=VALUE", value_parser = variable)]
    pub(crate) selector: Vec<Pair>,
}

#[derive(Args)]
pub struct Diff {
    /// Alone, it is compared with what its sandbox was created from
    pub(crate) snapshot: String,
    pub(crate) later_snapshot: Option<String>,
    /// Only this file or directory
    #[arg(long)]
    pub(crate) path: Option<String>,
    /// For a snapshot of a paused sandbox: run a copy, with no network, until it has written its files out
    #[arg(long)]
    pub(crate) run_copy: bool,
    /// Print the contents, as `git apply` takes them in the directory --path
    #[arg(long)]
    pub(crate) patch: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Timeout {
    /// Let the sandbox run this long, such as 90, 15m or 24h [default: 1h, and while a shell is open]
    #[arg(long = "timeout", value_name = "TIME", value_parser = seconds)]
    pub(crate) given: Option<u32>,
}

impl Timeout {
    pub(crate) fn seconds(self) -> u32 {
        self.given.unwrap_or(DEFAULT_TIMEOUT)
    }
}
