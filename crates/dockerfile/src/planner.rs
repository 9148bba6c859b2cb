//! The file as a whole: its global arguments, and which stages the target needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use aenv_plan::{Base, Plan};
use aenv_store::Defaults;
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
    /// In lower case.
    name: Option<String>,
    from: &'a Instruction,
    origin: &'a str,
    body: &'a [Instruction],
}

pub(crate) struct Planner<'a> {
    pub(crate) context: &'a Context,
    pub(crate) escape: char,
    pub(crate) uploads: Vec<Upload>,
    pub(crate) warnings: Vec<String>,
    given: &'a Variables,
    /// What `FROM` sees.
    globals: Variables,
    sections: &'a [Section<'a>],
    find: &'a mut dyn FnMut(&str) -> Result<Template>,
    templates: HashMap<String, Template>,
    stages: Vec<aenv_plan::Stage>,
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
    let sections = sections(rest, file.escape)?;
    let mut planner = Planner {
        context,
        escape: file.escape,
        uploads: Vec::new(),
        warnings: unused_args(file, &options.args),
        given: &options.args,
        globals: platform_args(),
        sections: &sections,
        find,
        templates: HashMap::new(),
        stages: Vec::new(),
        planned: HashMap::new(),
    };
    for instruction in preamble {
        instruction.line.blame(planner.declare_globals(instruction))?;
    }
    let (_, state) = planner.stage(planner.target(options.target.as_deref())?)?;
    let plan =
        Plan { stages: planner.stages, launch: state.launch(), defaults: state.defaults, force: false };
    Ok(Translation { plan, uploads: planner.uploads, warnings: planner.warnings })
}

impl Planner<'_> {
    fn declare_globals(&mut self, instruction: &Instruction) -> Result<()> {
        ensure!(instruction.keyword == "ARG", "only ARG may come before the first FROM: move this below it");
        for word in words::split(&instruction.arguments, self.escape) {
            let argument = self.argument(word, &self.global_scope())?;
            self.globals.extend(argument);
        }
        Ok(())
    }

    fn global_scope(&self) -> Scope {
        Scope { variables: self.globals.clone(), escape: self.escape }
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
        Ok(value.map(|value| (name.into(), value)))
    }

    pub(crate) fn proxy_args(&self) -> Variables {
        self.given.clone().into_iter().filter(|(name, _)| is_proxy_arg(name)).collect()
    }

    fn section_named(&self, name: &str) -> Option<usize> {
        self.sections.iter().position(|section| section.name == Some(name.to_ascii_lowercase()))
    }

    fn target(&self, name: Option<&str>) -> Result<usize> {
        let Some(name) = name else { return Ok(self.sections.len() - 1) };
        let names: Vec<_> = self.sections.iter().filter_map(|section| section.name.as_deref()).collect();
        self.section_named(name).with_context(|| match &names[..] {
            [] => format!("no stage is called {name}: name one with FROM IMAGE AS {name}"),
            _ => format!("no stage is called {name}: choose among {}", names.join(", ")),
        })
    }

    /// Plans a section, once, and so after all those that it needs.
    fn stage(&mut self, index: usize) -> Result<(Base, State)> {
        if !self.planned.contains_key(&index) {
            let section = &self.sections[index];
            let (base, state) = section.from.line.blame(self.origin(index))?;
            let mut stage = Stage::new(self, index, state);
            for instruction in section.body {
                instruction.line.blame(stage.apply(instruction))?;
            }
            let Stage { steps, state, .. } = stage;
            self.planned.insert(index, (self.stages.len(), state));
            self.stages.push(aenv_plan::Stage { base, steps });
        }
        let (position, state) = &self.planned[&index];
        Ok((Base::Stage(*position), state.clone()))
    }

    fn origin(&mut self, index: usize) -> Result<(Base, State)> {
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
        match self.section_named(&name).filter(|earlier| *earlier < index) {
            Some(earlier) => self.stage(earlier),
            None => self.image(&name),
        }
    }

    /// What `COPY --from=name` means in the section `current`.
    pub(crate) fn source(&mut self, name: &str, current: usize) -> Result<Base> {
        let (base, _) = match name.parse().ok().or_else(|| self.section_named(name)) {
            Some(earlier) if earlier < current => self.stage(earlier)?,
            Some(_) => bail!("the stage {name} does not come before this one: copy from an earlier stage"),
            None => self.image(name)?,
        };
        Ok(base)
    }

    fn image(&mut self, name: &str) -> Result<(Base, State)> {
        if name == "scratch" {
            return Ok((Base::Scratch, State::of_image(Defaults::default())));
        }
        if !self.templates.contains_key(name) {
            self.templates.insert(name.into(), (self.find)(name)?);
        }
        let Template { id, defaults } = self.templates[name].clone();
        Ok((Base::Template(id), State::of_image(defaults)))
    }
}

/// `instructions` start with a `FROM`.
fn sections(instructions: &[Instruction], escape: char) -> Result<Vec<Section<'_>>> {
    let mut sections = Vec::<Section>::new();
    for chunk in instructions.chunk_by(|_, next| next.keyword != "FROM") {
        let (from, body) = (&chunk[0], &chunk[1..]);
        let (origin, name) = match words::split(&from.arguments, escape)[..] {
            [origin] => (origin, None),
            [origin, word, name] if word.eq_ignore_ascii_case("as") => {
                (origin, Some(name.to_ascii_lowercase()))
            }
            _ => bail!("{}: write FROM IMAGE or FROM IMAGE AS NAME, with nothing after it", from.line),
        };
        if let Some(twin) = sections.iter().find(|other| name.is_some() && other.name == name) {
            bail!("{}: the stage at {} has the same name: rename one", from.line, twin.from.line);
        }
        sections.push(Section { name, from, origin, body });
    }
    Ok(sections)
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
