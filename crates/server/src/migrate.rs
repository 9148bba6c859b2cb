//! `aenv migrate`, which brings a single node's data into a cluster.

use aenv_catalog::{Catalog, Location};
use aenv_client::local::read_text;
use aenv_storaged::StorageClient;
use aenv_store::{Store, copy_missing};
use aenv_template::Logins;
use aenv_types::State;
use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::cluster::check_store;
use crate::config::{Config, ServeFlags};
use crate::home::Home;

#[derive(Args)]
pub struct MigrateFlags {
    /// The cluster's catalog
    #[arg(long, env = "AENV_CATALOG", value_name = "postgres://…", hide_env_values = true)]
    catalog: String,
    /// The cluster's store, which may be the one that the node has already
    #[arg(long, env = "AENV_STORE", value_name = "DIR|s3://BUCKET/PREFIX")]
    store: String,
}

/// This changes neither the home's own catalog nor its store, and can be run again after a failure.
pub(crate) async fn migrate(home: &Home, flags: MigrateFlags) -> Result<()> {
    const STOP: &str = "start `aenv serve`, and stop it with SIGTERM";
    ensure!(
        home.catalog_file().exists(),
        "{} has no catalog: give the single node's --home",
        home.root().display()
    );
    let _claim = home.claim()?;
    ensure!(!StorageClient::live_in(&home.run("volumes")).await?, "sandboxes may still run: {STOP}");
    let mut storage = Config::load(home, ServeFlags::default())?.storage;
    if let Ok(last_used) = read_text(&home.run("store")) {
        storage.store = last_used;
    }
    let single = Catalog::open(&Location::File(home.catalog_file()), home.id()?).await?;
    let own = Store::open(&storage.store, &home.staging())?;
    let runs =
        single.own_sandboxes().await?.iter().any(|sandbox| matches!(sandbox.state, State::Running { .. }));
    ensure!(!runs && own.waiting()? == 0, "the server has not stored everything: {STOP}");

    let cluster = Catalog::open(&Location::Postgres(flags.catalog.parse()?), home.id()?).await?;
    if cluster.has_merged(&single).await? {
        eprintln!("This node's data was moved there before, and is not copied again.");
        return Ok(());
    }
    let shared = Store::open(&flags.store, &home.staging())?;
    check_store(&cluster, &shared).await?;
    tokio::task::block_in_place(|| copy_missing(&own, &shared)).context("cannot copy the store")?;
    Logins::new(cluster.clone(), storage.registries).share_all().await?;
    cluster.merge(&single).await?;
    eprintln!(
        "The cluster has all of this node's data. To join it, start `aenv serve` with the same --catalog and --store."
    );
    Ok(())
}
