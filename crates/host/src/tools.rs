//! Finding and running the host's programs.

use std::io;
use std::path::PathBuf;
use std::process::Command;

/// Runs `command` and returns its standard output. If it fails, the error quotes its standard error.
pub fn run(command: &mut Command) -> io::Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .map_err(|error| io::Error::other(format!("cannot run {program} (see `aenv doctor`): {error}")))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("{program} failed: {}", stderr.trim())));
    }
    Ok(output.stdout)
}

/// Looks on `PATH`, and then in the `sbin` directories, which `PATH` often lacks.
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
