//! The file as a whole: its global arguments, and which stages the target needs.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use aenv_build_plan::{Base, Budget, Plan};
use aenv_guest_protocol::environment;
use aenv_types::{Defaults, Id};
use anyhow::{Context as _, Result, bail, ensure};

use crate::context::Context;
use crate::stage::{Stage, State};
use crate::syntax::{Dockerfile, Instruction};
use crate::words::{self, Scope, Variables};
use crate::{Options, Template, Translation, Upload};

const PLATFORM: &str = "linux/amd64";
/// `RUN` gets these, in either case, with no `ARG`.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

/// A stage as it is written.
struct Section<'a> {
    from: &'a Instruction,
    origin: &'a str,
    body: &'a [Instruction],
}

pub(crate) struct Planner<'a> {
    pub(crate) context: &'a Context,
    pub(crate) escape: char,
    pub(crate) budget: &'a Budget,
    pub(crate) warnings: Vec<String>,
    uploads: Vec<Upload>,
    upload_keys: HashSet<Id>,
    given: &'a Variables,
    /// What `FROM` sees.
    globals: Variables,
    sections: &'a [Section<'a>],
    /// The index of each section that has a name, by that name in lower case.
    names: HashMap<String, usize>,
    find: &'a mut dyn FnMut(&str) -> Result<Template>,
    templates: HashMap<String, Template>,
    stages: Vec<aenv_build_plan::Stage>,
    /// By section: its index in `stages`, and how it ends.
    planned: HashMap<usize, (usize, State)>,
}

pub(crate) fn plan(
    file: &Dockerfile,
    context: &Context,
    options: &Options,
    find: &mut dyn FnMut(&str) -> Result<Template>,
) -> Result<Translation> {
    let first_from = file.instructions.iter().position(|instruction| instruction.keyword == "FROM");
    let (preamble, rest) =
        file.instructions.split_at(first_from.context("there is no FROM: start with FROM IMAGE")?);
    let (sections, names) = sections(rest, file.escape)?;
    let budget = Budget::default();
    let mut planner = Planner {
        context,
        escape: file.escape,
        budget: &budget,
        uploads: Vec::new(),
        upload_keys: HashSet::new(),
        warnings: unused_args(file, &options.args),
        given: &options.args,
        globals: platform_args(),
        sections: &sections,
        names,
        find,
        templates: HashMap::new(),
        stages: Vec::new(),
        planned: HashMap::new(),
    };
    for instruction in preamble {
        instruction.line.blame(planner.declare_globals(instruction))?;
    }
    let target = planner.target(options.target.as_deref())?;
    planner.plan_stages(target)?;
    let (_, state) = planner.inherit(target)?;
    let plan =
        Plan { stages: planner.stages, launch: state.launch(), defaults: state.defaults, force: false };
    plan.check_commands()?;
    Ok(Translation { plan, uploads: planner.uploads, warnings: planner.warnings })
}

impl<'a> Planner<'a> {
    fn declare_globals(&mut self, instruction: &Instruction) -> Result<()> {
        ensure!(instruction.keyword == "ARG", "only ARG may come before the first FROM: move this below it");
        for word in words::split(&instruction.arguments, self.escape) {
            let argument = self.argument(word, &self.global_scope())?;
            self.globals.extend(argument);
        }
        Ok(())
    }

