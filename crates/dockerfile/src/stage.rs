//! What each instruction does to its stage. `RUN` and `COPY` have files of their own.

use std::collections::VecDeque;

use aenv_build_plan::{Action, Base, Budget, Launch, Step};
use aenv_guest_protocol::{DEFAULT_PATH, environment};
use aenv_types::Defaults;
use anyhow::{Context, Result, bail, ensure};

use crate::container::{self, FOR_CONTAINERS};
use crate::session::Session;
use crate::syntax::{self, Instruction, Line};
use crate::text::components;
use crate::words::{self, Scope, Variables};

/// Everything but files that a stage passes on to a stage that starts from it.
#[derive(Clone)]
pub(crate) struct State {
    pub(crate) defaults: Defaults,
    args: Variables,
    /// The directories that `VOLUME` names. Docker makes them when a container starts.
    pub(crate) volumes: Vec<(Line, String)>,
    /// Whether `ENTRYPOINT` or `CMD` is the Dockerfile's, and not just its image's.
    has_own_command: bool,
}

impl State {
    pub(crate) fn of_image(mut defaults: Defaults) -> Self {
        defaults.env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        Self { defaults, args: Variables::new(), volumes: Vec::new(), has_own_command: false }
    }

    /// Charges the budget for one more copy of this state.
    pub(crate) fn charge_to(&self, budget: &Budget) -> Result<()> {
        let Defaults { env, user, working_dir, entrypoint, cmd, shell, on_build, container } = &self.defaults;
        budget.charge_variables(&container.labels)?;
        budget.charge_strings(container.exposed_ports.iter().chain(&container.volumes))?;
        budget.charge_strings(
            container
                .health_check
                .iter()
                .flat_map(|check| check.test.iter().flatten())
                .chain(&container.stop_signal),
        )?;
        budget.charge_variables(env)?;
        budget.charge_variables(&self.args)?;
        budget.charge_strings(on_build.iter().chain(self.volumes.iter().map(|(_, path)| path)))?;
        budget.charge_strings(shell.iter().chain(user).chain(working_dir).chain(entrypoint).chain(cmd))
    }

    /// See [`Scope`].
    pub(crate) fn variables(&self) -> Variables {
        self.defaults.env.clone().into_iter().chain(self.args.clone()).collect()
    }

    pub(crate) fn working_dir(&self) -> &str {
        self.defaults.working_dir.as_deref().unwrap_or("/")
    }

    /// Resolves `path` against the working directory. The result ends with a slash only if it is the root.
    pub(crate) fn absolute(&self, path: &str) -> String {
        let start = if path.starts_with('/') { "" } else { self.working_dir() };
        format!("/{}", components(&format!("{start}/{path}")).join("/"))
    }

    /// A `CMD` that is only the image's is usually a shell, and is not worth starting.
    pub(crate) fn launch(&self) -> Launch {
        match self.defaults.start() {
            start if self.has_own_command && start.argv.is_empty() => Launch::Nothing,
            start if self.has_own_command => Launch::Start(start),
            _ if self.defaults.entrypoint.is_empty() => Launch::Inherit,
            start => Launch::InheritOr(start),
        }
    }
}

/// A stage while it is planned.
pub(crate) struct Stage<'a> {
    pub(crate) base: Base,
    pub(crate) state: State,
    pub(crate) steps: Vec<Step>,
    /// The instructions that have not been applied yet.
    pub(crate) remaining: VecDeque<Instruction>,
    /// `ENTRYPOINT` drops a `CMD` that the stage only inherited.
    has_set_cmd: bool,
    escape: char,
    budget: &'a Budget,
}

impl<'a> Stage<'a> {
    /// The `ONBUILD` instructions of the base come first, and count as being on the line of `from`.
    pub(crate) fn new(
        (base, mut state): (Base, State),
        from: Line,
        body: &[Instruction],
        escape: char,
        budget: &'a Budget,
    ) -> Result<Self> {
        let triggers = std::mem::take(&mut state.defaults.on_build);
        let triggers = triggers.iter().map(|text| syntax::trigger(text, from));
        let remaining = triggers.chain(body.iter().cloned().map(Ok)).collect::<Result<_>>()?;
        Ok(Self { base, state, steps: Vec::new(), remaining, has_set_cmd: false, escape, budget })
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
            _ if FOR_CONTAINERS.contains(keyword) => {
                let mut defaults = std::mem::take(&mut self.state.defaults.container);
                container::apply(&mut defaults, instruction, &self.scope())?;
                self.state.defaults.container = defaults;
            }
            (_, Some((flag, _))) => bail!("{keyword} has no flag --{flag}: remove it"),
            ("ARG", _) => self.declare(session, arguments)?,
            ("ENV", _) => {
                for (name, value) in words::assignments("ENV", arguments, &self.scope())? {
                    environment::check_variable(&name, &value)?;
                    self.state.args.remove(&name);
                    self.state.defaults.env.insert(name, value);
                }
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
                self.state.defaults.shell =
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
            ("VOLUME", _) => {
                let split = || words::split(arguments, self.escape).into_iter().map(Into::into).collect();
                for word in instruction.exec_form().unwrap_or_else(split) {
                    let path = self.state.absolute(&format!("/{}", self.scope().expand(&word)?));
                    self.state.defaults.container.volumes.insert(path.clone());
                    self.state.volumes.push((instruction.line, path));
                }
            }
            _ => {
                let trigger = instruction.with_heredocs();
                syntax::trigger(&trigger, instruction.line)?;
                self.state.defaults.on_build.push(trigger);
            }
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
        instruction.exec_form().unwrap_or_else(|| self.state.defaults.in_shell(&instruction.arguments))
    }
}
