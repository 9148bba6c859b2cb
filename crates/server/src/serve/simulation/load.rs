//! The clients of a simulated cluster. They have a project's key, and send each request to a random node.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_catalog::Quota;
use aenv_sync::lock;
use aenv_types::{Image, ImageLayer, LayerId, LayerKind, Project, Shape};
use anyhow::{Context, Result, ensure};
use axum::body::Body;
use axum::http::{Method, Request};
use futures_util::future::try_join_all;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::meter::{Cpu, Meter};
use super::{Flags, Node};

const CLIENTS: usize = 64;
/// Half of all sandboxes come from the first.
const TEMPLATES: usize = 100;
/// One sandbox in this many is paused and resumed before it is killed.
const PAUSE_ODDS: u32 = 5;
const TARGET_RATE: f64 = 2000.0;

#[derive(Clone)]
struct Client {
    nodes: Arc<[Node]>,
    key: String,
    running: Arc<Mutex<Vec<String>>>,
}

#[derive(Clone, Copy)]
enum Work {
    Creates,
    /// Each create is followed by the kill of a random sandbox, so their number stays the same.
    Rollouts,
}

pub(super) async fn run(nodes: Arc<[Node]>, flags: &Flags) -> Result<()> {
    let project = Project::try_from("training".to_owned())?;
    let control = &nodes[0].control;
    add_templates(&nodes[0], &project).await?;
    let (_, key) = control.keys.create("training", project.clone()).await?;
    let client = Client { nodes: nodes.clone(), key, running: Arc::default() };
    add_paused(&client, &flags.postgres, flags.sandboxes).await?;
    let quota =
        Quota { running: Some(1_000_000), sandboxes: Some(flags.sandboxes + 1_000_000), ..Quota::default() };
    control.set_quota(&project, quota).await?;
    // The first admission under a quota counts the project's sandboxes.
    client.create().await?;

    let time = Duration::from_secs(flags.seconds);
    let meter = Meter::start()?;
    sleep(time).await;
    let (_, idle) = meter.read()?;
    println!("with {} paused sandboxes and no requests: {}", flags.sandboxes, in_words(idle));
    for (work, name) in
        [(Work::Creates, "creates alone"), (Work::Rollouts, "creates with kills, pauses and resumes")]
    {
        let meter = Meter::start()?;
        let until = Instant::now() + time;
        let clients =
            try_join_all((0..CLIENTS).map(|_| tokio::spawn(client.clone().work(work, until)))).await?;
        let (seconds, cpu) = meter.read()?;
        let mut times = clients.into_iter().collect::<Result<Vec<_>>>()?.concat();
        times.sort();
        let rate = f64::from(u32::try_from(times.len())?) / seconds;
        let verdict = if rate < TARGET_RATE { "MISSES" } else { "meets" };
        println!("{name}: {rate:.0} creates a second, which {verdict} the target of {TARGET_RATE}");
        println!(
            "    a create takes p50 {:.0?}, p99 {:.0?}",
            times[times.len() / 2],
            times[times.len() * 99 / 100]
        );
        println!("    {}", in_words(cpu));
        let millis = |of: fn(Cpu) -> f64| 1000.0 * (of(cpu) - of(idle)) / rate;
        let [database, pooler, own] =
            [millis(|it| it.database), millis(|it| it.pooler), millis(|it| it.nodes)];
        println!(
            "    more CPU for each create: PostgreSQL {database:.2} ms, PgBouncer {pooler:.2} ms, nodes {own:.2} ms"
        );
    }

    let mut loads = Vec::from_iter(nodes.iter().map(|node| node.control.sandboxes.running_here().len()));
    loads.sort_unstable();
    let total: usize = loads.iter().sum();
    ensure!(total == lock(&client.running).len(), "some sandboxes have been lost, or have not ended");
    println!("{total} sandboxes run, on each node {} to {}", loads[0], loads[loads.len() - 1]);
    Ok(())
}

