//! E2B's five instructions, as the steps of a plan.

use std::collections::BTreeSet;

use aenv_build_plan::{
    Action, Budget, Mode, Run, Source, Step, Syntax, Target, expand, login_shell, platform_args,
};
use aenv_guest_protocol::build::DEFAULT_USER;
use aenv_guest_protocol::{DEFAULT_PATH, environment};
use aenv_types::{Defaults, Id};
use anyhow::{Context as _, Result, bail};
use serde::Deserialize;
use utoipa::ToSchema;

use super::dockerfile::needs_bash;

/// The key for an upload. A client's hash covers its files and their names, so it cannot be checked against the tar.
pub(super) fn upload_key(hash: &str) -> Id {
    Id::derived(&[b"e2b", hash.as_bytes()])
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Instruction {
    /// `COPY`, `ENV`, `RUN`, `USER` or `WORKDIR`.
    #[serde(rename = "type")]
    kind: String,
    args: Option<Vec<String>>,
    files_hash: Option<String>,
    force: Option<bool>,
}

impl Instruction {
    pub(super) fn first_argument_if(&self, kind: &str) -> Option<&str> {
        self.args.as_ref()?.first().filter(|_| self.kind.eq_ignore_ascii_case(kind)).map(String::as_str)
    }
}

/// The state after the instructions so far.
#[derive(Default)]
pub(super) struct Context {
    pub(super) defaults: Defaults,
    pub(super) steps: Vec<Step>,
    accounts: BTreeSet<String>,
    budget: Budget,
    /// An instruction that makes no step hands this on to the next that does.
    force: bool,
    /// Set while the instructions are a Dockerfile's, which have Docker's meaning.
    dockerfile: Option<InDockerfile>,
}

#[derive(Default)]
struct InDockerfile {
    /// Whether a command so far has shown that the Dockerfile's `SHELL` is bash.
    uses_bash: bool,
    /// The variables that the Dockerfile has set. The SDKs send its `ARG`s as such too.
    variables: BTreeSet<String>,
}

impl Context {
    pub(super) fn new(defaults: Defaults) -> Self {
        Self { defaults, ..Self::default() }
    }

    pub(super) fn enter_dockerfile(&mut self) {
        self.dockerfile = Some(InDockerfile::default());
        // E2B's own images build as root, and so does our `base`, which stands in for them.
        self.defaults.user.take_if(|user| user == DEFAULT_USER);
        self.defaults.working_dir.get_or_insert_with(|| "/".into());
    }

    pub(super) fn leave_dockerfile(&mut self) {
        self.dockerfile = None;
    }

    /// The arguments that run one of a Dockerfile's commands.
    pub(super) fn in_shell(&mut self, command: &str) -> Vec<String> {
        let uses_bash = self.dockerfile.as_mut().is_some_and(|dockerfile| {
            dockerfile.uses_bash |= needs_bash(command);
            dockerfile.uses_bash
        });
        if uses_bash && self.defaults.shell.is_empty() {
            return ["/bin/bash", "-c", command].map(Into::into).into();
        }
        self.defaults.in_shell(command)
    }

    pub(super) fn follow(&mut self, instruction: &Instruction, place: &str) -> Result<()> {
        let kind = instruction.kind.to_uppercase();
        let args = instruction.args.as_deref().unwrap_or_default();
        let optional = |index: usize| args.get(index).filter(|arg| !arg.is_empty());
        self.force |= instruction.force == Some(true);
        match (kind.as_str(), args) {
            ("RUN", [command] | [command, _]) => {
                let (argv, fallback) = match self.dockerfile {
                    Some(_) => (self.in_shell(command), Some(login_shell(command))),
                    None => (login_shell(command), None),
                };
                let Defaults { env, user, working_dir, .. } = &self.defaults;
                let run = Run {
                    argv,
                    fallback,
                    is_container: self.dockerfile.is_some(),
                    env: env.clone(),
                    user: optional(1).or(user.as_ref()).cloned(),
                    working_dir: working_dir.clone(),
                    has_services: true,
                    ..Run::default()
                };
                self.add(place, &format!("RUN {command}"), Action::Run(run))?;
            }
            ("COPY" | "ADD", [source, target, ..]) => {
                let hash = instruction.files_hash.as_ref().context("COPY needs a filesHash")?;
                let octal = |mode: &String| {
                    let parsed = u32::from_str_radix(mode, 8).ok().filter(|mode| *mode <= 0o7777);
                    parsed
                        .map(Mode::Bits)
                        .with_context(|| format!("{mode:?} is no mode: use octal digits, such as 0644"))
                };
                let owner = optional(2).map(|owner| self.expand(owner)).transpose()?;
                let usual_owner = self.defaults.user.clone().filter(|_| self.dockerfile.is_none());
                let action = Action::Copy {
                    source: Source::Upload { key: upload_key(hash), select: Some(source.clone()) },
                    target: Target {
                        path: self.absolute(target)?,
                        owner: owner.or(usual_owner).or(Some("0".into())),
                        mode: optional(3).map(octal).transpose()?,
                    },
                };
                self.add(place, &format!("COPY {source} {target}"), action)?;
            }
            ("ENV" | "ARG", pairs) if pairs.len().is_multiple_of(2) => {
                // All values are expanded before any is set, so none can refer to another in the same instruction.
                let mut values = Vec::new();
                for [name, value] in pairs.as_chunks().0 {
                    let mut value = self.expand(value)?;
                    if let Some(dockerfile) = &mut self.dockerfile {
                        // A bare `ARG` arrives as an empty value. It keeps what an earlier one or the platform gave.
                        let is_known = !dockerfile.variables.insert(name.clone());
                        let earlier = self.defaults.env.get(name).filter(|_| is_known).cloned();
                        if value.is_empty() {
                            value = earlier.or_else(|| platform_args().remove(name)).unwrap_or_default();
                        }
                    }
                    environment::check_variable(name, &value)?;
                    values.push((name.clone(), value));
                }
                self.defaults.env.extend(values);
            }
            ("WORKDIR", [path]) => {
                let path = format!("/{}", self.absolute(path)?.trim_matches('/'));
                if path != "/" {
                    let action =
                        Action::MakeDirectory { path: path.clone(), owner: self.defaults.user.clone() };
                    self.add(place, &format!("WORKDIR {path}"), action)?;
                }
                self.defaults.working_dir = Some(path);
            }
            ("USER", [user, ..]) if self.dockerfile.is_some() => match self.expand(user)? {
                user if user == DEFAULT_USER => self.become_default_user(place)?,
                user => self.defaults.user = Some(user),
            },
            ("USER", [user, ..]) => self.become_user(self.expand(user)?, place, &format!("USER {user}"))?,
            ("RUN" | "COPY" | "ADD" | "ENV" | "ARG" | "WORKDIR" | "USER", _) => {
                bail!("{kind} cannot take {} arguments", args.len());
            }
            _ => bail!("{kind:?} is unknown: use COPY, ENV, RUN, USER or WORKDIR"),
        }
        Ok(())
    }

    pub(super) fn become_user(&mut self, user: String, place: &str, title: &str) -> Result<()> {
        let name = user.split(':').next().unwrap_or_default().to_owned();
        if name != "root" && name.parse::<u32>().is_err() && self.accounts.insert(name.clone()) {
            self.add(place, title, Action::AddUser { name })?;
        }
        self.defaults.user = Some(user);
        Ok(())
    }

    /// Unlike [`Self::become_user`], this gives no `sudo` to an account that exists.
    pub(super) fn become_default_user(&mut self, place: &str) -> Result<()> {
        if self.accounts.insert(DEFAULT_USER.into()) {
            self.add(place, &format!("USER {DEFAULT_USER}"), Action::AddDefaultUser)?;
        }
        self.defaults.user = Some(DEFAULT_USER.into());
        Ok(())
    }

    fn add(&mut self, place: &str, title: &str, action: Action) -> Result<()> {
        let step = Step { place: place.into(), title: title.into(), action, force: self.force };
        self.budget.charge_step(&step)?;
        self.steps.push(step);
        Ok(())
    }

    fn home(&self) -> String {
        match self.defaults.user.as_deref().and_then(|user| user.split(':').next()) {
            None | Some("root" | "0") => "/root".into(),
            Some(name) => format!("/home/{name}"),
        }
    }

    pub(super) fn expand(&self, text: &str) -> Result<String> {
        let lookup = |name: &str| match (self.defaults.env.get(name), name) {
            (None, "PATH") => Some(DEFAULT_PATH.into()),
            (None, "HOME") if self.dockerfile.is_none() => Some(self.home()),
            (value, _) => value.cloned(),
        };
        expand(text, Syntax::Argument, &lookup, &self.budget)
    }

    /// A trailing slash, which makes a target a directory, is kept.
    fn absolute(&self, path: &str) -> Result<String> {
        let path = self.expand(path)?;
        let start = match &self.defaults.working_dir {
            _ if path.starts_with('/') => String::new(),
            Some(directory) => directory.clone(),
            None => self.home(),
        };
        self.budget.charge(start.len())?;
        let mut parts = Vec::new();
        for part in start.split('/').chain(path.split('/')).filter(|part| !["", "."].contains(part)) {
            if part == ".." { _ = parts.pop() } else { parts.push(part) }
        }
        parts.extend(path.rsplit('/').next().filter(|last| ["", ".", ".."].contains(last)).map(|_| ""));
        Ok(format!("/{}", parts.join("/")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(instructions: &[(&str, &[&str])]) -> Result<Context> {
        let mut context = Context::default();
        for (kind, args) in instructions {
            let instruction = serde_json::json!({"type": kind, "args": args, "filesHash": "0"});
            context.follow(&serde_json::from_value(instruction).unwrap(), "here")?;
        }
        Ok(context)
    }

    #[test]
    fn a_target_is_found_from_the_working_directory_or_else_from_home() {
        for (directory, given, expected) in [
            (None, "a", "/home/ada/a"),
            (None, "$HOME/", "/home/ada/"),
            (Some("/srv/"), ".", "/srv/"),
            (Some("work"), "../a//b", "/home/ada/a/b"),
            (Some("/"), "/..", "/"),
        ] {
            let mut context = follow(&[("USER", &["ada:staff"])]).unwrap();
            context.defaults.working_dir = directory.map(|path| context.absolute(path).unwrap());
            assert_eq!(context.absolute(given).unwrap(), expected);
        }
    }

    #[test]
    fn only_what_may_change_files_is_a_step() {
        let idle: [(_, &[_]); 4] =
            [("env", &["WHO", "ada"]), ("USER", &["root"]), ("USER", &["1000"]), ("WORKDIR", &["/"])];
        let context = follow(&[&idle[..], &[("USER", &["$WHO"]), ("USER", &["ada"])]].concat()).unwrap();
        let actions: Vec<_> = context.steps.into_iter().map(|step| step.action).collect();
        assert_eq!(actions, [Action::AddUser { name: "ada".into() }]);
    }

    #[test]
    fn a_short_recipe_cannot_make_a_huge_plan() {
        let refusal = |doublings, last: (&'static str, &'static [&'static str]), count| {
            let mut instructions: Vec<(&str, &[&str])> = vec![("ENV", &["A", "xxxxxxxxxxxxxxxx"])];
            instructions.extend(std::iter::repeat_n(("ENV", &["A", "$A$A"][..]), doublings));
            instructions.extend(std::iter::repeat_n(last, count));
            follow(&instructions).err().unwrap().to_string()
        };
        assert!(refusal(40, ("RUN", &["true"]), 1).contains("128 KiB"));
        assert!(refusal(12, ("RUN", &["true"]), 1000).contains("32 MiB"));
        assert!(refusal(12, ("WORKDIR", &["$A"]), 1000).contains("32 MiB"));
    }

    #[test]
    fn a_malformed_instruction_is_refused() {
        let faults: [(_, &[_]); 5] = [
            ("RUN", &[]),
            ("ENV", &["A"]),
            ("ENV", &["A=", ""]),
            ("COPY", &["a", "b", "", "9"]),
            ("EXPOSE", &["1"]),
        ];
        assert!(faults.iter().all(|fault| follow(&[*fault]).is_err()));
    }
}
