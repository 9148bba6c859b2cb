//! The scenarios that are measured. Every start is timed until a process has run in the guest.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;

use crate::client::{Client, Sandbox, Timed, since};
use crate::floor::Floor;
use crate::images::import;
use crate::report::Row;

const START_LIMIT: f64 = 50.0;
const CAPTURE_LIMIT: f64 = 100.0;
const FORKS: usize = 16;
const LAYERS: usize = 10;
const THROUGHPUT_CLIENTS: usize = 8;
const THROUGHPUT_TIME: Duration = Duration::from_secs(60);
/// Long enough for a guest's timers to have run.
const IDLE_TIME: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Scenario {
    /// Create, command, pause, resume and snapshot, one at a time
    Cycles,
    /// Pause, resume at once, and run a command
    Steps,
    /// Images that no sandbox has started from
    FirstStarts,
    /// One sandbox that is paused and snapshotted many times
    Lineage,
    Forks,
    /// Many creates at once
    Bursts,
    /// Creates for a minute
    Throughput,
    /// Create and resume with empty pools
    NoSpares,
}

pub struct Plan {
    pub scenarios: Vec<Scenario>,
    /// The slow scenarios take a quarter as many, and the lineage five times as many.
    pub rounds: usize,
    pub burst: usize,
}

pub(crate) struct Bench<'a> {
    client: &'a Client,
    floor: Option<&'a Floor>,
    plan: &'a Plan,
    hot: String,
}

#[derive(Default)]
struct Cycles {
    floor: Vec<f64>,
    floor_command: Vec<f64>,
    create: Vec<Timed>,
    command: Vec<f64>,
    pause: Vec<Timed>,
    resume: Vec<Timed>,
    snapshot: Vec<Timed>,
}

impl<'a> Bench<'a> {
    pub(crate) async fn prepare(
        client: &'a Client,
        floor: Option<&'a Floor>,
        plan: &'a Plan,
    ) -> Result<Self> {
        eprintln!("Making a template hot");
        let hot = import(client, LAYERS).await?;
        for _ in 0..6 {
            let (_, sandbox) = client.create(&hot).await?;
            client.settle(true).await?;
            client.kill(sandbox).await?;
        }
        Ok(Self { client, floor, plan, hot })
    }

