//! `aenv bench`: how quickly a server starts and captures sandboxes, and how much memory they take.
//!
//! It uses only the public API. Samples of the server and of the floor alternate, so a busy host slows both alike.

mod client;
mod floor;
mod images;
mod program;
mod report;
mod scenarios;

use anyhow::Result;

pub use crate::client::Client;
pub use crate::floor::Floor;
pub use crate::report::Report;
use crate::scenarios::Bench;
pub use crate::scenarios::{Plan, Scenario};

/// Names each scenario on standard error as it begins. Unless it is killed, a run leaves nothing on the server.
pub async fn run(client: &Client, floor: Option<&Floor>, plan: &Plan) -> Result<Report> {
    let server = client.info().await?;
    let measuring = async { Bench::prepare(client, floor, plan).await?.measure().await };
    let rows = tokio::select! {
        rows = measuring => rows,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    let cleaned = client.clean_up().await;
    let report = Report { server, has_floor: floor.is_some(), rounds: plan.rounds, rows: rows? };
    cleaned.map(|()| report)
}
