//! What each instruction does to its stage. `RUN` and `COPY` have files of their own.

use aenv_plan::{Action, Launch, Step};
use aenv_protocol::DEFAULT_PATH;
use aenv_store::{Defaults, Start};
use anyhow::{Context, Result, bail, ensure};

use crate::components;
use crate::planner::Planner;
use crate::syntax::Instruction;
use crate::words::{self, Scope, Variables};

/// All that a stage hands on to one that starts from it, besides its files.
#[derive(Clone)]
pub(crate) struct State {
    pub(crate) defaults: Defaults,
    args: Variables,
    shell: Vec<String>,
    /// Whether `ENTRYPOINT` or `CMD` is the Dockerfile's, and not just its image's.
    has_own_command: bool,
}

impl State {
    pub(crate) fn of_image(mut defaults: Defaults) -> Self {
        defaults.env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        Self {
            defaults,
            args: Variables::new(),
            shell: vec!["/bin/sh".into(), "-c".into()],
            has_own_command: false,
        }
    }

    /// `ENV` wins over `ARG`.
    pub(crate) fn variables(&self) -> Variables {
        self.args.clone().into_iter().chain(self.defaults.env.clone()).collect()
    }

    pub(crate) fn working_dir(&self) -> &str {
        self.defaults.working_dir.as_deref().unwrap_or("/")
    }

    /// With no slash at its end, unless it is the root.
    pub(crate) fn absolute(&self, path: &str) -> String {
        let start = if path.starts_with('/') { "" } else { self.working_dir() };
        format!("/{}", components(&format!("{start}/{path}")).join("/"))
    }

    pub(crate) fn in_shell(&self, command: &str) -> Vec<String> {
        self.shell.iter().cloned().chain([command.into()]).collect()
    }

    /// Docker does not run the command to build an image, so its failure must not fail a build.
    pub(crate) fn launch(&self) -> Launch {
        let Defaults { entrypoint, cmd, user, .. } = &self.defaults;
        match [&entrypoint[..], cmd].concat() {
            _ if !self.has_own_command => Launch::Inherit,
            argv if argv.is_empty() => Launch::Nothing,
            argv => Launch::Start(Start {
                argv,
                user: user.clone(),
                working_dir: Some(self.working_dir().into()),
                ready: Vec::new(),
                may_fail: true,
            }),
        }
    }
}

pub(crate) struct Stage<'a, 'p> {
    pub(crate) planner: &'a mut Planner<'p>,
    /// Among the file's stages.
    pub(crate) index: usize,
    pub(crate) state: State,
    pub(crate) steps: Vec<Step>,
    /// `ENTRYPOINT` drops a `CMD` that the stage only inherited.
    has_set_cmd: bool,
}

impl<'a, 'p> Stage<'a, 'p> {
    pub(crate) fn new(planner: &'a mut Planner<'p>, index: usize, state: State) -> Self {
        Self { planner, index, state, steps: Vec::new(), has_set_cmd: false }
    }

    pub(crate) fn scope(&self) -> Scope {
        Scope { variables: self.state.variables(), escape: self.planner.escape }
    }

    pub(crate) fn add_step(&mut self, instruction: &Instruction, action: Action) {
        self.steps.push(Step {
            place: instruction.line.to_string(),
            title: instruction.title(),
            action,
            force: false,
        });
    }

    pub(crate) fn apply(&mut self, instruction: &Instruction) -> Result<()> {
        let Instruction { keyword, arguments, flags, .. } = instruction;
        match (*keyword, flags.first()) {
            ("RUN", _) => self.run(instruction)?,
            ("COPY" | "ADD", _) => self.copy(instruction)?,
            ("EXPOSE" | "HEALTHCHECK" | "LABEL" | "MAINTAINER" | "STOPSIGNAL" | "VOLUME", _) => {}
            (_, Some((flag, _))) => bail!("{keyword} has no flag --{flag}: remove it"),
            ("ARG", _) => self.declare(arguments)?,
            ("ENV", _) => self.state.defaults.env.extend(assignments(arguments, &self.scope())?),
            ("WORKDIR", _) => self.change_directory(instruction)?,
            ("USER", _) => {
                let is_one_word = words::split(arguments, self.planner.escape).len() == 1;
                ensure!(is_one_word, "write USER NAME or USER NAME:GROUP, with nothing after it");
                self.state.defaults.user =
                    Some(self.scope().expand(arguments)?).filter(|user| !user.is_empty());
            }
            ("SHELL", _) => {
                let shell = instruction.exec_form().filter(|shell| !shell.is_empty());
                self.state.shell =
                    shell.context(r#"SHELL takes a JSON array: write SHELL ["/bin/bash", "-c"]"#)?;
            }
            ("CMD", _) => {
                self.state.defaults.cmd = self.command(instruction);
                self.has_set_cmd = true;
            }
            ("ENTRYPOINT", _) => {
                self.state.defaults.entrypoint = self.command(instruction);
                if !self.has_set_cmd {
                    self.state.defaults.cmd.clear();
                }
            }
            _ => bail!(
                "{keyword} is not supported: put its instruction in the Dockerfiles that build on this one"
            ),
        }
        Ok(())
    }

    fn declare(&mut self, arguments: &str) -> Result<()> {
        for word in words::split(arguments, self.planner.escape) {
            self.state.args.extend(self.planner.argument(word, &self.scope())?);
        }
        Ok(())
    }

    fn change_directory(&mut self, instruction: &Instruction) -> Result<()> {
        let path = self.state.absolute(&self.scope().expand(&instruction.arguments)?);
        self.state.defaults.working_dir = Some(path.clone());
        if path != "/" {
            self.add_step(
                instruction,
                Action::MakeDirectory { path, owner: self.state.defaults.user.clone() },
            );
        }
        Ok(())
    }

    fn command(&mut self, instruction: &Instruction) -> Vec<String> {
        self.state.has_own_command = true;
        instruction.exec_form().unwrap_or_else(|| self.state.in_shell(&instruction.arguments))
    }
}

/// Of `ENV A=1 B=2`, in which no value sees another, or of the older `ENV A the rest of the line`.
fn assignments(arguments: &str, scope: &Scope) -> Result<Vec<(String, String)>> {
    const REMEDY: &str = "write ENV NAME=VALUE, and quote a value that has spaces";
    let assign = |name, value| {
        let name = scope.expand(name)?;
        ensure!(!name.is_empty(), "a variable has no name: {REMEDY}");
        Ok((name, scope.expand(value)?))
    };
    let (first, rest) = words::first(arguments, scope.escape);
    if !first.contains('=') && !rest.is_empty() {
        return Ok(vec![assign(first, rest)?]);
    }
    let pairs = words::split(arguments, scope.escape).into_iter().map(|word| {
        let (name, value) = word.split_once('=').with_context(|| format!("{word} has no value: {REMEDY}"))?;
        assign(name, value)
    });
    pairs.collect()
}
