//! Commands as the agent takes them.

use aenv_guest_protocol::process::{Config, Start};
use anyhow::{Context, Result};

/// Formats a command for the log. A shell's script is shown without the shell.
pub(crate) fn shown(argv: &[String]) -> String {
    match argv {
        [] => "nothing, and wait until it is ready".into(),
        [.., flag, script] if flag == "-c" => {
            script.split_once("':$PATH; ").map_or(script.as_str(), |(_, command)| command).into()
        }
        words => words.join(" "),
    }
}

pub(crate) fn request(argv: &[String]) -> Result<Start> {
    let (program, args) = argv.split_first().context("the command is empty: name a program")?;
    let process = Config { cmd: program.clone(), args: args.into(), ..Config::default() };
    Ok(Start { process, stdin: Some(false), ..Start::default() })
}

#[cfg(test)]
mod tests {
    use aenv_build_plan::login_shell;

    use super::*;

    #[test]
    fn a_path_stays_text_and_comes_first() {
        let path = "/it's/$(bin)";
        let argv = login_shell("echo \"$PATH\"", &[("PATH".into(), path.into())].into());
        let output = std::process::Command::new("/bin/sh").args(&argv[2..]).output().unwrap();
        assert!(output.stdout.starts_with(format!("{path}:").as_bytes()));
        assert_eq!(shown(&argv), "echo \"$PATH\"");
    }
}
