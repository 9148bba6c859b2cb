//! `sudo`, for an image that has none: E2B's users count on it, and a build may have no package to install.
//!
//! It is a set-user-ID copy of this program. Installing the real sudo replaces it, and both read `/etc/sudoers.d`.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use aenv_guest_protocol::DEFAULT_PATH;
use rustix::process::{Gid, geteuid, getgid, getuid};

use crate::account::Accounts;
use crate::error::Context;
use crate::os;

const PROGRAM: &str = "/usr/bin/sudo";
const GRANTS: &str = "/etc/sudoers.d";
const KEPT: [&str; 6] = ["TERM", "COLORTERM", "LANG", "LANGUAGE", "LC_ALL", "TZ"];

pub(crate) fn allow(name: &str) -> io::Result<()> {
    fs::create_dir_all(GRANTS)?;
    fs::write(grant_file(name), grant(name))?;
    fs::set_permissions(grant_file(name), Permissions::from_mode(0o440))?;
    if env::split_paths(DEFAULT_PATH).any(|directory| directory.join("sudo").exists()) {
        return Ok(());
    }
    fs::create_dir_all("/usr/bin")?;
    fs::copy("/proc/self/exe", PROGRAM)?;
    fs::set_permissions(PROGRAM, Permissions::from_mode(0o4755))
}

/// The real sudo ignores a file with a dot in its name.
fn grant_file(name: &str) -> PathBuf {
    Path::new(GRANTS).join(format!("aenv-{}", name.replace('.', "+")))
}

fn grant(name: &str) -> String {
    format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL\n")
}

pub(crate) fn is_called() -> bool {
    getuid() != geteuid() || env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("sudo"))
}

pub(crate) fn main() -> ! {
    let Err(error) = Request::parse(env::args_os().skip(1)).and_then(Request::run);
    eprintln!("sudo: {error}");
    std::process::exit(1)
}

#[derive(Debug, Default, PartialEq)]
struct Request {
    user: Option<String>,
    keeps_all: bool,
    kept: Vec<String>,
    set: Vec<(String, String)>,
    is_login: bool,
    wants_shell: bool,
    command: Vec<OsString>,
}

impl Request {
    fn parse(mut words: impl Iterator<Item = OsString>) -> io::Result<Self> {
        let mut request = Self::default();
        while let Some(word) = words.next() {
            let mut value = |attached: &str| match attached {
                "" => words.next().map(|word| word.to_string_lossy().into_owned()),
                attached => Some(attached.into()),
            };
            let text = word.to_str().unwrap_or_default();
            match text.split_once('=').unwrap_or((text, "")) {
                ("--", _) => break,
                ("--user", user) => request.user = value(user),
                ("--preserve-env", "") => request.keeps_all = true,
                ("--preserve-env", names) => request.kept.extend(names.split(',').map(Into::into)),
                ("--login", _) => request.is_login = true,
                ("--shell", _) => request.wants_shell = true,
                ("--non-interactive" | "--set-home" | "--stdin" | "--validate", _) => {}
                _ if let Some(letters) = text.strip_prefix('-') => {
                    let (flags, user) =
                        letters.split_once('u').map_or((letters, None), |(a, b)| (a, Some(b)));
                    if !flags.chars().all(|flag| "EHSiknsv".contains(flag)) {
                        let message = format!("this small one lacks {text}: install the sudo package");
                        return Err(io::Error::other(message));
                    }
                    request.user = user.and_then(value).or(request.user);
                    request.keeps_all |= flags.contains('E');
                    request.is_login |= flags.contains('i');
                    request.wants_shell |= flags.contains('s');
                }
                (name, value) if name != text && !name.contains('/') => {
                    request.set.push((name.into(), value.into()))
                }
                _ => {
                    request.command.push(word);
                    break;
                }
            }
        }
        request.command.extend(words);
        Ok(request)
    }

    fn run(self) -> io::Result<Infallible> {
        let accounts = Accounts::load();
        let caller = accounts.user_name(getuid().as_raw());
        let is_granted = || fs::read_to_string(grant_file(&caller)).is_ok_and(|text| text == grant(&caller));
        if !getuid().is_root() && !is_granted() {
            let message = format!("{caller} may not use it: install the sudo package, and set that up");
            return Err(io::Error::other(message));
        }
        let wanted = self.user.as_deref().unwrap_or("root").trim_start_matches('#');
        let account =
            accounts.find(wanted).ok_or_else(|| io::Error::other(format!("unknown user {wanted}")))?;
        let shell = os::shell();
        let mut argv = Vec::<OsString>::new();
        if self.is_login || self.wants_shell {
            argv.extend([shell].into_iter().chain(self.is_login.then_some("-l")).map(Into::into));
            argv.extend(
                ["-c", r#""$@""#, shell].map(Into::into).into_iter().filter(|_| !self.command.is_empty()),
            );
        }
        argv.extend(self.command);
        // With no command, as in `sudo -v`, the caller only asks whether it may use sudo.
        let Some((program, arguments)) = argv.split_first() else { std::process::exit(0) };

        let is_kept = |name: &OsString| {
            KEPT.iter().any(|kept| name == kept) || self.kept.iter().any(|kept| name == &**kept)
        };
        let mut command = Command::new(program);
        command.args(arguments).env_clear();
        command.envs(env::vars_os().filter(|(name, _)| self.keeps_all || is_kept(name)));
        command.env("PATH", DEFAULT_PATH).env("HOME", &account.home).env("SHELL", shell);
        command.env("USER", &account.name).env("LOGNAME", &account.name).env("SUDO_USER", caller);
        command.env("SUDO_UID", getuid().as_raw().to_string()).env("SUDO_GID", getgid().as_raw().to_string());
        if self.is_login && account.home.is_dir() {
            command.current_dir(&account.home);
        }
        let groups: Vec<_> = account.groups.iter().copied().map(Gid::from_raw).collect();
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_gid(Gid::from_raw(account.gid))?;
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(account.uid))?;
        Err(command.envs(self.set).exec()).context(program.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_end_where_the_command_starts() {
        let parse = |line: &str| Request::parse(line.split(' ').map(Into::into));
        let expected = Request {
            user: Some("app".into()),
            keeps_all: true,
            set: vec![("A".into(), "b=c".into())],
            command: ["env", "-i", "D=e"].map(Into::into).into(),
            ..Request::default()
        };
        for options in ["-E -u app", "-nEu app", "-Euapp", "--user=app --preserve-env"] {
            assert_eq!(parse(&format!("{options} A=b=c env -i D=e")).unwrap(), expected, "{options}");
        }
        assert!(parse("--chroot=/ true").is_err());
    }
}
