//! One build: turns a plan into a chain of [`Work`].

use std::collections::BTreeSet;

use aenv_build_plan::{Action, Base, Launch, Plan, Source, Stage, Step};
use aenv_catalog::Build;
use aenv_guest_protocol::build::{Chore, Copy};
use aenv_template::ProjectTemplates;
use aenv_types::{Added, Id, Image, NetworkRules, Shape, Snapshot};
use anyhow::{Context, Result};

use crate::steps::Steps;
use crate::work::{Files, Work};
use crate::{BASE, Error, FINALIZE, Log};

const MAX_STEPS: usize = 1000;

/// Refuses what could only fail once it was under way.
pub fn check_plan(plan: &Plan) -> crate::Result<()> {
    let count: usize = plan.stages.iter().map(|stage| stage.steps.len()).sum();
    let refers_ahead = |(index, stage): (usize, &Stage)| {
        let sources = stage.steps.iter().filter_map(|step| match &step.action {
            Action::Copy { source: Source::Files { base, .. }, .. } => Some(base),
            _ => None,
        });
        sources.chain([&stage.base]).any(|base| matches!(base, Base::Stage(other) if *other >= index))
    };
    let fault = if plan.stages.is_empty() {
        "the plan has no stage: give it one".into()
    } else if count.max(plan.stages.len()) > MAX_STEPS {
        format!("the build is over the limit of {MAX_STEPS} steps: join some, or build in two parts")
    } else if let Some(index) = plan.stages.iter().enumerate().position(refers_ahead) {
        format!("stage {index} uses itself or a later stage: put that one first")
    } else if let Err(error) = plan.check_commands() {
        format!("{error:#}")
    } else {
        return Ok(());
    };
    Err(Error::Invalid(fault))
}

/// The keys of the uploads that its steps copy from.
pub(crate) fn uploads_of(plan: &Plan) -> BTreeSet<Id> {
    let key = |step: &Step| match &step.action {
        Action::Copy { source: Source::Upload { key, .. }, .. } => Some(key.clone()),
        _ => None,
    };
    plan.stages.iter().flat_map(|stage| &stage.steps).filter_map(key).collect()
}

pub(crate) struct Job<'a> {
    pub(crate) build: &'a Build,
    pub(crate) steps: &'a Steps,
    pub(crate) templates: &'a ProjectTemplates,
    pub(crate) log: &'a Log,
    pub(crate) force: bool,
}

impl Job<'_> {
    /// A template has the secrets of the snapshot that it is built on, so it has that one's network rules too.
    pub(crate) async fn inherited_rules(&self, plan: &Plan) -> Result<Option<Box<NetworkRules>>> {
        check_plan(plan)?;
        let mut stage = plan.stages.last();
        while let Some(Stage { base: Base::Stage(index), .. }) = stage {
            stage = plan.stages.get(*index);
        }
        match stage {
            Some(Stage { base: Base::Template(name), .. }) => Ok(self.templates.find(name).await?.network),
            _ => Ok(None),
        }
    }

    pub(crate) async fn run(&self, plan: Plan) -> Result<Snapshot> {
        check_plan(&plan)?;
        let mut built = Vec::new();
        for Stage { base, steps } in plan.stages {
            self.log.enter(BASE);
            let mut snapshot = self.open(base, &built).await?;
            if snapshot.shape.disk_mib < self.build.shape.disk_mib {
                let (work, mib) =
                    (Work::Grow { disk_mib: self.build.shape.disk_mib }, self.build.shape.disk_mib);
                snapshot = self.take(&format!("grow the disk to {mib} MiB"), snapshot, work, false).await?;
            }
            for Step { place, title, action, force } in steps {
                self.log.enter(&place);
                let work = self.work_for(action, &built).await?;
                snapshot = self.take(&title, snapshot, work, force).await?;
            }
            built.push(snapshot);
        }

        self.log.enter(FINALIZE);
        let mut snapshot = built.pop().context("the plan has no stage")?;
        if let Some(mib) = self.build.free_disk_mib.filter(|mib| *mib > 0) {
            let title = format!("keep {mib} MiB of the disk free");
            snapshot = self.take(&title, snapshot, Work::Spare { mib }, false).await?;
        }
        let start = match plan.launch {
            Launch::Inherit => snapshot.image.start.take(),
            Launch::Nothing => None,
            Launch::Start(start) => Some(start),
        };
        snapshot.image = Image { defaults: plan.defaults.clone(), start: start.clone(), ..snapshot.image };
        let Some(start) = start else { return Ok(snapshot) };
        let title = format!("start {}", crate::shell::shown(&start.argv));
        let platform = self.steps.platform().clone();
        let work = Work::Launch { start, defaults: plan.defaults, shape: snapshot.shape, platform };
        self.take(&title, snapshot, work, false).await
    }

    /// The files of `base`, with no memory, and with this build's CPUs and memory size.
    async fn open(&self, base: Base, built: &[Snapshot]) -> Result<Snapshot> {
        let mut snapshot = match base {
            Base::Scratch => Snapshot::default(),
            Base::Image(image) => Snapshot { image: *image, ..Snapshot::default() },
            Base::Stage(index) => return built.get(index).cloned().context("that stage comes later"),
            Base::Template(name) => {
                self.templates.manifest(&self.templates.take_into_use(&name).await?).await?
            }
        };
        if snapshot.memory.is_some() {
            snapshot = self.take("write out the base's files", snapshot, Work::Flush, false).await?;
        }
        let disk_mib = if snapshot.disk.is_empty() { self.build.shape } else { snapshot.shape }.disk_mib;
        Ok(Snapshot { shape: Shape { disk_mib, ..self.build.shape }, added: Added::default(), ..snapshot })
    }

    async fn work_for(&self, action: Action, built: &[Snapshot]) -> Result<Work> {
        Ok(match action {
            Action::Run(run) => Work::Run(run),
            Action::MakeDirectory { path, owner } => Work::Chore(Chore::MakeDirectory { path, owner }),
            Action::AddUser { name } => Work::Chore(Chore::AddUser { name }),
            Action::Copy { source: Source::Upload { key, select }, target } => {
                Work::Unpack { upload: key, copy: Copy { target, select } }
            }
            Action::Copy { source: Source::Files { base, patterns }, target } => {
                let source = Box::new(Files(self.open(base, built).await?));
                Work::Take { source, patterns, copy: Copy { target, select: None } }
            }
        })
    }

    /// The result may be another build's, so all that the work does not determine is taken from `parent`.
    async fn take(&self, title: &str, parent: Snapshot, work: Work, force: bool) -> Result<Snapshot> {
        let outcome = self.steps.take(self.build, title, &parent, work, force || self.force, self.log).await;
        let Snapshot { shape, disk, memory, added, .. } = outcome.with_context(|| headline(title))?;
        Ok(Snapshot {
            shape: Shape { disk_mib: shape.disk_mib, ..parent.shape },
            added: Added { disk_bytes: parent.added.disk_bytes + added.disk_bytes, ..added },
            image: parent.image,
            disk,
            memory,
        })
    }
}

fn headline(title: &str) -> String {
    let line = title.lines().next().unwrap_or_default();
    let start = &line[..line.floor_char_boundary(200)];
    if start.len() < title.trim_end().len() { format!("{start} ...") } else { start.into() }
}
