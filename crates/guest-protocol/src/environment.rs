//! Linux's limits on a program's arguments and environment.
//!
//! `execve` refuses what is over them, so one variable that is too large makes every command fail. Whatever takes
//! variables from a user checks them here first.

use std::collections::BTreeMap;

/// The longest argument or `NAME=VALUE`. Linux's `MAX_ARG_STRLEN` also counts the NUL at its end.
pub const MAX_STRING: usize = (128 << 10) - 1;
/// The limit on arguments and variables together. Linux allows a quarter of the stack's 8 MiB.
const MAX_COMMAND: usize = 2 << 20;
/// The limit on the variables that every command gets. The other half is left for the command's own.
const MAX_DEFAULTS: usize = MAX_COMMAND / 2;
/// Linux counts a NUL and a pointer with each string.
const STRING_OVERHEAD: usize = 9;

pub type Variables = BTreeMap<String, String>;

/// Says why an argument or a variable would stop a program from starting, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// Checks a variable that a user sets.
pub fn check_variable(name: &str, value: &str) -> Result<(), Error> {
    if name.is_empty() || name.contains('=') {
        return Err(Error(format!("{} cannot name a variable: use text without '='", quoted(name))));
    }
    check_string(name, value)
}

/// Checks the variables that every command of a sandbox will get.
pub fn check_defaults(variables: &Variables) -> Result<(), Error> {
    if size_of_variables(variables) > MAX_DEFAULTS {
        return Err(Error("the environment is over the limit of 1 MiB: pass large values as files".into()));
    }
    variables.iter().try_for_each(|(name, value)| check_string(name, value))
}

/// Checks the arguments and variables of one command.
pub fn check_command<'a>(argv: impl IntoIterator<Item = &'a str>, env: &Variables) -> Result<(), Error> {
    let mut size = size_of_variables(env);
    for length in argv.into_iter().map(str::len) {
        if length > MAX_STRING {
            let fault = "is over Linux's limit of 128 KiB: put it in a file";
            return Err(Error(format!("a command or an argument of {length} bytes {fault}")));
        }
        size += length + STRING_OVERHEAD;
    }
    if size > MAX_COMMAND {
        let fault = "are over Linux's limit of 2 MiB together: pass large values as files";
        return Err(Error(format!("the arguments and variables {fault}")));
    }
    env.iter().try_for_each(|(name, value)| check_string(name, value))
}

fn check_string(name: &str, value: &str) -> Result<(), Error> {
    let fault = if name.len() + "=".len() + value.len() > MAX_STRING {
        "is over Linux's limit of 128 KiB: pass a large value as a file"
    } else if name.contains('\0') || value.contains('\0') {
        "holds a NUL: encode it, or pass it as a file"
    } else {
        return Ok(());
    };
    Err(Error(format!("the variable {} {fault}", quoted(name))))
}

fn size_of_variables(variables: &Variables) -> usize {
    variables.iter().map(|(name, value)| name.len() + "=".len() + value.len() + STRING_OVERHEAD).sum()
}

fn quoted(name: &str) -> String {
    format!("{:?}", &name[..name.floor_char_boundary(100)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(target_os = "linux")]
    #[test]
    fn the_longest_variable_is_the_longest_that_linux_takes() {
        for (length, fits) in [(MAX_STRING - 2, true), (MAX_STRING - 1, false)] {
            let value = "x".repeat(length);
            assert_eq!(check_variable("A", &value).is_ok(), fits);
            assert_eq!(std::process::Command::new("true").env("A", &value).status().is_ok(), fits);
        }
    }

    #[test]
    fn many_small_strings_count_with_their_pointers() {
        let variables = |count| (0..count).map(|number| (format!("{number:05}"), String::new())).collect();
        assert!(check_defaults(&variables(60_000)).is_ok());
        assert!(check_defaults(&variables(90_000)).is_err());
        assert!(check_command(["a"; 1000], &variables(90_000)).is_ok());
        assert!(check_command(std::iter::repeat_n("a", 90_000), &variables(90_000)).is_err());
    }
}
