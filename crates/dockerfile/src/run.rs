//! `RUN`.

use std::collections::HashMap;

use aenv_build_plan::{Action, Run};
use anyhow::{Context, Result, bail, ensure};

use crate::session::Session;
use crate::stage::Stage;
use crate::syntax::Instruction;

/// Saves the script in `$1` to a tmpfs, which no template keeps, and runs the interpreter in the other arguments on it.
const INTERPRET: &str = r#"printf %s "$1" >/dev/shm/script && shift && exec "$@" /dev/shm/script"#;

pub(crate) fn apply(stage: &mut Stage, session: &mut Session, instruction: &Instruction) -> Result<()> {
    for (flag, value) in &instruction.flags {
        let expanded = stage.scope().expand(value)?;
        match (flag.as_str(), expanded.as_str()) {
            // A step has a machine to itself, with the network and every privilege.
            ("network", "default" | "host") | ("security", "sandbox" | "insecure") => {}
            ("mount", options) => mount(stage, session, instruction, options)?,
            _ => bail!("RUN --{flag}={value} is not supported: remove the flag"),
        }
    }
    let argv = instruction.exec_form().unwrap_or_else(|| shell_form(stage, instruction));
    ensure!(!argv.is_empty(), "RUN has no command: add one, or remove it");
    let run = Run {
        argv,
        env: session.proxy_args().into_iter().chain(stage.state.variables()).collect(),
        user: stage.state.defaults.user.clone(),
        working_dir: Some(stage.state.working_dir().into()),
        has_services: false,
    };
    stage.add_step(instruction, Action::Run(run))
}

fn shell_form(stage: &Stage, Instruction { arguments, heredocs, .. }: &Instruction) -> Vec<String> {
    match &heredocs[..] {
        [script] if arguments.split_whitespace().collect::<String>() == script.opener => {
            interpreted(&script.body).unwrap_or_else(|| stage.state.in_shell(&script.body))
        }
        // Other here-documents are passed on for the shell to read.
        _ => {
            let documents = heredocs.iter().flat_map(|heredoc| ["\n", &heredoc.body, &heredoc.name]);
            stage.state.in_shell(&[arguments.as_str()].into_iter().chain(documents).collect::<String>())
        }
    }
}

/// A cache mount becomes an ordinary directory. That is safe, because a command must work with any cache content.
fn mount(stage: &mut Stage, session: &mut Session, instruction: &Instruction, options: &str) -> Result<()> {
    let options: HashMap<_, _> = options.split(',').filter_map(|option| option.split_once('=')).collect();
    match options.get("type").copied().unwrap_or("bind") {
        "cache" if !options.contains_key("from") => {}
        "cache" => bail!("a cache mount with from= is not supported: COPY --from the files first"),
        "bind" => bail!("RUN --mount=type=bind is not supported: COPY the files first"),
        kind @ ("secret" | "ssh") => {
            bail!("RUN --mount=type={kind} is not supported: fetch what needs it beforehand, and COPY that")
        }
        kind => bail!("RUN --mount=type={kind} is not supported: use an ordinary directory"),
    }
    let target = ["target", "dst", "destination"].iter().find_map(|key| options.get(key));
    let path = stage.state.absolute(target.context("the mount has no target: add target=DIR")?);
    let owner = options.get("uid").map(|uid| format!("{uid}:{}", options.get("gid").unwrap_or(&"0")));
    let line = instruction.line;
    let warning = format!("{line}: the cache {path} is an ordinary directory, which keeps its files");
    session.warnings.push(warning);
    stage.add_step(instruction, Action::MakeDirectory { path, owner })
}

/// The command for a script that starts with `#!`. As for the kernel, all after the interpreter is one argument.
fn interpreted(script: &str) -> Option<Vec<String>> {
    let interpreter = script.lines().next()?.strip_prefix("#!")?.trim().splitn(2, [' ', '\t']).map(str::trim);
    Some(["/bin/sh", "-c", INTERPRET, "sh", script].into_iter().chain(interpreter).map(Into::into).collect())
}
