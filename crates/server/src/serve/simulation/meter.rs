//! Who has used the host's CPUs.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};

const TICKS_PER_SECOND: f64 = 100.0;

/// In cores.
#[derive(Clone, Copy, Default)]
pub(super) struct Cpu {
    pub(super) database: f64,
    pub(super) pooler: f64,
    /// The nodes, their storage daemon and the clients.
    pub(super) nodes: f64,
}

pub(super) struct Meter {
    began: Instant,
    before: Cpu,
}

impl Meter {
    pub(super) fn start() -> Result<Self> {
        Ok(Self { began: Instant::now(), before: seconds_so_far()? })
    }

    /// Returns the seconds since the start, and the mean use over them.
    pub(super) fn read(&self) -> Result<(f64, Cpu)> {
        let seconds = self.began.elapsed().as_secs_f64();
        let now = seconds_so_far()?;
        let cores = |of: fn(Cpu) -> f64| (of(now) - of(self.before)) / seconds;
        Ok((
            seconds,
            Cpu {
                database: cores(|it| it.database),
                pooler: cores(|it| it.pooler),
                nodes: cores(|it| it.nodes),
            },
        ))
    }
}

/// Goes by the names of processes, so the host must run no other PostgreSQL that is busy.
fn seconds_so_far() -> Result<Cpu> {
    let mut sum = Cpu::default();
    let processes = std::fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
    let is_numbered = |path: &PathBuf| path.to_string_lossy().ends_with(|it: char| it.is_ascii_digit());
    for (name, seconds) in processes.filter(is_numbered).filter_map(|process| time_of(&process).ok()) {
        match name.as_str() {
            "postgres" => sum.database += seconds,
            "pgbouncer" => sum.pooler += seconds,
            "aenv" => sum.nodes += seconds,
            _ => {}
        }
    }
    Ok(sum)
}

/// A process's name and CPU time, with that of its children that have ended.
fn time_of(process: &Path) -> Result<(String, f64)> {
    let stat = std::fs::read_to_string(process.join("stat"))?;
    let (name, fields) =
        stat.split_once('(').and_then(|(_, rest)| rest.rsplit_once(')')).context("no name")?;
    let ticks: f64 = fields.split_whitespace().skip(11).take(4).flat_map(str::parse::<f64>).sum();
    Ok((name.into(), ticks / TICKS_PER_SECOND))
}
