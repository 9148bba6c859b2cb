//! Finds the stages that the target needs, and plans them in order.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use aenv_build_plan::{Action, Base, Budget, PLATFORM, Plan, Step};
use aenv_types::Defaults;
use anyhow::{Context as _, Result, bail, ensure};

use crate::context::{Context, Upload};
use crate::remote::{Remote, Template};
use crate::session::Session;
use crate::stage::{Stage, State};
use crate::syntax::{Dockerfile, Instruction};
use crate::words::{self, Scope};
use crate::{copy, run};

#[derive(Default)]
pub struct Options {
    /// Values for `ARG`.
    pub args: BTreeMap<String, String>,
    /// The stage that is the result. The last, unless given.
    pub target: Option<String>,
    /// The IDs of the secrets that the build has.
    pub secrets: BTreeSet<String>,
}

pub struct Translation {
    /// The plan starts the `ENTRYPOINT` and `CMD` if there is an `ENTRYPOINT`, or the Dockerfile itself sets either.
    pub plan: Plan,
    /// What the server must have before it gets the plan.
    pub uploads: Vec<Upload>,
    /// The IDs of the secrets that the plan uses, and whose values it still lacks.
    pub secrets: BTreeSet<String>,
    pub warnings: Vec<String>,
}

/// A stage as it is written.
struct Section<'a> {
    from: &'a Instruction,
    origin: &'a str,
    body: &'a [Instruction],
}

struct Planner<'a> {
    budget: &'a Budget,
    sections: &'a [Section<'a>],
    /// The index of each section that has a name, by that name in lower case.
    names: HashMap<String, usize>,
    remote: &'a dyn Remote,
    templates: HashMap<String, Template>,
    stages: Vec<aenv_build_plan::Stage>,
    /// For each planned section: its index in `stages`, and its final state.
    planned: HashMap<usize, (usize, State)>,
}

pub(crate) fn plan(
    file: &Dockerfile,
    context: &Context,
    options: &Options,
    remote: &dyn Remote,
) -> Result<Translation> {
    let first_from = file.instructions.iter().position(|instruction| instruction.keyword == "FROM");
    let (preamble, rest) =
        file.instructions.split_at(first_from.context("there is no FROM: start with FROM IMAGE")?);
    let (sections, names) = sections(rest, file.escape)?;
    let budget = Budget::default();
    let mut session = Session::new(file, context, remote, options, &budget);
    let mut planner = Planner {
        budget: &budget,
        sections: &sections,
        names,
        remote,
        templates: HashMap::new(),
        stages: Vec::new(),
        planned: HashMap::new(),
    };
    for instruction in preamble {
        session.declare_globals(instruction).context(instruction.line)?;
    }
    let target = planner.target(options.target.as_deref())?;
    planner.plan_stages(&mut session, target)?;
    let (_, state) = planner.inherit(target)?;
    let (mut stages, launch) = (planner.stages, state.launch());
    if let Some(last) = stages.last_mut() {
        last.steps.extend(state.volumes.into_iter().map(|(line, path)| Step {
            place: line.to_string(),
            title: format!("VOLUME {path}"),
            action: Action::MakeDirectory { path, owner: None },
            force: false,
        }));
    }
    let plan = Plan { stages, launch, defaults: state.defaults, ..Plan::default() };
    plan.check_commands()?;
    Ok(Translation {
        plan,
        uploads: session.uploads,
        secrets: session.used_secrets,
        warnings: session.warnings,
    })
}

impl<'a> Planner<'a> {
    fn section_named(&self, name: &str) -> Option<usize> {
        self.names.get(&name.to_ascii_lowercase()).copied()
    }

    fn target(&self, name: Option<&str>) -> Result<usize> {
        let Some(name) = name else { return Ok(self.sections.len() - 1) };
        let mut names: Vec<_> = self.names.keys().map(String::as_str).collect();
        names.sort_by_key(|name| self.names[*name]);
        self.section_named(name).with_context(|| match &names[..] {
            [] => format!("no stage is called {name}: name one with FROM IMAGE AS {name}"),
            _ => format!("no stage is called {name}: choose among {}", names.join(", ")),
        })
    }

    /// Plans the section `target`, and before it those that it needs.
    ///
    /// A chain of stages may have any length, so those that wait for another are kept in a list, not on the call stack.
    fn plan_stages(&mut self, session: &mut Session, target: usize) -> Result<()> {
        let mut waiting = vec![(target, None)];
        while let Some((index, mut stage)) = waiting.pop() {
            if let Some(needed) = self.advance(session, index, &mut stage)? {
                waiting.extend([(index, stage), (needed, None)]);
            } else if let Some(Stage { base, steps, state, .. }) = stage {
                self.planned.insert(index, (self.stages.len(), state));
                self.stages.push(aenv_build_plan::Stage { base, steps });
            }
        }
        Ok(())
    }

