//! The host's programs, run to their end.

use std::io;
use std::path::PathBuf;
use std::process::Command;

/// Runs a tool to its end and returns what it printed. A failure quotes its complaint.
pub fn run(command: &mut Command) -> io::Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .map_err(|error| io::Error::other(format!("cannot run {program} (see `aenv doctor`): {error}")))?;
    if !output.status.success() {
        return Err(io::Error::other(format!(
            "{program} failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    Ok(output.stdout)
}

/// Looks on `PATH`, and then where root's tools are, which `PATH` often lacks.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    directories
        .filter_map(|directory| std::path::absolute(directory.join(name)).ok())
        .find(|file| file.is_file())
}

/// A command for the host's tool `name`.
pub fn tool(name: &str) -> Command {
    Command::new(find_program(name).unwrap_or_else(|| name.into()))
}
