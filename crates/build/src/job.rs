//! One build: turns a plan into a chain of [`Work`].

use std::collections::BTreeSet;
use std::sync::Arc;

use aenv_build_plan::{Action, Base, Launch, MountKind, Plan, Run, Source, Stage, Step, Target};
use aenv_catalog::Build;
use aenv_guest_protocol::build::{Copy, Operation, STAGING};
use aenv_template::ProjectTemplates;
use aenv_types::{Added, Egress, Id, NetworkRules, Shape, Snapshot};
use anyhow::{Context, Result};

use crate::command::Secrets;
use crate::failure::is_transient;
use crate::steps::Steps;
use crate::work::{Files, StepInput, Transfer, Work};
use crate::{BASE, Error, FINALIZE, Log};

const MAX_STEPS: usize = 1000;

/// Refuses a plan that would be sure to fail once it was under way.
pub fn check_plan(plan: &Plan) -> crate::Result<()> {
    let count: usize = plan.stages.iter().map(|stage| stage.steps.len()).sum();
    let refers_ahead = |(index, stage): (usize, &Stage)| {
        let sources =
            stage.steps.iter().flat_map(|step| step.action.sources()).filter_map(|source| match source {
                Source::Files { base, .. } => Some(base),
                Source::Upload { .. } => None,
            });
        sources.chain([&stage.base]).any(|base| matches!(base, Base::Stage(other) if *other >= index))
    };
    let mistake = if plan.stages.is_empty() {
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
    Err(Error::Invalid(mistake))
}

/// Returns the keys of the uploads that the plan's steps copy from.
pub(crate) fn uploads_of(plan: &Plan) -> BTreeSet<Id> {
    let key =
        |source: &Source| if let Source::Upload { key, .. } = source { Some(key.clone()) } else { None };
    let steps = plan.stages.iter().flat_map(|stage| &stage.steps);
    steps.flat_map(|step| step.action.sources()).filter_map(key).collect()
}

pub(crate) struct Job<'a> {
    pub(crate) build: &'a Build,
    pub(crate) steps: &'a Arc<Steps>,
    pub(crate) templates: &'a ProjectTemplates,
    pub(crate) log: &'a Log,
    pub(crate) force: bool,
    pub(crate) secrets: Arc<Secrets>,
}

/// A stage's result so far.
#[derive(Clone, Default)]
pub(crate) struct Built {
    pub(crate) snapshot: Snapshot,
    /// The rules of the template that the stage descends from. They guard the secrets in that template's files, so
    /// they hold for the stage's VMs and for the template that is made of it.
    pub(crate) network: Option<Box<NetworkRules>>,
    /// Whether the disk holds the files of cache mounts.
    has_caches: bool,
}

impl Built {
    fn egress(&self) -> Egress {
        self.network.as_ref().map(|rules| rules.egress.clone()).unwrap_or_default()
    }
}

