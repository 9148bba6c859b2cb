//! What a build that is only a client has in place of the server's commands.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum Command {
    #[command(hide = true, disable_help_flag = true, aliases = ["setup", "doctor", "migrate", "bench"])]
    Serve {
        #[arg(allow_hyphen_values = true)]
        _arguments: Vec<String>,
    },
}

pub(crate) fn run(
    _home: &Path,
    _command: Command,
    _as_table: bool,
    _asked_for_json: bool,
) -> Result<ExitCode> {
    bail!("this build is only a client: run that command on an x86-64 Linux host, with the whole of aenv")
}
