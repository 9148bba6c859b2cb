//! `aenv bench`: how quickly a server starts and captures sandboxes, and how much memory they take.
//!
//! It uses only the public API. Each time is taken in turn with the floor's, so a busy host slows both alike.

mod client;
mod floor;
mod images;
mod report;
mod scenarios;

use anyhow::Result;

pub use crate::client::Client;
pub use crate::floor::Floor;
pub use crate::report::Report;
use crate::scenarios::Bench;

/// `say` is told what is being measured. Nothing that this makes is left on the server, unless it is killed.
pub async fn run(
    client: &Client,
    floor: Option<&Floor>,
    rounds: usize,
    say: &dyn Fn(&str),
) -> Result<Report> {
    let mut report = Report::new(client.info().await?, floor.is_some(), rounds);
    let measuring = async { Bench::prepare(client, floor, rounds, say).await?.measure().await };
    let rows = tokio::select! {
        rows = measuring => rows,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    let cleaned = client.clean_up().await;
    report.rows = rows?;
    cleaned.map(|()| report)
}
