//! Where the time of one operation went.

use std::time::{Duration, Instant};

/// Phases follow each other with no gap, so they add up to the whole. A phase that recurs is summed.
pub struct PhaseTimer {
    phases: Vec<(&'static str, Duration)>,
    last_end: Instant,
}

impl PhaseTimer {
    pub fn start() -> Self {
        Self { phases: Vec::new(), last_end: Instant::now() }
    }

    /// The time since the last phase ended was that of `phase`.
    pub fn end(&mut self, phase: &'static str) {
        let start = std::mem::replace(&mut self.last_end, Instant::now());
        self.add(phase, self.last_end - start);
    }

    pub fn phases(&self) -> &[(&'static str, Duration)] {
        &self.phases
    }

    pub fn total(&self) -> Duration {
        self.phases.iter().map(|(_, time)| *time).sum()
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::start())
    }

    /// Adds the phases of work that another task has done since the last phase ended. The rest of that time was
    /// spent waiting for that task.
    pub fn include(&mut self, other: Self) {
        self.last_end += other.total();
        self.end("queue");
        other.phases.into_iter().for_each(|(phase, time)| self.add(phase, time));
    }

    fn add(&mut self, phase: &'static str, time: Duration) {
        match self.phases.iter_mut().find(|(name, _)| *name == phase) {
            Some((_, sum)) => *sum += time,
            None => self.phases.push((phase, time)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn phases_add_up_to_the_whole_even_across_tasks() {
        let mut timer = PhaseTimer::start();
        let start = timer.last_end;
        timer.end("store");
        let mut other = PhaseTimer::start();
        ["vmm", "store"].into_iter().for_each(|phase| other.end(phase));
        timer.include(other);
        assert_eq!(
            timer.phases().iter().map(|(name, _)| *name).collect::<Vec<_>>(),
            ["store", "queue", "vmm"]
        );
        assert_eq!(timer.total(), timer.last_end - start);
    }
}
