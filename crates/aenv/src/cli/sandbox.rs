//! The flags of the commands that start and use sandboxes.

use clap::Args;

use super::{Size, variable};
use crate::units::seconds;

#[derive(Args)]
pub(crate) struct Start {
    /// A template or a snapshot, or with --cold an image
    #[arg(default_value = "base", required_if_eq("cold", "true"))]
    pub(crate) template: String,
    /// Pull the image first, as `aenv pull` does
    #[arg(long)]
    pub(crate) cold: bool,
    /// Leave the sandbox running and print only its ID
    #[arg(long, short)]
    pub(crate) detach: bool,
    /// Set a variable in the sandbox
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
    pub(crate) env: Vec<(String, String)>,
    #[command(flatten)]
    pub(crate) timeout: Timeout,
    #[command(flatten)]
    pub(crate) size: Size,
}

#[derive(Args)]
pub(crate) struct Transfer {
    /// Start relative paths from this user's home, and give it what is uploaded [default: the image's]
    #[arg(long, short)]
    pub(crate) user: Option<String>,
    pub(crate) sandbox: String,
    pub(crate) source: String,
    /// The copy's path, or a directory to put it in
    #[arg(default_value = ".")]
    pub(crate) destination: String,
}

#[derive(Args, Default)]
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
    /// Pass standard input on even if it is a terminal
    #[arg(long, short)]
    pub(crate) interactive: bool,
    /// Leave standard input unread, as a shell's loop may need
    #[arg(long, short, conflicts_with = "interactive")]
    pub(crate) no_stdin: bool,
    /// Give the program a terminal
    #[arg(long, short)]
    pub(crate) tty: bool,
    pub(crate) sandbox: String,
    #[arg(required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<String>,
}

#[derive(Args, Clone, Copy)]
pub(crate) struct Timeout {
    /// Let the sandbox run this long, such as 90, 15m or 24h [default: 1h, and while a shell is open]
    #[arg(long = "timeout", value_name = "TIME", value_parser = seconds)]
    pub(crate) given: Option<u32>,
}

impl Timeout {
    pub(crate) fn seconds(self) -> u32 {
        self.given.unwrap_or(3600)
    }
}
