//! `aenv bench`. On the server's own host it also measures the floor: the same operations on the bare VMM.

use std::io::Write;
use std::process::ExitCode;

use aenv_api_types::Info;
use aenv_bench::{Client, Floor, Plan, Scenario};
use aenv_client::Credentials;
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::config::VmmChoice;
use crate::home::Home;
use crate::host::{Assets, choose_vmm, hardware};

#[derive(Args)]
pub struct BenchFlags {
    /// How often to take each of the quick measures
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=1000))]
    rounds: u16,
    /// Measure only these [default: all]
    #[arg(long, value_name = "SCENARIO", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// How many creates a burst has
    #[arg(long, default_value_t = 64, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=1000))]
    burst: u16,
    /// Print JSON, which also has each operation's phases
    #[arg(long)]
    json: bool,
    /// On KVM, fail if the median start or resume is over 50 ms, or pause or snapshot over 100 ms
    #[arg(long)]
    check: bool,
}

pub(crate) async fn bench(home: &Home, flags: BenchFlags, wants_json: bool) -> Result<ExitCode> {
    let Credentials { url, api_key } = Credentials::find(home.root())?;
    let client = Client::new(&url, api_key)?;
    let floor = floor(home, &client.info().await?).await;
    let floor = floor.inspect_err(|error| eprintln!("There will be no floor: {error:#}")).ok();
    let plan = Plan {
        scenarios: if flags.only.is_empty() { Scenario::value_variants().into() } else { flags.only },
        rounds: flags.rounds.into(),
        burst: flags.burst.into(),
    };
    let report = aenv_bench::run(&client, floor.as_ref(), &plan).await?;

    let text =
        if flags.json || wants_json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    match flags.check.then(|| report.misses()) {
        Some(Some(misses)) => ensure!(misses.is_empty(), "{}", misses.join("; ")),
        Some(None) => {
            eprintln!("The check is SKIPPED: its limits are for hardware, and this server emulates")
        }
        None => {}
    }
    Ok(ExitCode::SUCCESS)
}

async fn floor(home: &Home, server: &Info) -> Result<Floor> {
    const REMEDY: &str = "run this as root on the server's host, with its --home";
    ensure!(rustix::process::geteuid().is_root() && server.hardware == hardware(), REMEDY);
    let assets = Assets::of(home);
    let choice = VmmChoice::from_str(&server.vmm, true).ok().context(REMEDY)?;
    let vmm = choose_vmm(&assets, choice).await?.vmm;
    ensure!(vmm.is_emulated() == server.emulated, REMEDY);
    let directory = tempfile::tempdir()?;
    Floor::prepare(vmm, &assets.guest(directory.path().join("initramfs"), true)?, directory).await
}
