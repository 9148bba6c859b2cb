//! E2B's clients run everything in a login shell, and many profiles overwrite `PATH`. Docker reads no profile. So the
//! shell is made to put back the `PATH` that it was given, once it has read its profile.

use aenv_guest_protocol::DEFAULT_PATH;
use aenv_guest_protocol::environment::{MAX_STRING, Variables};
use aenv_guest_protocol::process::Config;

/// Holds the script, which keeps it out of the shell's arguments and so out of `ps` and of error messages.
const VARIABLE: &str = "AENV_RESTORE";
const EVALUATE: &str = r#"eval "${AENV_RESTORE-}""#;
/// What distributions' profiles add to the default.
const USUAL_EXTRAS: &str = "/usr/local/games:/usr/games:/snap/bin";

pub(super) fn is_login_shell(Config { cmd, args, .. }: &Config) -> bool {
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    cmd == "/bin/bash" && matches!(args[..], ["-l", "-c", _] | ["-i", "-l"])
}

/// Changes the arguments and variables of a login shell, so that it ends up with the `PATH` in `env`.
pub(super) fn keep_path(args: &mut [String], env: &mut Variables) {
    let Some(script) = env.get("PATH").map(|path| script(path)) else { return };
    // Linux would refuse what is nearly at its limit already.
    if args.iter().chain([&script]).any(|text| text.len() > MAX_STRING - 64) {
        return;
    }
    if let [_, _, command] = args {
        *command = format!("{EVALUATE}; {command}");
        env.insert(VARIABLE.into(), script);
    } else if crate::os::shell() == "/bin/bash" && !env.contains_key("PROMPT_COMMAND") {
        env.insert("PROMPT_COMMAND".into(), EVALUATE.into());
        env.insert(VARIABLE.into(), script + "; export -n PROMPT_COMMAND");
    } else {
        return;
    }
    // The profile itself needs the usual tools.
    if let Some(path) = env.get_mut("PATH").filter(|path| !path.split(':').any(|it| it == "/usr/bin")) {
        *path = format!("{path}:{DEFAULT_PATH}");
    }
}

/// What a profile has added, such as `~/.cargo/bin`, stays. It comes after the directories that `path` has put first.
fn script(path: &str) -> String {
    let directories: Vec<_> = path.split(':').collect();
    let is_default = |directory: &&str| DEFAULT_PATH.split(':').any(|default| default == *directory);
    let (first, rest) =
        directories.split_at(directories.iter().position(is_default).unwrap_or(directories.len()));
    let [first, rest] =
        [first, rest].map(|part| quoted(&part.iter().flat_map(|it| [*it, ":"]).collect::<String>()));
    let known = quoted(&format!("::{path}:{DEFAULT_PATH}:{USUAL_EXTRAS}:"));
    format!(
        r#"__left=$PATH: __added=; while [ -n "$__left" ]; do case {known} in *:"${{__left%%:*}}":*) ;; *) __added=$__added${{__left%%:*}}: ;; esac; __left=${{__left#*:}}; done; PATH={first}$__added{rest}; export PATH="${{PATH%:}}"; unset __left __added {VARIABLE}"#
    )
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_given_path_comes_back_as_text_with_what_the_profile_added() {
        for (given, after_profile, expected) in [
            ("/v/bin:/usr/bin:/last", "/usr/local/bin:/usr/bin:/usr/games", "/v/bin:/usr/bin:/last"),
            ("/v/bin:/usr/bin", "/home/a b:/usr/bin:/v/bin", "/v/bin:/home/a b:/usr/bin"),
            ("/it's/$(bin)/*", "/bin:/x", "/it's/$(bin)/*:/x"),
        ] {
            let command = format!(r#"{}; printf %s "$PATH""#, script(given));
            let shell = std::process::Command::new("/bin/sh")
                .args(["-c", &command])
                .env("PATH", after_profile)
                .output();
            assert_eq!(String::from_utf8(shell.unwrap().stdout).unwrap(), expected);
        }
    }
}
