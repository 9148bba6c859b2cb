//! `RUN`.

use aenv_build_plan::{Action, Base, Run};
use aenv_types::Defaults;
use anyhow::{Result, bail, ensure};

use crate::mount;
use crate::session::Session;
use crate::stage::Stage;
use crate::syntax::Instruction;

/// Saves the script in `$1` to a tmpfs, which no template keeps, and runs the interpreter in the other arguments on it.
const INTERPRET: &str = r#"printf %s "$1" >/dev/shm/script && shift && exec "$@" /dev/shm/script"#;

fn mounts(stage: &Stage, instruction: &Instruction) -> Result<Vec<mount::Options>> {
    let written = instruction.flags.iter().filter(|(flag, _)| flag == "mount");
    written.map(|(_, options)| mount::Options::parse(options, &stage.scope())).collect()
}

/// The stages and the images that its mounts come from.
pub(crate) fn source_names(stage: &Stage, instruction: &Instruction) -> Result<Vec<String>> {
    Ok(mounts(stage, instruction)?.iter().filter_map(|mount| mount.get("from").map(Into::into)).collect())
}

/// `find_base` finds the stage or the image that a mount's `from` names.
pub(crate) fn apply(
    stage: &mut Stage,
    session: &mut Session,
    instruction: &Instruction,
    mut find_base: impl FnMut(&str) -> Result<Base>,
) -> Result<()> {
    let state = &stage.state;
    let mut run = Run {
        argv: instruction.exec_form().unwrap_or_else(|| shell_form(&state.defaults, instruction)),
        env: session.proxy_args().into_iter().chain(state.variables()).collect(),
        user: state.defaults.user.clone(),
        working_dir: Some(state.working_dir().into()),
        is_container: true,
        ..Run::default()
    };
    ensure!(!run.argv.is_empty(), "RUN has no command: add one, or remove it");
    for (flag, value) in instruction.flags.iter().filter(|(flag, _)| flag != "mount") {
        match (flag.as_str(), stage.scope().expand(value)?.as_str()) {
            // A step has a machine to itself, with the network and every privilege.
            ("network", "default" | "host") | ("security", "sandbox" | "insecure") => {}
            ("network", "none") => run.is_offline = true,
            _ => bail!("RUN --{flag}={value} is not supported: remove the flag"),
        }
    }
    for mount in mounts(stage, instruction)? {
        mount.add_to(&mut run, mount.get("from").map(&mut find_base).transpose()?, state, session)?;
    }
    stage.add_step(instruction, Action::Run(run))
}

fn shell_form(defaults: &Defaults, instruction: &Instruction) -> Vec<String> {
    match &instruction.heredocs[..] {
        [script] if instruction.arguments.split_whitespace().collect::<String>() == script.opener => {
            interpreted(&script.body).unwrap_or_else(|| defaults.in_shell(&script.body))
        }
        // Other here-documents are passed on for the shell to read.
        _ => defaults.in_shell(&instruction.with_heredocs()),
    }
}

/// The command for a script that starts with `#!`. As for the kernel, all after the interpreter is one argument.
fn interpreted(script: &str) -> Option<Vec<String>> {
    let interpreter = script.lines().next()?.strip_prefix("#!")?.trim().splitn(2, [' ', '\t']).map(str::trim);
    Some(["/bin/sh", "-c", INTERPRET, "sh", script].into_iter().chain(interpreter).map(Into::into).collect())
}
