//! The variables that systemd gives the server.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use aenv_client::local::{DEFAULT_HOME, read_text};
use anyhow::{Context, Result};

use crate::home::Home;

const FILE: &str = "/etc/default/aenv";

/// If `home` is the service's, executes this command again with those of the service's variables that are not yet set.
pub(crate) fn reexec_with_service_variables(home: &Home) -> Result<()> {
    let text = read_text(Path::new(FILE)).unwrap_or_default();
    let unset: Vec<_> = assignments(&text).filter(|(name, _)| std::env::var_os(name).is_none()).collect();
    if unset.is_empty() || home.root() != Path::new(DEFAULT_HOME) {
        return Ok(());
    }
    let error = Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).envs(unset).exec();
    Err(error).with_context(|| format!("cannot run with the variables in {FILE}"))
}

fn assignments(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| {
        let (name, value) = line.split_once('=').map(|(name, value)| (name.trim(), value.trim()))?;
        let is_name = !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        let quoted = ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
        is_name.then_some((name, quoted.unwrap_or(value)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_quotes_and_spaces_are_read_as_systemd_reads_them() {
        let found = Vec::from_iter(assignments("# A=1\r\n;B=2\r\n\r\n C = 'a b' \r\nD=\"x=y\"\nE=\n=f\nG"));
        assert_eq!(found, [("C", "a b"), ("D", "x=y"), ("E", "")]);
    }
}
