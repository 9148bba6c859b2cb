//! The figures, and what they were measured on.

use std::collections::BTreeMap;
use std::fmt;

use aenv_api_types::Info;
use serde::Serialize;

use crate::client::Timed;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub(crate) server: Info,
    /// Whether the floor could be measured, which needs root on the server's host.
    pub(crate) has_floor: bool,
    pub(crate) rounds: usize,
    pub(crate) rows: Vec<Row>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Row {
    name: String,
    unit: &'static str,
    p50: f64,
    max: f64,
    /// The median of the baseline.
    floor: Option<f64>,
    /// The baseline's name, unless it is the bare VMM.
    #[serde(skip_serializing_if = "Option::is_none")]
    compared_with: Option<&'static str>,
    /// The highest median that `--check` accepts.
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<f64>,
    /// The median of each phase that the server reports.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    phases: BTreeMap<String, f64>,
}

/// Uses the nearest rank.
fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> Option<f64> {
    let mut sorted: Vec<_> = samples.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}

impl Row {
    pub(crate) fn new(name: &str, unit: &'static str, samples: &[f64], floor: &[f64]) -> Self {
        let [p50, max] = [50, 100].map(|percent| percentile(samples.to_vec(), percent).unwrap_or(f64::NAN));
        let floor = percentile(floor.to_vec(), 50);
        Self {
            name: name.into(),
            unit,
            p50,
            max,
            floor,
            compared_with: None,
            limit: None,
            phases: BTreeMap::new(),
        }
    }

    pub(crate) fn timed(name: &str, samples: &[Timed], floor: &[f64]) -> Self {
        let median = |phase: &String| {
            Some((
                phase.clone(),
                percentile(samples.iter().map(|it| it.phases.get(phase).copied().unwrap_or_default()), 50)?,
            ))
        };
        let phases =
            samples.iter().take(1).flat_map(|first| first.phases.keys()).filter_map(median).collect();
        let totals: Vec<_> = samples.iter().map(|it| it.whole).collect();
        Self { phases, ..Self::new(name, "ms", &totals, floor) }
    }

    pub(crate) fn compared_with(self, other: &'static str) -> Self {
        Self { compared_with: Some(other), ..self }
    }

    pub(crate) fn limited_to(self, limit: f64) -> Self {
        Self { limit: Some(limit), ..self }
    }
}

impl Report {
    /// Describes the rows that are over their limits. Returns `None` under emulation, where the limits do not apply.
    pub fn misses(&self) -> Option<Vec<String>> {
        let miss = |row: &Row| {
            let limit = row.limit.filter(|limit| row.p50 > *limit)?;
            Some(format!("{} takes {:.1} ms, which is over {limit} ms", row.name, row.p50))
        };
        (!self.server.emulated).then(|| self.rows.iter().filter_map(miss).collect())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Info { version, vmm, emulated, disk_export, hardware } = &self.server;
        let how = if *emulated { "EMULATED: the times say nothing about real hardware" } else { "on KVM" };
        writeln!(out, "aenv {version} with {vmm} and {disk_export} disks, {how}\n{hardware}")?;
        writeln!(out, "{} rounds, with guests of 1 vCPU and 1 GiB\n", self.rounds)?;
        write!(out, "{:44}{:>9}{:>9}{:>9}{:>7}", "", "P50", "MAX", "FLOOR", "RATIO")?;
        for Row { name, unit, p50, max, floor, compared_with, .. } in &self.rows {
            write!(out, "\n{:44}{p50:9.1}{max:9.1}", format!("{name}, {unit}"))?;
            floor.iter().try_for_each(|floor| write!(out, "{floor:9.1}{:7.2}", p50 / floor))?;
            compared_with.iter().try_for_each(|other| write!(out, "  of {other}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples_and_never_flatter() {
        let samples = |count| (1..=count).rev().map(f64::from);
        assert_eq!([50, 99].map(|percent| percentile(samples(200), percent)), [Some(100.0), Some(198.0)]);
        assert_eq!([50, 99].map(|percent| percentile(samples(3), percent)), [Some(2.0), Some(3.0)]);
        assert_eq!(percentile([], 50), None);
    }

    #[test]
    fn only_hardware_is_held_to_the_limits() {
        let report = |emulated| Report {
            rows: [("resume", 50.5), ("create", 50.0)]
                .map(|(name, time)| Row::new(name, "ms", &[time], &[]).limited_to(50.0))
                .into(),
            server: Info { emulated, ..Info::default() },
            has_floor: false,
            rounds: 1,
        };
        assert_eq!(report(false).misses().unwrap(), ["resume takes 50.5 ms, which is over 50 ms"]);
        assert_eq!(report(true).misses(), None);
    }
}