fn in_words(Cpu { database, pooler, nodes }: Cpu) -> String {
    format!("PostgreSQL uses {database:.2} cores, PgBouncer {pooler:.2}, and the nodes {nodes:.2}")
}

/// All have one layer in common.
async fn add_templates(node: &Node, project: &Project) -> Result<()> {
    let common = LayerId::random();
    let layer =
        |id| ImageLayer { kind: LayerKind::default(), id, size: 1, registry_image: None, added: None };
    let templates = node.control.templates.of(project);
    for number in 0..TEMPLATES {
        let image =
            Image { layers: vec![layer(common.clone()), layer(LayerId::random())], ..Image::default() };
        templates
            .add_image(aenv_template::parse_name(&format!("task{number}"))?, image, Shape::default())
            .await?;
    }
    while !node.catalog.staged_templates().await?.is_empty() {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Copies the row of one paused sandbox, because making a million through the API would take an hour.
async fn add_paused(client: &Client, postgres: &Path, count: u32) -> Result<()> {
    client.create().await?;
    let id = lock(&client.running).pop().context("no sandbox")?;
    client.call(Method::POST, &format!("/sandboxes/{id}/pause"), json!({})).await?;
    let copy = format!(
        "INSERT INTO sandboxes SELECT new, replace(record, id, new), expires_at, started_at - n, is_paused, project, vcpus, \
         memory_mib, NULL, access_token, new FROM sandboxes, \
         (SELECT n, substr(md5(n::text), 1, 24) AS new FROM generate_series(2, {count}) AS n ORDER BY new) AS copies"
    );
    let mut psql = tokio::process::Command::new("psql");
    psql.args(["--quiet", "--set=ON_ERROR_STOP=1", "--username=aenv", "--dbname=postgres", "--host"])
        .arg(postgres);
    for statement in [&copy, "VACUUM ANALYZE sandboxes", "CHECKPOINT"] {
        psql.args(["--command", statement]);
    }
    ensure!(psql.status().await?.success(), "psql has failed");
    Ok(())
}

impl Client {
    /// Returns the time of each create.
    async fn work(self, work: Work, until: Instant) -> Result<Vec<Duration>> {
        let mut times = Vec::new();
        while Instant::now() < until {
            let began = Instant::now();
            self.create().await?;
            times.push(began.elapsed());
            if let Work::Rollouts = work {
                self.end_one().await?;
            }
        }
        Ok(times)
    }

    async fn create(&self) -> Result<()> {
        let template = format!("task{}", if fastrand::bool() { 0 } else { fastrand::usize(..TEMPLATES) });
        let new = json!({"templateID": template, "timeout": 86_400, "metadata": {"job": "simulated"}});
        let created = self.call(Method::POST, "/v2/sandboxes", new).await?;
        lock(&self.running).push(created["sandboxID"].as_str().context("the reply has no ID")?.into());
        Ok(())
    }

    async fn end_one(&self) -> Result<()> {
        let id = {
            let mut running = lock(&self.running);
            let chosen = fastrand::usize(..running.len());
            running.swap_remove(chosen)
        };
        if fastrand::u32(..PAUSE_ODDS) == 0 {
            self.call(Method::POST, &format!("/sandboxes/{id}/pause"), json!({})).await?;
            self.call(Method::POST, &format!("/v2/sandboxes/{id}/connect"), json!({})).await?;
        }
        self.call(Method::DELETE, &format!("/sandboxes/{id}"), json!({})).await.map(drop)
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        let request = Request::builder().method(method).uri(path).header("x-api-key", &self.key);
        let node = TowerToHyperService::new(self.nodes[fastrand::usize(..self.nodes.len())].routes.clone());
        let (head, reply) = node.call(request.body(Body::from(body.to_string()))?).await?.into_parts();
        let reply = axum::body::to_bytes(reply, usize::MAX).await?;
        ensure!(head.status.is_success(), "{path}: {}", String::from_utf8_lossy(&reply));
        Ok(serde_json::from_slice(&reply).unwrap_or_default())
    }
}
