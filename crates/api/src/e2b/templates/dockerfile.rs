//! Recognises the steps that E2B's SDKs have made of a Dockerfile, so that they can have Docker's meaning.
//!
//! The SDKs send a Dockerfile as plain steps. They put `USER root` and `WORKDIR /` before them. After them comes
//! `USER user` if the Dockerfile has no `USER`, and `WORKDIR /home/user` if it has no `WORKDIR`. Any further steps are
//! the program's own calls.

use std::ops::Range;

use aenv_guest_protocol::build::DEFAULT_USER;

use super::instruction::Instruction;

const DEFAULT_HOME: &str = "/home/user";
/// The commands that only bash has.
const BASH_COMMANDS: [&str; 9] =
    ["source", "[[", "declare", "function", "mapfile", "popd", "pushd", "readarray", "shopt"];

#[derive(Debug, PartialEq)]
pub(super) struct Outline {
    /// The steps that are the Dockerfile's instructions.
    pub(super) body: Range<usize>,
    pub(super) has_default_user: bool,
    pub(super) has_default_directory: bool,
}

impl Outline {
    /// If a Dockerfile has both `USER` and `WORKDIR`, nothing marks its end, and all steps count as its own.
    pub(super) fn of(steps: &[Instruction]) -> Option<Self> {
        let argument = |index: usize, kind| steps.get(index)?.first_argument_if(kind);
        (argument(0, "USER")? == "root" && argument(1, "WORKDIR")? == "/").then_some(())?;
        let first = |kind| (2..steps.len()).find(|index| argument(*index, kind).is_some());
        let (user, directory) = (first("USER")?, first("WORKDIR")?);

        let has_default_directory = user < directory && argument(directory, "WORKDIR") == Some(DEFAULT_HOME);
        let has_default_user = argument(user, "USER") == Some(DEFAULT_USER)
            && (directory < user || (has_default_directory && directory == user + 1))
            && !(2..user).filter_map(|index| argument(index, "RUN")).any(adds_default_user);
        let end = match (has_default_user, has_default_directory) {
            (true, _) => user,
            (false, true) => directory,
            (false, false) => steps.len(),
        };
        Some(Self { body: 2..end, has_default_user, has_default_directory })
    }

    /// The index of the first step that the program has added itself.
    pub(super) fn end(&self) -> usize {
        self.body.end + usize::from(self.has_default_user) + usize::from(self.has_default_directory)
    }
}

fn adds_default_user(script: &str) -> bool {
    script.split([';', '&', '|', '\n']).any(|command| {
        let has = |wanted| command.split_whitespace().any(|word| word == wanted);
        (has("useradd") || has("adduser")) && has(DEFAULT_USER)
    })
}

/// Whether a script cannot have been written for `sh`. The SDKs drop `SHELL`, so this is all that tells of it.
pub(super) fn needs_bash(script: &str) -> bool {
    let syntax = without_text(script);
    let is_bashs = |command: &str| {
        let keywords = ["if", "then", "else", "elif", "while", "until", "do", "!", "{"];
        let mut words = command.split_whitespace().skip_while(|word| keywords.contains(word));
        words.next().is_some_and(|first| {
            BASH_COMMANDS.contains(&first) || (first == "set" && words.any(|word| word == "pipefail"))
        })
    };
    syntax.contains("<<<") || syntax.contains("<(") || syntax.split([';', '&', '|', '(', '\n']).any(is_bashs)
}

/// Whether a command is only words, as the SDKs write a `CMD` that was a JSON array.
pub(super) fn is_plain(command: &str) -> bool {
    let syntax = without_text(command);
    let is_ordinary = |letter: char| letter.is_alphanumeric() || " _@%+=:,./-".contains(letter);
    syntax.chars().all(is_ordinary) && !syntax.split(' ').next().is_some_and(|program| program.contains('='))
}

/// Replaces what is quoted or escaped with `_`, drops comments, and stops where a here-document begins.
fn without_text(script: &str) -> String {
    let mut syntax = String::new();
    let mut letters = script.chars();
    let mut has_document = false;
    while let Some(letter) = letters.next() {
        match letter {
            '\'' => _ = letters.find(|next| *next == '\''),
            '"' => {
                while let Some('\\') = letters.find(|next| matches!(next, '"' | '\\')) {
                    letters.next();
                }
            }
            '\\' => _ = letters.next(),
            '#' if syntax.chars().next_back().is_none_or(char::is_whitespace) => {
                letters = letters.as_str().trim_start_matches(|next| next != '\n').chars();
            }
            '\n' if has_document => break,
            _ => {
                has_document |= letter == '<' && syntax.ends_with('<');
                syntax.push(letter);
                continue;
            }
        }
        syntax.push('_');
    }
    syntax
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_dockerfile_is_found_where_the_sdk_marks_it() {
        for (rest, expected) in [
            ("RUN a|USER user|WORKDIR /home/user|RUN b", Some((3, 5))),
            ("WORKDIR /a|USER user|RUN b", Some((3, 4))),
            ("USER app|RUN a|WORKDIR /home/user|RUN b", Some((4, 5))),
            ("USER user|RUN a|WORKDIR /home/user", Some((4, 5))),
            ("WORKDIR /home/user|USER app|RUN a", Some((5, 5))),
            ("WORKDIR /a|RUN useradd -m user|USER user|RUN a", Some((6, 6))),
            ("RUN a|USER user", None),
        ] {
            let step = |text: &str| {
                let (kind, argument) = text.split_once(' ').unwrap();
                serde_json::from_value(serde_json::json!({"type": kind, "args": [argument]})).unwrap()
            };
            let steps: Vec<_> = format!("USER root|WORKDIR /|{rest}").split('|').map(step).collect();
            assert_eq!(Outline::of(&steps).map(|it| (it.body.end, it.end())), expected, "{rest}");
            assert_eq!(Outline::of(&steps[1..]), None);
        }
    }

    #[test]
    fn only_bashs_own_syntax_calls_for_bash() {
        for script in
            ["a && source b", "if [[ a ]]; then b; fi", "set -eo pipefail", "a <(b)", "# it's\npushd a"]
        {
            assert!(needs_bash(script), "{script}");
        }
        for script in [
            "echo 'a; source b' >> c",
            r#"bash -c "echo \"a\"; source b""#,
            "apt-get source a # ; source b",
            "cat <<E >a\nsource b\nE",
            r"echo 'a\nb' '",
        ] {
            assert!(!needs_bash(script), "{script}");
        }
        assert!(is_plain("nginx -g 'daemon off;'") && !is_plain("a && b") && !is_plain("A=1 b"));
    }
}