    fn global_scope(&self) -> Scope<'_> {
        const NONE: &Variables = &Variables::new();
        Scope { args: &self.globals, env: NONE, escape: self.escape, budget: self.budget }
    }

    /// The name and the value, if it has one, that `ARG NAME[=DEFAULT]` declares.
    pub(crate) fn argument(&self, word: &str, scope: &Scope) -> Result<Option<(String, String)>> {
        let (name, default) =
            word.split_once('=').map_or((word, None), |(name, default)| (name, Some(default)));
        ensure!(!name.is_empty(), "{word} has no name: write ARG NAME or ARG NAME=VALUE, with no spaces");
        let value = match (self.given.get(name), default) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(default)) => Some(scope.expand(default)?),
            (None, None) => self.globals.get(name).cloned(),
        };
        let Some(value) = value else { return Ok(None) };
        environment::check_variable(name, &value)?;
        self.budget.charge(value.len())?;
        Ok(Some((name.into(), value)))
    }

    pub(crate) fn add_upload(&mut self, upload: Upload) {
        if self.upload_keys.insert(upload.key().clone()) {
            self.uploads.push(upload);
        }
    }

    pub(crate) fn proxy_args(&self) -> Variables {
        self.given.clone().into_iter().filter(|(name, _)| is_proxy_arg(name)).collect()
    }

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
    fn plan_stages(&mut self, target: usize) -> Result<()> {
        let mut waiting = vec![(target, None)];
        while let Some((index, mut stage)) = waiting.pop() {
            if let Some(needed) = self.advance(index, &mut stage)? {
                waiting.extend([(index, stage), (needed, None)]);
            } else if let Some(Stage { base, steps, state, .. }) = stage {
                self.planned.insert(index, (self.stages.len(), state));
                self.stages.push(aenv_build_plan::Stage { base, steps });
            }
        }
        Ok(())
    }

    /// Goes on with a section until it ends, or until it needs one that is not planned yet, which is returned.
    fn advance(&mut self, index: usize, stage: &mut Option<Stage<'a>>) -> Result<Option<usize>> {
        let Section { from, body, .. } = self.sections[index];
        let stage = match stage {
            Some(stage) => stage,
            None => {
                let name = from.line.blame(self.origin(index))?;
                let origin = match self.section_named(&name).filter(|earlier| *earlier < index) {
                    Some(earlier) if !self.planned.contains_key(&earlier) => return Ok(Some(earlier)),
                    Some(earlier) => self.inherit(earlier),
                    None => self.image(&name),
                };
                let (base, state) = from.line.blame(origin)?;
                stage.insert(Stage::new(index, base, state, body))
            }
        };
        while let [instruction, rest @ ..] = stage.remaining {
            if let Some(name) = instruction.line.blame(stage.source_name(self, instruction))?
                && let Some(earlier) = instruction.line.blame(self.source_section(&name, index))?
                && !self.planned.contains_key(&earlier)
            {
                return Ok(Some(earlier));
            }
            instruction.line.blame(stage.apply(self, instruction))?;
            stage.remaining = rest;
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
    fn origin(&self, index: usize) -> Result<String> {
        let (section, scope) = (&self.sections[index], self.global_scope());
        for (flag, value) in &section.from.flags {
            ensure!(flag == "platform", "FROM has no flag --{flag}: remove it");
            let platform = scope.expand(value)?.to_ascii_lowercase().replace("x86_64", "amd64");
            ensure!(
                platform.starts_with(PLATFORM) || ["", "linux", "amd64"].contains(&platform.as_str()),
                "sandboxes cannot run {platform}: use {PLATFORM}"
            );
        }
        let name = scope.expand(section.origin)?;
        ensure!(
            !name.is_empty(),
            "{} is empty: give it a value with an ARG before the first FROM",
            section.origin
        );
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
    pub(crate) fn source(&mut self, name: &str, current: usize) -> Result<Base> {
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
            self.templates.insert(name.into(), (self.find)(name)?);
        }
        let Template { id, defaults } = self.templates[name].clone();
        let state = State::of_image(defaults);
        state.charge_to(self.budget)?;
        Ok((Base::Template(id), state))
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

fn platform_args() -> Variables {
    let parts = [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
    let of = |side| parts.map(|(part, value)| (format!("{side}{part}"), value.to_owned()));
    BTreeMap::from_iter(["BUILD", "TARGET"].into_iter().flat_map(of))
}

fn is_proxy_arg(name: &str) -> bool {
    PROXY_ARGS.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}

fn unused_args(file: &Dockerfile, given: &Variables) -> Vec<String> {
    let declarations = file.instructions.iter().filter(|instruction| instruction.keyword == "ARG");
    let words = declarations.flat_map(|instruction| words::split(&instruction.arguments, file.escape));
    let declared: BTreeSet<_> = words.filter_map(|word| word.split('=').next()).collect();
    let unused = given.keys().filter(|name| !declared.contains(name.as_str()) && !is_proxy_arg(name));
    unused.map(|name| format!("--build-arg {name} has no effect, because no ARG declares it")).collect()
}
