//! What `/proc` says about the task's processes.

use std::path::Path;
use std::time::Duration;

use crate::os::{children, read_text};

pub(crate) const TICK: Duration = Duration::from_millis(10);

/// The `stat` file of a process or a thread.
#[derive(Debug, PartialEq)]
pub(crate) struct Stat {
    pub(crate) pid: u32,
    pub(crate) name: String,
    /// Whether it runs, is ready to, or waits for the disk.
    pub(crate) is_running: bool,
    pub(crate) parent: u32,
    pub(crate) session: u32,
    /// The CPU time of the process and of the children that it has reaped.
    pub(crate) cpu_ticks: u32,
    /// When it started, counted from the boot.
    pub(crate) start_ticks: u32,
}

impl Stat {
    /// Returns `None` if the process is gone.
    pub(crate) fn read(directory: &Path) -> Option<Self> {
        Self::parse(&read_text(directory.join("stat")))
    }

    fn parse(text: &str) -> Option<Self> {
        let (pid, rest) = text.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        let number = |index: usize| fields.get(index)?.parse().ok();
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.into(),
            is_running: matches!(fields[0], "R" | "D"),
            parent: number(1)?,
            session: number(3)?,
            cpu_ticks: (11..15).filter_map(number).fold(0, u32::saturating_add),
            start_ticks: number(19).unwrap_or(0),
        })
    }
}

/// All processes but the agent, in the order of their IDs.
pub(crate) fn processes() -> impl Iterator<Item = Stat> {
    let is_number = |name: &str| name.parse::<u32>().is_ok_and(|pid| pid != 1);
    let numbered = children("/proc")
        .filter(move |path| path.file_name().and_then(|it| it.to_str()).is_some_and(is_number));
    numbered.filter_map(|directory| Stat::read(&directory))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let stat = Stat::parse("7 (a) R (1) S 3 4 5 0 -1 0 0 0 0 0 1 2 3 4 20").unwrap();
        let name = "a) R (1".into();
        assert_eq!(
            stat,
            Stat { pid: 7, name, is_running: false, parent: 3, session: 5, cpu_ticks: 10, start_ticks: 0 }
        );
    }
}
