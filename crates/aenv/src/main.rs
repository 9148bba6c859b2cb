//! The `aenv` command.

mod bench;
mod cli;
mod client;
mod cluster;
mod config;
mod home;
mod host;
mod listener;
mod log;
mod serve;
mod tls;

use std::io::{ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::cli::{Cli, Command};
use crate::config::LogFormat;
use crate::home::Home;

fn main() -> ExitCode {
    let cli = Cli::parse();
    // The server's settings say how its log is to look.
    if !matches!(cli.command, Command::Serve(_)) {
        log::start(LogFormat::Text);
    }
    match run(cli) {
        Ok(code) => code,
        // As in `aenv ls | head -1`.
        Err(error) if is_broken_pipe(&error) => ExitCode::from(141),
        Err(error) => {
            eprintln!("aenv: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

fn run(cli: Cli) -> Result<ExitCode> {
    let home = Home::new(&cli.home)?;
    let as_table = cli.output.map_or(std::io::stdout().is_terminal(), |output| output == cli::Output::Table);
    let succeeded = |()| ExitCode::SUCCESS;
    match cli.command {
        Command::VolumeServer { settings } => serve::volume_server(&home, &settings).map(succeeded),
        Command::VolumeKeeper => Ok(aenv_volume::keep(&home.run("volumes")).map(succeeded)?),
        Command::Serve(flags) => block_on(serve::serve(home, *flags)).map(succeeded),
        Command::Migrate(flags) => block_on(cluster::migrate(&home, flags)).map(succeeded),
        Command::Setup(flags) => block_on(host::setup(&home, flags)).map(succeeded),
        Command::Doctor => block_on(host::doctor(&home, as_table)),
        Command::Bench(flags) => block_on(bench::bench(&home, flags, cli.output == Some(cli::Output::Json))),
        Command::Completion { shell } => {
            // The generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "aenv", &mut script);
            Ok(std::io::stdout().write_all(&script).map(succeeded)?)
        }
        Command::Client(command) => block_on(client::run(&home, command, as_table)),
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    // A read of standard input cannot be cancelled, and must not delay the exit.
    runtime.shutdown_background();
    outcome
}
