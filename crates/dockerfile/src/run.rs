//! `RUN`.

use std::collections::HashMap;

use aenv_build_plan::{Action, Run};
use anyhow::{Context, Result, bail, ensure};

use crate::planner::Planner;
use crate::stage::Stage;
use crate::syntax::Instruction;

/// Saves `$1` where no template keeps it, and gives it to the interpreter in the remaining arguments.
const INTERPRET: &str = r#"printf %s "$1" >/dev/shm/script && shift && exec "$@" /dev/shm/script"#;

impl Stage<'_> {
    pub(crate) fn run(&mut self, planner: &mut Planner, instruction: &Instruction) -> Result<()> {
        for (flag, value) in &instruction.flags {
            let expanded = self.scope(planner).expand(value)?;
            match (flag.as_str(), expanded.as_str()) {
                // A step has a machine to itself, with the network and every privilege.
                ("network", "default" | "host") | ("security", "sandbox" | "insecure") => {}
                ("mount", options) => self.mount(planner, instruction, options)?,
                _ => bail!("RUN --{flag}={value} is not supported: remove the flag"),
            }
        }
        let argv = instruction.exec_form().unwrap_or_else(|| self.shell_form(instruction));
        ensure!(!argv.is_empty(), "RUN has no command: add one, or remove it");
        let run = Run {
            argv,
            env: planner.proxy_args().into_iter().chain(self.state.variables()).collect(),
            user: self.state.defaults.user.clone(),
            working_dir: Some(self.state.working_dir().into()),
            has_services: false,
        };
        self.add_step(planner, instruction, Action::Run(run))
    }

    fn shell_form(&self, Instruction { arguments, heredocs, .. }: &Instruction) -> Vec<String> {
        match &heredocs[..] {
            [script] if arguments.split_whitespace().collect::<String>() == script.opener => {
                interpreted(&script.body).unwrap_or_else(|| self.state.in_shell(&script.body))
            }
            // They are the shell's to read.
            _ => {
                let documents = heredocs.iter().flat_map(|heredoc| ["\n", &heredoc.body, &heredoc.name]);
                self.state.in_shell(&[arguments.as_str()].into_iter().chain(documents).collect::<String>())
            }
        }
    }

    /// A command must work with whatever its cache holds, so an ordinary directory can stand for one.
    fn mount(&mut self, planner: &mut Planner, instruction: &Instruction, options: &str) -> Result<()> {
        let options: HashMap<_, _> = options.split(',').filter_map(|option| option.split_once('=')).collect();
        match options.get("type").copied().unwrap_or("bind") {
            "cache" if !options.contains_key("from") => {}
            "cache" => bail!("a cache mount with from= is not supported: COPY --from the files first"),
            "bind" => bail!("RUN --mount=type=bind is not supported: COPY the files first"),
            kind @ ("secret" | "ssh") => {
                bail!(
                    "RUN --mount=type={kind} is not supported: fetch what needs it beforehand, and COPY that"
                )
            }
            kind => bail!("RUN --mount=type={kind} is not supported: use an ordinary directory"),
        }
        let target = ["target", "dst", "destination"].iter().find_map(|key| options.get(key));
        let path = self.state.absolute(target.context("the mount has no target: add target=DIR")?);
        let owner = options.get("uid").map(|uid| format!("{uid}:{}", options.get("gid").unwrap_or(&"0")));
        let line = instruction.line;
        planner
            .warnings
            .push(format!("{line}: the cache {path} is an ordinary directory, which keeps its files"));
        self.add_step(planner, instruction, Action::MakeDirectory { path, owner })
    }
}

/// The command for a script that starts with `#!`. As for the kernel, all after the interpreter is one argument.
fn interpreted(script: &str) -> Option<Vec<String>> {
    let interpreter = script.lines().next()?.strip_prefix("#!")?.trim().splitn(2, [' ', '\t']).map(str::trim);
    Some(["/bin/sh", "-c", INTERPRET, "sh", script].into_iter().chain(interpreter).map(Into::into).collect())
}
