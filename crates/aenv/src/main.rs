//! The `aenv` command.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use aenv_client::local::DEFAULT_HOME;
use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};

#[cfg(not(all(feature = "server", target_os = "linux", target_arch = "x86_64")))]
#[path = "no_server.rs"]
mod aenv_server;

/// Runs AI agents' code in microVMs, behind E2B's API.
#[derive(Parser)]
#[command(name = "aenv", version)]
struct Cli {
    /// The server's directory
    #[arg(long, global = true, env = "AENV_HOME", default_value = DEFAULT_HOME, value_name = "DIR")]
    home: PathBuf,
    /// How lists print [default: table on a terminal, else json]
    #[arg(long, short, global = true, ignore_case = true)]
    output: Option<Output>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Output {
    Table,
    Json,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Server(aenv_server::Command),
    #[command(flatten)]
    Client(Box<aenv_client::Command>),
    /// Print a script that completes commands and flags, as in `source <(aenv completion bash)`
    Completion {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(code) => code,
        Err(error) if aenv_client::is_broken_pipe(&error) => ExitCode::from(141),
        Err(error) => {
            eprintln!("aenv: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Cli { home, output, command }: Cli) -> Result<ExitCode> {
    let as_table = output.map_or(std::io::stdout().is_terminal(), |output| output == Output::Table);
    match command {
        Command::Server(command) => aenv_server::run(&home, command, as_table, output == Some(Output::Json)),
        Command::Client(command) => aenv_client::block_on(aenv_client::run(&home, *command, as_table)),
        Command::Completion { shell } => {
            // The generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "aenv", &mut script);
            std::io::stdout().write_all(&script)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_agree_with_each_other() {
        Cli::command().debug_assert();
    }
}
