//! Samples of CPU, memory and disk use. The guest keeps them, so an unwatched sandbox costs the server nothing.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_guest_protocol::control::Usage;

use crate::journal::Journal;
use crate::reclaim::Sweeper;
use crate::{lock, since_epoch};

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour's.
const MAX_SAMPLES: usize = 720;

#[derive(Clone)]
pub(crate) struct Meter {
    state: Arc<Mutex<State>>,
    journal: Journal,
}

#[derive(Default)]
struct State {
    samples: VecDeque<Usage>,
    /// At the latest sample.
    ticks: Ticks,
    memory_kills: u64,
}

#[derive(Clone, Copy, Default)]
struct Ticks {
    idle: u64,
    total: u64,
}

impl Meter {
    pub(crate) fn new(journal: Journal) -> Self {
        Self { state: Arc::default(), journal }
    }

    /// Needs the sandbox's root.
    pub(crate) async fn run(self) {
        lock(&self.state).ticks = ticks();
        let mut sweeper = Sweeper::default();
        loop {
            tokio::time::sleep(INTERVAL).await;
            let memory = read("/proc/meminfo");
            // Here, because a timer of its own would wake an idle guest once more.
            if let Err(error) = sweeper.adjust(&memory) {
                self.journal.warn(&format!("cold page cache may stay in memory: {error}"));
            }
            self.report_memory_kills();
            let (now, mut state) = (ticks(), lock(&self.state));
            if state.samples.len() == MAX_SAMPLES {
                state.samples.pop_front();
            }
            let before = std::mem::replace(&mut state.ticks, now);
            state.samples.push_back(sample(before, now, &memory));
        }
    }

    /// With one more, taken now.
    pub(crate) fn samples(&self) -> Vec<Usage> {
        let state = lock(&self.state);
        state.samples.iter().copied().chain([sample(state.ticks, ticks(), &read("/proc/meminfo"))]).collect()
    }

    /// To the process's owner such a kill looks like any other.
    pub(crate) fn report_memory_kills(&self) {
        let total = field(&read("/proc/vmstat"), "oom_kill");
        let new = total.saturating_sub(std::mem::replace(&mut lock(&self.state).memory_kills, total));
        if new > 0 {
            self.journal.warn(&format!("out of memory: the kernel killed {new} of the sandbox's processes"));
        }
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
        memory_cached: bytes("Cached:"),
        memory_total: bytes("MemTotal:"),
        disk_used: disk_total.saturating_sub(disk_free),
        disk_total,
    }
}

fn ticks() -> Ticks {
    // User, nice, system, idle, iowait, irq, softirq and steal. The rest are counted in these.
    let times: Vec<u64> =
        read("/proc/stat").split_whitespace().skip(1).take(8).flat_map(str::parse).collect();
    Ticks { idle: times.iter().skip(3).take(2).sum(), total: times.iter().sum() }
}

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The number after the word `name`.
pub(crate) fn field(text: &str, name: &str) -> u64 {
    text.split_whitespace()
        .skip_while(|word| *word != name)
        .nth(1)
        .and_then(|number| number.parse().ok())
        .unwrap_or(0)
}
