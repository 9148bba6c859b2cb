//! A SIMULATION of a large cluster. Placement, heartbeats and the catalog are the real code, on a real PostgreSQL.
//! A VM is only a number, and a request gets from node to node by a function call.
//!
//!     scripts/bench cluster [NODES [SANDBOXES]]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, Demand, Location};
use aenv_cluster::{Address, Cluster, Need, Profile};
use aenv_store::Store;
use aenv_template::Templates;
use aenv_types::{
    Id, Image, ImageLayer, LayerId, Load, NodeId, OnTimeout, Platform, Project, RecentLayers, Sandbox,
    SandboxId, Settings, Shape, State, Template, random_hex,
};
use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};

const NODE_BYTES: u64 = 256 << 30;
const VM_BYTES: u64 = 32 << 20;
const TEMPLATES: usize = 100;
const CLIENTS: usize = 32;
/// The server's own.
const LEASE: Duration = Duration::from_secs(30);
const EXPIRE_EVERY: Duration = Duration::from_secs(2);
const RECONCILE_EVERY: Duration = Duration::from_secs(60);

struct Node {
    catalog: Catalog,
    cluster: Arc<Cluster>,
    templates: Templates,
    store: Store,
    host: Arc<Mutex<Host>>,
}

#[derive(Default)]
struct Host {
    vms: usize,
    layers: RecentLayers,
}

impl Node {
    /// With connections of its own.
    async fn join(location: &Location, store: &Store) -> Result<Self> {
        let (catalog, host) =
            (Catalog::open(location, NodeId::random()).await?, Arc::<Mutex<Host>>::default());
        let profile = Profile {
            name: "simulated".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            address: Address { authority: "127.0.0.1:1".into(), certificate: None },
            platform: Platform {
                vmm: "simulated".into(),
                cpu: "simulated".into(),
                features: Default::default(),
            },
            lease: LEASE,
            key_hash: Id::random(),
        };
        let measured = host.clone();
        let load = move || {
            let Host { vms, layers } = &*measured.lock().expect("no holder panics");
            let free_bytes = NODE_BYTES.saturating_sub(*vms as u64 * VM_BYTES);
            Load { vms: *vms, free_bytes, layers: layers.sketch(), is_draining: false }
        };
        let cluster = Cluster::join(catalog.clone(), profile, load).await?;
        cluster.open().await?;
        tokio::spawn(cluster.clone().keep_beating());
        let templates = Templates::new(catalog.clone(), store.clone(), None);
        Ok(Self { catalog, cluster, templates, store: store.clone(), host })
    }

    /// What a server asks the catalog when nobody calls it. `phase` is between 0 and 1.
    fn keep_house(&self, phase: f64) {
        let (catalog, same) = (self.catalog.clone(), self.catalog.clone());
        every(EXPIRE_EVERY, phase, move || {
            let catalog = catalog.clone();
            async move {
                catalog.due_sandboxes(Timestamp::now()).await?;
                Ok(catalog.forget_terminations(Timestamp::now()).await?)
            }
        });
        let templates = self.templates.clone();
        every(RECONCILE_EVERY, phase, move || {
            let (catalog, templates) = (same.clone(), templates.clone());
            async move {
                catalog.own_sandboxes().await?;
                Ok(templates.reconcile().await?)
            }
        });
    }

    /// The part of the node that a client calls.
    async fn place(&self, template: &str) -> Result<(NodeId, Template)> {
        let template = self.templates.of(&Project::default()).find_usable(template).await?;
        let need = Need::of(&self.store.manifest(&template.snapshot)?);
        Ok((self.cluster.place(&need).context("no node would have it")?, template))
    }

    /// The part of the node that is chosen.
    async fn create(&self, template: Template) -> Result<()> {
        let (project, id, now) = (Project::default(), SandboxId::random(), Timestamp::now());
        let catalog = self.catalog.of(&project);
        let reservation = catalog.reserve(&id, Demand::NewSandbox(template.shape)).await?;
        ensure!(reservation.is_ok(), "there is no quota to pass");
        {
            let mut host = self.host.lock().expect("no holder panics");
            host.vms += 1;
            host.layers.add(&self.store.manifest(&template.snapshot)?);
        }
        let settings = Settings {
            has_containers: false,
            removed_services: Vec::new(),
            service_env: Default::default(),
            volumes: Vec::new(),
            size: None,
            template: template.id,
            template_name: template.names.into_iter().next(),
            template_family: None,
            shape: template.shape,
            metadata: [("job".into(), random_hex(8))].into(),
            env: Default::default(),
            on_timeout: OnTimeout::Kill,
            auto_resume: None,
            retention: None,
            ingress: Default::default(),
            egress: Default::default(),
            idle: None,
            descent: None,
        };
        let sandbox = Sandbox {
            id: id.clone(),
            project,
            snapshot: template.snapshot,
            state: State::Running { deadline: now + SignedDuration::from_hours(24) },
            access_token: random_hex(32),
            started_at: now,
            settings,
            traffic_token: None,
            history: vec![(now, "created".into())],
            captures: Default::default(),
            fault: None,
            fallbacks: Vec::new(),
            rolled_back: None,
            sleep: None,
            usage: Default::default(),
            has_open_commands: false,
            was_stuck: false,
            resumed_at: None,
            node: None,
        };
        Ok(self.catalog.add_with_root(&self.store, &sandbox).await?)
    }
}

