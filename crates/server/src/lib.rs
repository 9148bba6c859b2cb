//! The commands that run on a server's host.

mod bench;
mod cluster;
mod config;
mod home;
mod host;
mod listener;
mod log;
mod migrate;
mod serve;
mod tls;
mod unread;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aenv_client::block_on;
use anyhow::Result;
use clap::{Args, Subcommand};

use crate::bench::BenchFlags;
use crate::config::{LogFormat, ServeFlags};
use crate::home::Home;
use crate::migrate::MigrateFlags;

#[derive(Subcommand)]
pub enum Command {
    /// Fetch the guest kernel and a VMM into $AENV_ASSETS (default HOME/assets)
    Setup(SetupFlags),
    /// Show what this host has, what is missing, and how to mend it
    Doctor,
    /// Run the server
    Serve {
        #[command(flatten)]
        flags: Box<ServeFlags>,
        /// Only read the settings and the certificate, and fail if they have a mistake
        #[arg(long)]
        check: bool,
        /// Serve as a worker of the supervisor that has this process ID
        #[arg(long, hide = true)]
        worker: Option<i32>,
    },
    /// Copy a stopped single node's catalog and store into a cluster
    Migrate(MigrateFlags),
    /// Measure a server's speed and memory, beside the bare VMM's
    Bench(BenchFlags),
    /// Simulate a large cluster in this process
    #[cfg(feature = "simulation")]
    Simulate(serve::simulation::Flags),
    #[command(hide = true)]
    VolumeServer {
        #[arg(env = "AENV_VOLUME_SETTINGS", hide_env_values = true)]
        settings: String,
    },
    #[command(hide = true)]
    VolumeKeeper,
    #[command(hide = true)]
    EgressServer,
}

#[derive(Args)]
pub struct SetupFlags {
    /// Use this guest kernel (bzImage or vmlinux, Linux 6.8 or later) in place of the distribution's
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// That kernel's lib/modules/RELEASE, unless it has its drivers built in
    #[arg(long, value_name = "DIR", requires = "kernel")]
    modules: Option<PathBuf>,
}

/// Runs a command. `bench` prints a table even into a pipe, so it needs to know whether JSON was asked for.
pub fn run(home: &Path, command: Command, as_table: bool, asked_for_json: bool) -> Result<ExitCode> {
    // `serve` starts the log itself, once it has read the format from its settings.
    let home = Home::new(home)?;
    match command {
        Command::Serve { .. } => {}
        #[cfg(feature = "simulation")]
        Command::Simulate(_) => {}
        _ => log::start(LogFormat::Text),
    }
    match command {
        Command::Doctor => {
            host::reexec_with_service_variables(&home)?;
            return block_on(host::doctor(&home, as_table));
        }
        Command::Bench(flags) => return block_on(bench::bench(&home, flags, asked_for_json)),
        Command::Setup(flags) => block_on(host::setup(&home, flags))?,
        Command::Serve { flags, check: true, .. } => block_on(serve::check(&home, *flags))?,
        Command::Serve { flags, worker: None, .. } => return serve::supervise(&home, *flags),
        Command::Serve { flags, worker: Some(supervisor), .. } => {
            return serve::work(&home, *flags, supervisor);
        }
        #[cfg(feature = "simulation")]
        Command::Simulate(flags) => serve::simulation::run(&home, &flags)?,
        Command::Migrate(flags) => block_on(migrate::migrate(&home, flags))?,
        Command::VolumeServer { settings } => serve::volume_server(&home, &settings)?,
        Command::EgressServer => aenv_egress::serve(&home.run("egress"))?,
        Command::VolumeKeeper => aenv_storaged::hold_connection(&home.run("volumes"))?,
    }
    Ok(ExitCode::SUCCESS)
}
