//! The scenarios that are measured.

use std::time::Duration;

use aenv_types::{Id, random_hex};
use anyhow::Result;
use futures_util::future::try_join_all;

use crate::client::{Client, Timed};
use crate::floor::Floor;
use crate::report::Row;

const START_LIMIT: f64 = 50.0;
const CAPTURE_LIMIT: f64 = 100.0;
const FORKS: usize = 16;
const LAYERS: usize = 10;
const FILES: usize = 100;
/// Long enough for a guest's timers to have run.
const IDLE_TIME: Duration = Duration::from_secs(6);

pub(crate) struct Bench<'a> {
    client: &'a Client,
    floor: Option<&'a Floor>,
    rounds: usize,
    hot: String,
}

#[derive(Default)]
struct Cycles {
    floor: Vec<f64>,
    create: Vec<Timed>,
    pause: Vec<Timed>,
    resume: Vec<Timed>,
    snapshot: Vec<Timed>,
}

impl<'a> Bench<'a> {
    pub(crate) async fn prepare(client: &'a Client, floor: Option<&'a Floor>, rounds: usize) -> Result<Self> {
        announce("making a template hot");
        let hot = import(client).await?;
        for _ in 0..6 {
            let (_, sandbox) = client.create(&hot).await?;
            client.settle(true).await?;
            client.kill(sandbox).await?;
        }
        Ok(Self { client, floor, rounds, hot })
    }

    pub(crate) async fn measure(&self) -> Result<Vec<Row>> {
        announce("create, pause, resume and snapshot");
        let Cycles { floor, create, pause, resume, snapshot } = self.cycles(true).await?;
        let ours = |timed: &Timed| timed.sum(&["total"]) - timed.sum(&["vmm", "guest"]);
        let ours = |samples: &[Timed]| samples.iter().map(ours).collect::<Vec<_>>();
        let mut rows = vec![
            Row::timed("create, hot template", &create, &floor).limited_to(START_LIMIT),
            Row::new("create, outside VMM and guest", "ms", &ours(&create), &floor),
            Row::timed("resume", &resume, &floor).limited_to(START_LIMIT),
            Row::new("resume, outside VMM and guest", "ms", &ours(&resume), &floor),
            Row::timed("pause", &pause, &floor).limited_to(CAPTURE_LIMIT),
            Row::timed("snapshot", &snapshot, &floor).limited_to(CAPTURE_LIMIT),
        ];
        announce("first starts");
        rows.push(self.first_starts().await?);
        announce("a long lineage");
        rows.extend(self.lineage().await?);
        announce("forks");
        rows.extend(self.forks().await?);
        announce("create and resume with no spares");
        let Cycles { floor, create, resume, .. } = self.cycles(false).await?;
        rows.push(Row::timed("create, no spares", &create, &floor));
        rows.push(Row::timed("resume, no spares", &resume, &floor));
        Ok(rows)
    }

    async fn cycles(&self, with_pool: bool) -> Result<Cycles> {
        let client = self.client;
        let mut cycles = Cycles::default();
        for _ in 0..self.rounds {
            client.settle(with_pool).await?;
            cycles.floor.extend(self.floor().await?);
            client.settle(with_pool).await?;
            let (timed, sandbox) = client.create(&self.hot).await?;
            cycles.create.push(timed);
            client.settle(with_pool).await?;
            cycles.pause.push(client.pause(&sandbox).await?);
            client.settle(with_pool).await?;
            cycles.resume.push(client.resume(&sandbox).await?);
            client.settle(with_pool).await?;
            cycles.snapshot.push(client.snapshot(&sandbox).await?);
            client.kill(sandbox).await?;
        }
        Ok(cycles)
    }

    async fn first_starts(&self) -> Result<Row> {
        let (mut starts, mut floor) = (Vec::new(), Vec::new());
        for _ in 0..self.rounds.div_ceil(4) {
            let template = import(self.client).await?;
            self.client.settle(true).await?;
            floor.extend(self.floor().await?);
            let (timed, sandbox) = self.client.create(&template).await?;
            starts.push(timed);
            self.client.kill(sandbox).await?;
        }
        Ok(Row::timed("first start of 10 new layers", &starts, &floor))
    }

    /// Pauses and snapshots one sandbox many times, and compares the last tenth of the rounds with the first.
    async fn lineage(&self) -> Result<[Row; 2]> {
        let client = self.client;
        let mut snapshots = Vec::new();
        let mut resumes = Vec::new();
        let (_, sandbox) = client.create(&self.hot).await?;
        let generations = 5 * self.rounds;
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
        Ok([row("snapshot, late in a lineage", &snapshots), row("resume, late in a lineage", &resumes)])
    }

    async fn forks(&self) -> Result<[Row; 3]> {
        let client = self.client;
        let mib = |bytes: u64| bytes as f64 / f64::from(1 << 20);
        let (mut forks, mut floors, mut memory, mut bare) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut snapshots = Vec::new();
        for _ in 0..self.rounds.div_ceil(4) {
            if let Some(floor) = self.floor {
                let (time, running) = floor.restore(FORKS).await?;
                tokio::time::sleep(IDLE_TIME).await;
                floors.push(time);
                bare.push(mib(running.private_bytes()));
                running.end().await;
            }
            let ((_, source), (_, twin)) = (client.create(&self.hot).await?, client.create(&self.hot).await?);
            tokio::time::sleep(IDLE_TIME).await;
            snapshots.push(client.snapshot(&twin).await?);
            client.kill(twin).await?;
            client.settle(true).await?;
            let before = client.node().await?;
            let (timed, children) = client.fork(&source, FORKS).await?;
            tokio::time::sleep(IDLE_TIME).await;
            let [before, after] =
                [before, client.node().await?].map(|node| node.private_bytes + node.server_bytes);
            memory.push(mib(after.saturating_sub(before)) / FORKS as f64);
            forks.push(timed);
            try_join_all(children.into_iter().chain([source]).map(|sandbox| client.kill(sandbox))).await?;
            client.settle(true).await?;
        }
        let stops = |samples: &[Timed]| -> Vec<_> {
            samples.iter().map(|timed| timed.sum(&["vmm", "volumes", "guest"])).collect()
        };
        Ok([
            Row::timed("fork 16", &forks, &floors),
            Row::new("a fork's source stands still", "ms", &stops(&forks), &stops(&snapshots))
                .compared_with("a snapshot's"),
            Row::new("private memory of an idle fork", "MiB", &memory, &bare),
        ])
    }

    async fn floor(&self) -> Result<Option<f64>> {
        let Some(floor) = self.floor else { return Ok(None) };
        let (time, running) = floor.restore(1).await?;
        running.end().await;
        Ok(Some(time))
    }
}

/// Imports an image that no server has seen. It holds only random data, since the agent needs nothing from an image.
async fn import(client: &Client) -> Result<String> {
    let layers = (0..LAYERS).map(|_| layer()).collect::<Result<_>>()?;
    client.import(&format!("bench-{}", Id::random()), layers).await
}

fn layer() -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    let directory = Id::random();
    for number in 0..FILES {
        let mut header = tar::Header::new_gnu();
        let content = random_hex(2048);
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        tar.append_data(&mut header, format!("usr/share/{directory}/{number}"), content.as_bytes())?;
    }
    Ok(tar.into_inner()?)
}

fn announce(scenario: &str) {
    eprintln!("Measuring: {scenario}");
}