    pub(crate) async fn measure(&self) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for scenario in &self.plan.scenarios {
            eprintln!("Measuring: {scenario:?}");
            rows.extend(match scenario {
                Scenario::Cycles => self.pooled_cycles().await?,
                Scenario::Steps => self.steps().await?,
                Scenario::FirstStarts => self.first_starts().await?,
                Scenario::Lineage => self.lineage().await?,
                Scenario::Forks => self.forks().await?,
                Scenario::Bursts => self.bursts().await?,
                Scenario::Throughput => self.throughput().await?,
                Scenario::NoSpares => self.unpooled_cycles().await?,
            });
        }
        Ok(rows)
    }

    async fn pooled_cycles(&self) -> Result<Vec<Row>> {
        let Cycles { floor, floor_command, create, command, pause, resume, snapshot } =
            self.cycles(true).await?;
        Ok(vec![
            Row::timed("create, from a pooled VM", &create, &floor).limited_to(START_LIMIT),
            Row::new("command", "ms", &command, &floor_command).compared_with("one in the floor's guest"),
            Row::timed("resume", &resume, &floor).limited_to(START_LIMIT),
            Row::timed("pause", &pause, &floor).limited_to(CAPTURE_LIMIT),
            Row::timed("snapshot", &snapshot, &floor).limited_to(CAPTURE_LIMIT),
        ])
    }

    async fn unpooled_cycles(&self) -> Result<Vec<Row>> {
        // Pools run empty because others of the template have just started, so its pages are in the host's cache.
        let (_, other) = self.client.create(&self.hot).await?;
        let Cycles { floor, create, resume, .. } = self.cycles(false).await?;
        self.client.kill(other).await?;
        Ok(vec![
            Row::timed("create, no spares", &create, &floor),
            Row::timed("resume, no spares", &resume, &floor),
        ])
    }

    async fn cycles(&self, with_pool: bool) -> Result<Cycles> {
        let client = self.client;
        let mut cycles = Cycles::default();
        for _ in 0..self.plan.rounds {
            client.settle(with_pool).await?;
            if let Some(floor) = self.floor {
                let (time, running) = floor.restore(1).await?;
                cycles.floor.push(time);
                cycles.floor_command.push(running.run().await?);
                running.end().await;
            }
            client.settle(with_pool).await?;
            let (timed, sandbox) = client.create(&self.hot).await?;
            cycles.create.push(timed);
            client.settle(with_pool).await?;
            cycles.command.push(client.run(&sandbox).await?);
            cycles.pause.push(client.pause(&sandbox).await?);
            client.settle(with_pool).await?;
            cycles.resume.push(client.resume(&sandbox).await?);
            client.settle(with_pool).await?;
            cycles.snapshot.push(client.snapshot(&sandbox).await?);
            client.kill(sandbox).await?;
        }
        Ok(cycles)
    }

    /// A server that keeps no VMs has no row for them.
    async fn steps(&self) -> Result<Vec<Row>> {
        let (mut steps, mut kept, mut floor) = (Vec::new(), Vec::new(), Vec::new());
        let (_, sandbox) = self.client.create(&self.hot).await?;
        for _ in 0..self.plan.rounds {
            self.client.settle(true).await?;
            floor.extend(self.floor(1).await?);
            let began = Instant::now();
            self.client.pause(&sandbox).await?;
            let resume = self.client.resume(&sandbox).await?;
            steps.push(since(began));
            kept.extend(Some(resume).filter(|resume| !resume.phases.contains_key("volumes")));
        }
        self.client.kill(sandbox).await?;
        let kept = (!kept.is_empty()).then(|| Row::timed("resume, VMM kept", &kept, &floor));
        Ok(kept.into_iter().chain([Row::new("step: pause, resume, command", "ms", &steps, &floor)]).collect())
    }

    async fn first_starts(&self) -> Result<Vec<Row>> {
        let (mut starts, mut floor) = (Vec::new(), Vec::new());
        for _ in 0..self.slow_rounds() {
            let template = import(self.client, LAYERS).await?;
            self.client.settle(true).await?;
            floor.extend(self.floor(1).await?);
            let (timed, sandbox) = self.client.create(&template).await?;
            starts.push(timed);
            self.client.kill(sandbox).await?;
        }
        Ok(vec![Row::timed("first start of 10 new layers", &starts, &floor)])
    }

    /// Compares the last tenth of the generations with the first.
    async fn lineage(&self) -> Result<Vec<Row>> {
        let client = self.client;
        let mut snapshots = Vec::new();
        let mut resumes = Vec::new();
        let (_, sandbox) = client.create(&self.hot).await?;
        let generations = 5 * self.plan.rounds;
        for _ in 0..generations {
            client.pause(&sandbox).await?;
            client.settle(true).await?;
            resumes.push(client.resume(&sandbox).await?);
            client.settle(true).await?;
            snapshots.push(client.snapshot(&sandbox).await?);
        }
        client.kill(sandbox).await?;
        let row = |name, samples: &[Timed]| {
            let first: Vec<_> = samples[..generations.div_ceil(10)].iter().map(|timed| timed.whole).collect();
            Row::timed(name, &samples[generations - first.len()..], &first)
                .compared_with("the first generations")
        };
        Ok(vec![row("snapshot, late in a lineage", &snapshots), row("resume, late in a lineage", &resumes)])
    }

    async fn forks(&self) -> Result<Vec<Row>> {
        let client = self.client;
        let mib = |bytes: u64| bytes as f64 / f64::from(1 << 20);
        let (mut forks, mut floors, mut memory, mut bare) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for _ in 0..self.slow_rounds() {
            if let Some(floor) = self.floor {
                let (time, running) = floor.restore(FORKS).await?;
                tokio::time::sleep(IDLE_TIME).await;
                floors.push(time);
                bare.push(mib(running.private_bytes()));
                running.end().await;
            }
            let (_, source) = client.create(&self.hot).await?;
            client.settle(true).await?;
            let before = client.node().await?;
            let (timed, children) = client.fork(&source, FORKS).await?;
            tokio::time::sleep(IDLE_TIME).await;
            let [before, after] =
                [before, client.node().await?].map(|node| node.private_bytes + node.server_bytes);
            memory.push(mib(after.saturating_sub(before)) / FORKS as f64);
            forks.push(timed);
            self.kill_all(children.into_iter().chain([source])).await?;
        }
        Ok(vec![
            Row::timed("fork 16", &forks, &floors).compared_with("16 at once"),
            Row::new("private memory of an idle fork", "MiB", &memory, &bare),
        ])
    }

    async fn bursts(&self) -> Result<Vec<Row>> {
        let count = self.plan.burst;
        let (mut alike, mut different, mut floors) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..self.slow_rounds() {
            let mut templates = Vec::new();
            for _ in 0..count {
                templates.push(import(self.client, 1).await?);
            }
            self.client.settle(true).await?;
            alike.push(self.burst(&vec![self.hot.clone(); count]).await?);
            floors.extend(self.floor(count).await?);
            different.push(self.burst(&templates).await?);
        }
        let row = |name: &str, times: &[f64]| {
            Row::new(&format!("burst of {count}, {name}"), "ms", times, &floors)
                .compared_with("as many at once")
        };
        Ok(vec![row("one image", &alike), row("different images", &different)])
    }

    /// Returns the time until the last has run its process.
    async fn burst(&self, templates: &[String]) -> Result<f64> {
        let began = Instant::now();
        let created = try_join_all(templates.iter().map(|template| self.client.create(template))).await?;
        let time = since(began);
        self.kill_all(created.into_iter().map(|(_, sandbox)| sandbox)).await.map(|()| time)
    }

    /// Each client creates a sandbox, runs a process in it, kills it, and begins again.
    async fn throughput(&self) -> Result<Vec<Row>> {
        let began = Instant::now();
        let work = async |_| {
            let mut count = 0;
            while began.elapsed() < THROUGHPUT_TIME {
                self.client.kill(self.client.create(&self.hot).await?.1).await?;
                count += 1;
            }
            anyhow::Ok(count)
        };
        let count: u32 = try_join_all((0..THROUGHPUT_CLIENTS).map(work)).await?.into_iter().sum();
        let rate = f64::from(count) / began.elapsed().as_secs_f64() * 60.0;
        Ok(vec![Row::new("create, command and kill", "a minute", &[rate], &[])])
    }

    async fn kill_all(&self, sandboxes: impl Iterator<Item = Sandbox>) -> Result<()> {
        try_join_all(sandboxes.map(|sandbox| self.client.kill(sandbox))).await?;
        self.client.settle(true).await
    }

    async fn floor(&self, count: usize) -> Result<Option<f64>> {
        let Some(floor) = self.floor else { return Ok(None) };
        let (time, running) = floor.restore(count).await?;
        running.end().await;
        Ok(Some(time))
    }

    fn slow_rounds(&self) -> usize {
        self.plan.rounds.div_ceil(4)
    }
}
