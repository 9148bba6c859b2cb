//! A SIMULATION of a large cluster in one process.
//!
//! Each node has the real API, `control`, sandboxes' tasks and background work, its own connections to PostgreSQL, and its
//! own port, on which the others forward requests to it. Only its VMs are fake. All share one storage daemon, which
//! uploads their GC roots and manifests.

mod load;
mod machines;
mod meter;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_api::Settings;
use aenv_catalog::{Catalog, Location, PostgresUrl};
use aenv_cluster::{Address, Cluster, Profile, key_hash};
use aenv_control::Control;
use aenv_machine::Locks;
use aenv_sandbox::Sandboxes;
use aenv_template::Logins;
use anyhow::Result;
use axum::Router;
use axum::middleware::map_response;
use axum::response::Response;
use clap::Args;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use self::machines::FakeMachines;
use super::prepare::Prepared;
use super::worker::{open_node, prepare_control, start_duties};
use crate::config::ServeFlags;
use crate::home::Home;
use crate::listener::{LIMITS, Serving};

/// The server's default.
const LEASE: std::time::Duration = std::time::Duration::from_secs(30);

#[derive(Args)]
pub struct Flags {
    /// The empty database that the nodes connect to
    url: String,
    /// PostgreSQL's data directory, which has its socket
    #[arg(long)]
    postgres: PathBuf,
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    /// How many paused sandboxes the catalog has at the start
    #[arg(long, default_value_t = 1_000_000)]
    sandboxes: u32,
    /// How long each kind of load lasts
    #[arg(long, default_value_t = 60)]
    seconds: u64,
}

struct Node {
    control: Arc<Control>,
    cluster: Arc<Cluster>,
    catalog: Catalog,
    routes: Router,
    _work: (JoinSet<()>, AbortOnDropHandle<()>),
}

pub(crate) fn run(home: &Home, flags: &Flags) -> Result<()> {
    let _claim = home.claim()?;
    aenv_host::raise_file_limit()?;
    let runtime = super::runtime()?;
    let outcome = runtime.block_on(async {
        let mut shared = Prepared::open(home, ServeFlags::default(), None).await?;
        let outcome = simulate(home, &mut shared, flags).await;
        shared.machines.close().await.and(outcome)
    });
    runtime.shutdown_background();
    outcome
}

async fn simulate(home: &Home, shared: &mut Prepared, flags: &Flags) -> Result<()> {
    println!("SIMULATED: {} nodes with fake VMs, on a real PostgreSQL", flags.nodes);
    let url: PostgresUrl = flags.url.parse()?;
    let mut nodes = Vec::new();
    for number in 0..flags.nodes {
        nodes.push(Node::start(&Home::new(&home.root().join(format!("node{number}")))?, shared, &url).await?);
    }
    // The first nodes would otherwise take minutes to learn of the last.
    for node in &nodes {
        node.cluster.read_peers().await?;
    }
    load::run(nodes.into(), flags).await
}

impl Node {
    async fn start(home: &Home, shared: &mut Prepared, url: &PostgresUrl) -> Result<Self> {
        std::fs::create_dir_all(home.run(""))?;
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let profile = Profile {
            name: "simulated".into(),
            version: shared.info.version.clone(),
            address: Address { authority: socket.local_addr()?.to_string(), certificate: None },
            platform: shared.machines.platform().clone(),
            lease: LEASE,
            key_hash: key_hash(&shared.key),
        };
        let machines = Arc::new(FakeMachines::new(shared.store.clone()));
        let catalog = Catalog::open(&Location::Postgres(url.clone()), aenv_types::NodeId::random()).await?;
        let measured = machines.clone();
        let cluster = Cluster::join(catalog.clone(), profile, move || measured.load()).await?;

        shared.logins = Logins::new(catalog.clone(), shared.config.storage.registries.clone());
        shared.cluster = Some(cluster.clone());
        shared.catalog = catalog.clone();
        let locks = Locks::open(&home.run("locks"))?;
        let control = Arc::new(prepare_control(home, shared, |config| {
            Sandboxes::with_provider(config, machines, locks)
        })?());
        let settings = Settings {
            domain: "localhost".into(),
            info: shared.info.clone(),
            request_rate: shared.config.request_rate,
        };
        let routes = aenv_api::router(control.clone(), settings);

        let mut duties = start_duties(&control, &shared.config, false);
        duties.spawn(Serving::default().serve(
            socket,
            None,
            routes.clone().layer(map_response(close)),
            LIMITS,
        ));
        let heartbeats = open_node(cluster.clone(), &control, shared.logins.clone(), &mut duties).await;
        Ok(Self { control, cluster, catalog, routes, _work: (duties, heartbeats) })
    }
}

/// One process cannot keep a connection between every two nodes.
async fn close(response: Response) -> ([(&'static str, &'static str); 1], Response) {
    ([("connection", "close")], response)
}