impl Job<'_> {
    pub(crate) async fn run(&self, plan: Plan) -> Result<Built> {
        check_plan(&plan)?;
        let mut stages = Vec::new();
        for Stage { base, steps } in plan.stages {
            self.log.enter(BASE);
            let mut built = self.open(base, &stages).await?;
            let disk_mib = self.build.shape.disk_mib;
            if built.snapshot.shape.disk_mib < disk_mib {
                let title = format!("grow the disk to {disk_mib} MiB");
                built = self.apply(&title, built, Work::Grow { disk_mib }, false).await?;
            }
            for step in steps {
                self.log.enter(&step.place);
                built = self.take_step(step, built, &stages).await?;
            }
            stages.push(built);
        }

        self.log.enter(FINALIZE);
        let mut built = stages.pop().context("the plan has no stage")?;
        if built.has_caches {
            built = self
                .apply("delete the cache mounts", built, Work::Operation(Operation::DropCaches), false)
                .await?;
        }
        if let Some(mib) = self.build.free_disk_mib.filter(|mib| *mib > 0) {
            let title = format!("keep {mib} MiB of the disk free");
            built = self.apply(&title, built, Work::EnsureFree { mib }, false).await?;
        }
        let image = &mut built.snapshot.image;
        image.defaults = plan.defaults.clone();
        match plan.launch {
            Launch::Inherit => {}
            Launch::InheritOr(start) => _ = image.start.get_or_insert(start),
            Launch::Nothing => image.start = None,
            Launch::Start(start) => image.start = Some(start),
        }
        let Some(start) = image.start.clone() else { return Ok(built) };
        let title = format!("start {}", crate::shell::shown(&start.argv));
        let platform = self.steps.platform().clone();
        let work = Work::Launch { start, defaults: plan.defaults, shape: built.snapshot.shape, platform };
        let disk = built.snapshot.disk.clone();
        let mut built = self.apply(&title, built, work, false).await?;
        if let Some(memory) = &mut built.snapshot.memory {
            memory.disk_before_start = Some(disk);
        }
        Ok(built)
    }

    /// Returns the files of `base`, with no memory, and with this build's CPUs and memory size.
    async fn open(&self, base: Base, stages: &[Built]) -> Result<Built> {
        let mut built = Built::default();
        match base {
            Base::Scratch => {}
            Base::Image(image) => built.snapshot.image = *image,
            Base::Stage(index) => return stages.get(index).cloned().context("that stage comes later"),
            Base::Template(name) => {
                let template = self.templates.take_into_use(&name).await?;
                built.snapshot = self.templates.manifest(&template).await?;
                built.network = template.network;
            }
        }
        if built.snapshot.memory.is_some() {
            built = self.apply("write out the base's files", built, Work::Flush, false).await?;
        }
        let snapshot = &mut built.snapshot;
        let disk_mib = if snapshot.disk.is_empty() { self.build.shape } else { snapshot.shape }.disk_mib;
        snapshot.shape = Shape { disk_mib, ..self.build.shape };
        snapshot.added = Added::default();
        Ok(built)
    }

    async fn take_step(
        &self,
        Step { title, action, force, .. }: Step,
        built: Built,
        stages: &[Built],
    ) -> Result<Built> {
        let work = match action {
            Action::Run(run) => return self.run_command(&title, run, built, force, stages).await,
            Action::MakeDirectory { path, owner } => {
                Work::Operation(Operation::MakeDirectory { path, owner })
            }
            Action::AddUser { name } => Work::Operation(Operation::AddUser { name }),
            Action::AddDefaultUser => Work::Operation(Operation::AddDefaultUser),
            Action::Copy { source, target } => Work::Copy(self.transfer(source, target, stages).await?),
        };
        self.apply(&title, built, work, force).await
    }

    async fn run_command(
        &self,
        title: &str,
        mut run: Run,
        mut built: Built,
        force: bool,
        stages: &[Built],
    ) -> Result<Built> {
        built.has_caches |= run.mounts.iter().any(|mount| matches!(mount.kind, MountKind::Cache { .. }));
        let fallback = run.fallback.take();
        let attempt = async |run: Run| {
            let mut staged = Vec::new();
            for (index, mount) in run.mounts.iter().enumerate() {
                let Some(source) = mount.source() else { continue };
                let target = Target { path: format!("{STAGING}/{index}"), owner: None, mode: None };
                staged.push(self.transfer(source.clone(), target, stages).await?);
            }
            self.apply(title, built.clone(), Work::Run { run, staged, secrets: self.secrets.clone() }, force)
                .await
        };
        match (attempt(run.clone()).await, fallback) {
            (Err(error), Some(argv)) if !is_transient(&error) => {
                self.log.say(
                    "the step has failed, and may be meant for bash, so it runs again in bash's login shell",
                );
                attempt(Run { argv, ..run }).await
            }
            (outcome, _) => outcome,
        }
    }

    async fn transfer(&self, source: Source, target: Target, stages: &[Built]) -> Result<Transfer> {
        Ok(match source {
            Source::Upload { key, select } => Transfer::Unpack { upload: key, copy: Copy { target, select } },
            Source::Files { base, patterns, filter } => {
                let source = self.open(base, stages).await?;
                Transfer::CopyFrom {
                    source_egress: source.egress(),
                    source: Box::new(Files(source.snapshot)),
                    patterns,
                    filter,
                    copy: Copy { target, select: None },
                }
            }
        })
    }

    /// Runs one step. Its result may be another build's, so all that `work` does not determine comes from `built`.
    async fn apply(&self, title: &str, built: Built, work: Work, force: bool) -> Result<Built> {
        let is_offline = matches!(&work, Work::Run { run, .. } if run.is_offline);
        let egress = if is_offline { Egress::offline() } else { built.egress() };
        let Built { snapshot: parent, network, has_caches } = built;
        let input = StepInput { project: self.build.project.clone(), parent: parent.clone(), egress, work };
        let outcome = self.steps.result_of(self.build, title, input, force || self.force, self.log).await;
        let Snapshot { shape, disk, memory, added, .. } = outcome.with_context(|| headline(title))?;
        let snapshot = Snapshot {
            shape: Shape { disk_mib: shape.disk_mib, ..parent.shape },
            added: Added { disk_bytes: parent.added.disk_bytes + added.disk_bytes, ..added },
            image: parent.image,
            disk,
            memory,
        };
        Ok(Built { snapshot, network, has_caches })
    }
}

fn headline(title: &str) -> String {
    let line = title.lines().next().unwrap_or_default();
    let start = &line[..line.floor_char_boundary(200)];
    if start.len() < title.trim_end().len() { format!("{start} ...") } else { start.into() }
}
