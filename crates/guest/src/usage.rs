//! Samples of CPU, memory and disk use. The guest keeps them, so an unwatched sandbox costs the server nothing.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_guest_protocol::control::Usage;
use aenv_sync::lock;

use crate::journal::Journal;
use crate::oom::OomKills;
use crate::os::{field, read_text, since_epoch};
use crate::reclaim::Reclaimer;

const INTERVAL: Duration = Duration::from_secs(5);
/// One hour of samples.
const MAX_SAMPLES: usize = 720;
/// The lines of `/proc/meminfo` that add up to the allocated memory. It cannot be worked out from the free memory,
/// because the balloon takes up to 128 MiB off the free lists while it reports them, and more when the host is short.
const ALLOCATED: [&str; 8] = [
    "Active(anon):",
    "Inactive(anon):",
    "Unevictable:",
    "Hugetlb:",
    "SUnreclaim:",
    "PageTables:",
    "VmallocUsed:",
    "Percpu:",
];

#[derive(Clone)]
pub(crate) struct Sampler {
    state: Arc<Mutex<State>>,
    journal: Journal,
    oom_kills: OomKills,
}

#[derive(Default)]
struct State {
    samples: VecDeque<Usage>,
    /// The CPU ticks at the latest sample.
    ticks: Ticks,
}

#[derive(Clone, Copy, Default)]
struct Ticks {
    idle: u64,
    total: u64,
}

impl Sampler {
    pub(crate) fn new(journal: Journal, oom_kills: OomKills) -> Self {
        Self { state: Arc::default(), journal, oom_kills }
    }

    /// Takes samples for ever. The sandbox's root must be mounted first.
    pub(crate) async fn run(self) {
        lock(&self.state).ticks = ticks();
        let mut reclaimer = Reclaimer::default();
        loop {
            tokio::time::sleep(INTERVAL).await;
            let memory = read_text("/proc/meminfo");
            let now = ticks();
            let usage = sample(std::mem::replace(&mut lock(&self.state).ticks, now), now, &memory);
            // Reclaim shares this timer, because a second one would wake an idle guest more often.
            if let Err(error) = reclaimer.adjust(&memory, usage.cpu_percent) {
                self.journal.warn(&format!("cold page cache may stay in memory: {error}"));
            }
            self.oom_kills.check();
            let mut state = lock(&self.state);
            if state.samples.len() == MAX_SAMPLES {
                state.samples.pop_front();
            }
            state.samples.push_back(usage);
        }
    }

    /// Returns the stored samples, followed by one that is taken now.
    pub(crate) fn samples(&self) -> Vec<Usage> {
        let state = lock(&self.state);
        let current = sample(state.ticks, ticks(), &read_text("/proc/meminfo"));
        state.samples.iter().copied().chain([current]).collect()
    }
}

fn sample(before: Ticks, now: Ticks, memory: &str) -> Usage {
    let (idle, total) = (now.idle.saturating_sub(before.idle), now.total.saturating_sub(before.total));
    let bytes = |name| field(memory, name) << 10;
    let disk = rustix::fs::statvfs("/")
        .map(|disk| [disk.f_blocks, disk.f_bfree].map(|blocks| blocks * disk.f_frsize));
    let [disk_total, disk_free] = disk.unwrap_or_default();
    Usage {
        at: since_epoch(),
        cpu_percent: 100.0 * total.saturating_sub(idle) as f32 / total.max(1) as f32,
        memory_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_allocated: Some(ALLOCATED.into_iter().map(bytes).sum()),
        memory_cached: bytes("Cached:"),
        memory_total: bytes("MemTotal:"),
        disk_used: disk_total.saturating_sub(disk_free),
        disk_total,
    }
}

fn ticks() -> Ticks {
    // User, nice, system, idle, iowait, irq, softirq and steal. The rest are counted in these.
    let times: Vec<u64> =
        read_text("/proc/stat").split_whitespace().skip(1).take(8).flat_map(str::parse).collect();
    Ticks { idle: times.iter().skip(3).take(2).sum(), total: times.iter().sum() }
}