    /// Plans a section until it ends, or until it needs a section that is not planned yet, whose index is returned.
    fn advance(
        &mut self,
        session: &mut Session,
        index: usize,
        stage: &mut Option<Stage<'a>>,
    ) -> Result<Option<usize>> {
        let Section { from, body, .. } = self.sections[index];
        let stage = match stage {
            Some(stage) => stage,
            None => {
                let name = self.origin(index, &session.global_scope()).context(from.line)?;
                let origin = match self.section_named(&name).filter(|earlier| *earlier < index) {
                    Some(earlier) if !self.planned.contains_key(&earlier) => return Ok(Some(earlier)),
                    Some(earlier) => self.inherit(earlier),
                    None => self.image(&name),
                };
                let new = origin
                    .and_then(|origin| Stage::new(origin, from.line, body, session.escape, self.budget));
                stage.insert(new.context(from.line)?)
            }
        };
        while let Some(instruction) = stage.remaining.pop_front() {
            let line = instruction.line;
            for name in source_names(stage, &instruction).context(line)? {
                if let Some(earlier) = self.source_section(&name, index).context(line)?
                    && !self.planned.contains_key(&earlier)
                {
                    stage.remaining.push_front(instruction);
                    return Ok(Some(earlier));
                }
            }
            let find_base = |name: &str| self.source(name, index);
            let applied = match instruction.keyword {
                "RUN" => run::apply(stage, session, &instruction, find_base),
                "COPY" | "ADD" => copy::apply(stage, session, &instruction, find_base),
                _ => stage.apply(session, &instruction),
            };
            applied.context(line)?;
        }
        Ok(None)
    }

    /// What a stage gets from the planned section that it starts from.
    fn inherit(&self, section: usize) -> Result<(Base, State)> {
        let (position, state) = &self.planned[&section];
        state.charge_to(self.budget)?;
        Ok((Base::Stage(*position), state.clone()))
    }

    /// The stage or the image that a section's `FROM` names.
    fn origin(&self, index: usize, scope: &Scope) -> Result<String> {
        let section = &self.sections[index];
        for (flag, value) in &section.from.flags {
            ensure!(flag == "platform", "FROM has no flag --{flag}: remove it");
            let platform = scope.expand(value)?.to_ascii_lowercase().replace("x86_64", "amd64");
            ensure!(
                platform.starts_with(PLATFORM) || ["", "linux", "amd64"].contains(&platform.as_str()),
                "sandboxes cannot run {platform}: use {PLATFORM}"
            );
        }
        let name = scope.expand(section.origin)?;
        let written = section.origin;
        ensure!(!name.is_empty(), "{written} is empty: give it a value with an ARG before the first FROM");
        Ok(name)
    }

    /// The section that `COPY --from=name` means in the section `current`, unless it means an image.
    fn source_section(&self, name: &str, current: usize) -> Result<Option<usize>> {
        let section = name.parse().ok().or_else(|| self.section_named(name));
        ensure!(
            section.is_none_or(|section| section < current),
            "the stage {name} does not come before this one: copy from an earlier stage"
        );
        Ok(section)
    }

    /// What `COPY --from=name` copies from. If that is a stage, it has been planned.
    fn source(&mut self, name: &str, current: usize) -> Result<Base> {
        Ok(match self.source_section(name, current)? {
            Some(earlier) => Base::Stage(self.planned[&earlier].0),
            None => self.image(name)?.0,
        })
    }

    fn image(&mut self, name: &str) -> Result<(Base, State)> {
        if name == "scratch" {
            return Ok((Base::Scratch, State::of_image(Defaults::default())));
        }
        if !self.templates.contains_key(name) {
            self.templates.insert(name.into(), self.remote.image(name)?);
        }
        let Template { id, defaults } = self.templates[name].clone();
        let state = State::of_image(defaults);
        state.charge_to(self.budget)?;
        Ok((Base::Template(id), state))
    }
}

/// The stages and the images that an instruction takes files from.
fn source_names(stage: &Stage, instruction: &Instruction) -> Result<Vec<String>> {
    match instruction.keyword {
        "COPY" => Ok(copy::source_name(stage, instruction)?.into_iter().collect()),
        "RUN" => run::source_names(stage, instruction),
        _ => Ok(Vec::new()),
    }
}

/// `instructions` start with a `FROM`. Also gives the index of each section that has a name.
fn sections(
    instructions: &[Instruction],
    escape: char,
) -> Result<(Vec<Section<'_>>, HashMap<String, usize>)> {
    let mut sections = Vec::<Section>::new();
    let mut names = HashMap::new();
    for chunk in instructions.chunk_by(|_, next| next.keyword != "FROM") {
        let (from, body) = (&chunk[0], &chunk[1..]);
        let (origin, name) = match words::split(&from.arguments, escape)[..] {
            [origin] => (origin, None),
            [origin, word, name] if word.eq_ignore_ascii_case("as") => {
                (origin, Some(name.to_ascii_lowercase()))
            }
            _ => bail!("{}: write FROM IMAGE or FROM IMAGE AS NAME, with nothing after it", from.line),
        };
        if let Some(twin) = name.and_then(|name| names.insert(name, sections.len())) {
            bail!("{}: the stage at {} has the same name: rename one", from.line, sections[twin].from.line);
        }
        sections.push(Section { from, origin, body });
    }
    Ok((sections, names))
}
