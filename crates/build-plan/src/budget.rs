//! The bound on the time and memory that making a plan takes.
//!
//! A short build can describe a huge plan: a variable may be used many times, and each command carries the whole
//! environment. So a planner charges all text that it copies to one budget.

use std::cell::Cell;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::plan::{Action, Source, Step};

const MAX_BYTES: usize = 32 << 20;
/// What a string takes in memory besides its text.
const STRING_OVERHEAD: usize = 48;

#[derive(Default)]
pub struct Budget {
    spent: Cell<usize>,
}

impl Budget {
    pub fn charge(&self, bytes: usize) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        ensure!(
            self.spent.get() <= MAX_BYTES,
            "with its variables filled in, the build is over the limit of 32 MiB: keep large values in files"
        );
        Ok(())
    }

    pub fn charge_strings<'a>(&self, strings: impl IntoIterator<Item = &'a String>) -> Result<()> {
        strings.into_iter().try_for_each(|string| self.charge(string.len() + STRING_OVERHEAD))
    }

    pub fn charge_variables(&self, variables: &BTreeMap<String, String>) -> Result<()> {
        self.charge_strings(variables.keys().chain(variables.values()))
    }

    pub fn charge_step(&self, step: &Step) -> Result<()> {
        self.charge(size_of::<Step>())?;
        self.charge_strings([&step.place, &step.title])?;
        for source in step.action.sources() {
            match source {
                Source::Upload { select, .. } => self.charge_strings(select)?,
                Source::Files { patterns, filter, .. } => {
                    self.charge_strings(patterns.iter().chain(&filter.exclude))?
                }
            }
        }
        match &step.action {
            Action::Run(run) => {
                self.charge_variables(&run.env)?;
                self.charge_strings(run.mounts.iter().map(|mount| &mount.path))?;
                self.charge_strings(run.fallback.iter().flatten())?;
                self.charge_strings(run.argv.iter().chain(&run.user).chain(&run.working_dir))
            }
            Action::Copy { target, .. } => self.charge_strings(target.owner.iter().chain([&target.path])),
            Action::MakeDirectory { path, owner } => self.charge_strings(owner.iter().chain([path])),
            Action::AddUser { name } => self.charge_strings([name]),
            Action::AddDefaultUser => Ok(()),
        }
    }
}
