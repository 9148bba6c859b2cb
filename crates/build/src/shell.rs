//! Commands as the agent takes them.

use aenv_guest_protocol::process::{Config, Start};
use anyhow::{Context, Result};

/// Formats a command for the log. A shell's script is shown without the shell.
pub(crate) fn shown(argv: &[String]) -> String {
    match argv {
        [] => "nothing, and wait until it is ready".into(),
        [.., flag, script] if flag == "-c" => script.clone(),
        words => words.join(" "),
    }
}

pub(crate) fn request(argv: &[String]) -> Result<Start> {
    let (program, args) = argv.split_first().context("the command is empty: name a program")?;
    let process = Config { cmd: program.clone(), args: args.into(), ..Config::default() };
    Ok(Start { process, stdin: Some(false), ..Start::default() })
}
