//! What each instruction does to its stage. `RUN` and `COPY` have files of their own.

use aenv_build_plan::{Action, Base, Budget, Launch, Step};
use aenv_guest_protocol::{DEFAULT_PATH, environment};
use aenv_types::{Defaults, Start};
use anyhow::{Context, Result, bail, ensure};

use crate::session::Session;
use crate::syntax::{IGNORED, Instruction};
use crate::text::components;
use crate::words::{self, Scope, Variables};

/// Everything but files that a stage passes on to a stage that starts from it.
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
        let shell = vec!["/bin/sh".into(), "-c".into()];
        Self { defaults, args: Variables::new(), shell, has_own_command: false }
    }

    /// Charges the budget for one more copy of this state.
    pub(crate) fn charge_to(&self, budget: &Budget) -> Result<()> {
        let Defaults { env, user, working_dir, entrypoint, cmd } = &self.defaults;
        budget.charge_variables(env)?;
        budget.charge_variables(&self.args)?;
        budget.charge_strings(self.shell.iter().chain(user).chain(working_dir).chain(entrypoint).chain(cmd))
    }

    /// `ENV` wins over `ARG`.
    pub(crate) fn variables(&self) -> Variables {
        self.args.clone().into_iter().chain(self.defaults.env.clone()).collect()
    }

    pub(crate) fn working_dir(&self) -> &str {
        self.defaults.working_dir.as_deref().unwrap_or("/")
    }

    /// Resolves `path` against the working directory. The result ends with a slash only if it is the root.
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

/// A stage while it is planned.
pub(crate) struct Stage<'a> {
    pub(crate) base: Base,
    pub(crate) state: State,
    pub(crate) steps: Vec<Step>,
    /// The instructions that have not been applied yet.
    pub(crate) remaining: &'a [Instruction],
    /// `ENTRYPOINT` drops a `CMD` that the stage only inherited.
    has_set_cmd: bool,
    escape: char,
    budget: &'a Budget,
}

impl<'a> Stage<'a> {
    pub(crate) fn new(
        base: Base,
        state: State,
        body: &'a [Instruction],
        escape: char,
        budget: &'a Budget,
    ) -> Self {
        Self { base, state, steps: Vec::new(), remaining: body, has_set_cmd: false, escape, budget }
    }

    pub(crate) fn scope(&self) -> Scope<'_> {
        let State { args, defaults, .. } = &self.state;
        Scope { args, env: &defaults.env, escape: self.escape, budget: self.budget }
    }

    pub(crate) fn add_step(&mut self, instruction: &Instruction, action: Action) -> Result<()> {
        let step =
            Step { place: instruction.line.to_string(), title: instruction.title(), action, force: false };
        self.budget.charge_step(&step)?;
        self.steps.push(step);
        Ok(())
    }

    pub(crate) fn apply(&mut self, session: &Session, instruction: &Instruction) -> Result<()> {
        let Instruction { keyword, arguments, flags, .. } = instruction;
        match (*keyword, flags.first()) {
            _ if IGNORED.contains(keyword) => {}
            (_, Some((flag, _))) => bail!("{keyword} has no flag --{flag}: remove it"),
            ("ARG", _) => self.declare(session, arguments)?,
            ("ENV", _) => {
                let variables = assignments(arguments, &self.scope())?;
                self.state.defaults.env.extend(variables);
            }
            ("WORKDIR", _) => self.change_directory(instruction)?,
            ("USER", _) => {
                let is_one_word = words::split(arguments, self.escape).len() == 1;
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

    fn declare(&mut self, session: &Session, arguments: &str) -> Result<()> {
        for word in words::split(arguments, self.escape) {
            let argument = session.argument(word, &self.scope())?;
            self.state.args.extend(argument);
        }
        Ok(())
    }

    fn change_directory(&mut self, instruction: &Instruction) -> Result<()> {
        let path = self.state.absolute(&self.scope().expand(&instruction.arguments)?);
        self.state.defaults.working_dir = Some(path.clone());
        if path != "/" {
            let owner = self.state.defaults.user.clone();
            self.add_step(instruction, Action::MakeDirectory { path, owner })?;
        }
        Ok(())
    }

    fn command(&mut self, instruction: &Instruction) -> Vec<String> {
        self.state.has_own_command = true;
        instruction.exec_form().unwrap_or_else(|| self.state.in_shell(&instruction.arguments))
    }
}

/// Parses `ENV A=1 B=2`, in which no value sees another, or the older `ENV A the rest of the line`.
fn assignments(arguments: &str, scope: &Scope) -> Result<Vec<(String, String)>> {
    const REMEDY: &str = "write ENV NAME=VALUE, and quote a value that has spaces";
    let assign = |name, value| {
        let name = scope.expand(name)?;
        ensure!(!name.is_empty(), "a variable has no name: {REMEDY}");
        let value = scope.expand(value)?;
        environment::check_variable(&name, &value)?;
        Ok((name, value))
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