fn every<F: Future<Output = Result<()>> + Send>(
    interval: Duration,
    phase: f64,
    work: impl Fn() -> F + Send + 'static,
) {
    tokio::spawn(async move {
        tokio::time::sleep(interval.mul_f64(phase)).await;
        loop {
            work().await.unwrap_or_else(|error| eprintln!("a chore failed: {error}"));
            tokio::time::sleep(interval).await;
        }
    });
}

/// All have one layer in common. The first is used for half of the creates.
async fn add_templates(node: &Node) -> Result<()> {
    let (common, project) = (LayerId::random(), Project::default());
    for number in 0..TEMPLATES {
        let layers = [common.clone(), LayerId::random()].map(|id| ImageLayer {
            kind: aenv_types::LayerKind::default(),
            id,
            size: 1,
            registry_image: None,
            added: None,
        });
        let image = Image { layers: layers.into(), ..Image::default() };
        let name = aenv_template::parse_name(&format!("task{number}"))?;
        let template = node.templates.of(&project).add_image(name, image, Shape::default()).await?;
        node.catalog.of(&project).note_template_stored(&template.id).await?;
    }
    Ok(())
}

/// Each client waits for its create, and calls the nodes in turn. Returns each create's time.
async fn create_many(nodes: &Arc<Vec<Node>>, count: usize) -> Result<Vec<Duration>> {
    let next = Arc::new(AtomicUsize::new(0));
    let client = |_| {
        let (nodes, next) = (nodes.clone(), next.clone());
        tokio::spawn(async move {
            let mut times = Vec::new();
            while let number = next.fetch_add(1, Relaxed)
                && number < count
            {
                let (began, round) = (Instant::now(), number + number / nodes.len());
                let template = format!("task{}", if round % 2 == 0 { 0 } else { round / 2 % TEMPLATES });
                let (chosen, template) = nodes[number % nodes.len()].place(&template).await?;
                let chosen =
                    nodes.iter().find(|node| *node.cluster.id() == chosen).context("no such node")?;
                chosen.create(template).await?;
                times.push(began.elapsed());
            }
            anyhow::Ok(times)
        })
    };
    let clients = stream::iter(0..CLIENTS).map(client).buffer_unordered(CLIENTS);
    clients.map(|times| times?).try_concat().await
}

/// The whole machine's, so PostgreSQL's too.
fn busy_seconds() -> Result<f64> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(7).flat_map(str::parse).collect();
    Ok((ticks.iter().sum::<f64>() - ticks[3] - ticks[4]) / 100.0)
}

#[tokio::main]
async fn main() -> Result<()> {
    let server = std::env::var("AENV_TEST_POSTGRES").context("run this through scripts/bench")?;
    let (location, mut arguments) =
        (Location::Postgres(format!("{server}/postgres").parse()?), std::env::args().skip(1));
    let mut number = |default| arguments.next().map_or(Ok(default), |text| text.parse::<usize>());
    let (node_count, sandbox_count) = (number(200)?, number(200_000)?);
    // The disks of many nodes are not one disk.
    let directory = tempfile::tempdir_in("/dev/shm")?;
    let store =
        Store::open(&directory.path().join("store").to_string_lossy(), &directory.path().join("staging"))?;

    println!("SIMULATED: {node_count} nodes with no VMs and no network, on a real PostgreSQL");
    let mut nodes = Vec::new();
    for number in 0..node_count {
        nodes.push(Node::join(&location, &store).await?);
        nodes[number].keep_house(number as f64 / node_count as f64);
    }
    add_templates(&nodes[0]).await?;
    let nodes = Arc::new(nodes);
    tokio::time::sleep(LEASE / 5).await;

    for tenth in 1..=10 {
        let (began, busy) = (Instant::now(), busy_seconds()?);
        let mut times = create_many(&nodes, sandbox_count / 10).await?;
        times.sort();
        println!(
            "up to {:>7} sandboxes: {:>5.0} creates a second, p50 {:>5.1?}, p99 {:>5.1?}, {:.2} cores",
            sandbox_count / 10 * tenth,
            times.len() as f64 / began.elapsed().as_secs_f64(),
            times[times.len() / 2],
            times[times.len() * 99 / 100],
            (busy_seconds()? - busy) / began.elapsed().as_secs_f64(),
        );
    }

    let busy = busy_seconds()?;
    tokio::time::sleep(LEASE).await;
    println!("with no creates: {:.2} cores", (busy_seconds()? - busy) / LEASE.as_secs_f64());

    let mut loads = Vec::new();
    for node in nodes.iter() {
        loads.push(node.catalog.own_sandboxes().await?.len());
    }
    loads.sort();
    let (total, least, most) = (loads.iter().sum::<usize>(), loads[0], loads[node_count - 1]);
    let even = total as f64 / node_count as f64;
    let furthest = (most as f64 - even).max(even - least as f64) / even;
    println!(
        "the catalog has {total}, and each node {least} to {most}: within {:.1}% of even",
        100.0 * furthest
    );
    Ok(())
}
