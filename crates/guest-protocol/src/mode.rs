//! The mode that a copy gives its files, as `chmod` takes it.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Mode {
    Bits(u32),
    /// Such as `u=rwX,go-w`.
    Symbolic(String),
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a mode: write one such as 755 or u=rwX,go=rX")]
pub struct InvalidMode(String);

impl FromStr for Mode {
    type Err = InvalidMode;

    fn from_str(text: &str) -> Result<Self, InvalidMode> {
        match u32::from_str_radix(text, 8) {
            Ok(bits @ ..=0o7777) => Ok(Self::Bits(bits)),
            _ => Self::Symbolic(text.into()).apply(0, false).map(|_| Self::Symbolic(text.into())),
        }
    }
}

impl Mode {
    /// Returns the permission bits that a file with the mode `old` gets.
    pub fn apply(&self, old: u32, is_directory: bool) -> Result<u32, InvalidMode> {
        match self {
            Self::Bits(bits) => Ok(bits & 0o7777),
            Self::Symbolic(text) => text
                .split(',')
                .try_fold(old & 0o7777, |mode, clause| apply_clause(clause, mode, is_directory))
                .ok_or_else(|| InvalidMode(text.clone())),
        }
    }
}

/// A clause says whose bits change, and then has operators with permissions, as in `go+r-w`. No umask applies.
fn apply_clause(clause: &str, mut mode: u32, is_directory: bool) -> Option<u32> {
    const OPERATORS: [char; 3] = ['+', '-', '='];
    let (who, actions) = clause.split_at(clause.find(OPERATORS)?);
    let class = |letter| match letter {
        'u' => Some(0o4700),
        'g' => Some(0o2070),
        'o' => Some(0o1007),
        'a' => Some(0o7777),
        _ => None,
    };
    let affected =
        if who.is_empty() { 0o7777 } else { who.chars().try_fold(0, |all, it| Some(all | class(it)?))? };
    for (operator, permissions) in actions.matches(OPERATORS).zip(actions.split(OPERATORS).skip(1)) {
        let permission = |letter| match letter {
            'r' => Some(0o444),
            'w' => Some(0o222),
            'x' => Some(0o111),
            'X' => Some(if is_directory || mode & 0o111 != 0 { 0o111 } else { 0 }),
            's' => Some(0o6000),
            't' => Some(0o1000),
            'u' => Some((mode >> 6 & 7) * 0o111),
            'g' => Some((mode >> 3 & 7) * 0o111),
            'o' => Some((mode & 7) * 0o111),
            _ => None,
        };
        let bits = affected & permissions.chars().try_fold(0, |all, it| Some(all | permission(it)?))?;
        mode = match operator {
            "+" => mode | bits,
            "-" => mode & !bits,
            _ => mode & !affected | bits,
        };
    }
    Some(mode)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_mode_means_what_it_means_to_chmod() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let modes = ["640", "+x", "u=rwX,go=rX", "a-w+x", "g=u", "o=", "ug+s,+t", "u+x,g+X", "=r", "go-rwx"];
        for (text, old) in modes.into_iter().flat_map(|text| [(text, 0o644), (text, 0o4751)]) {
            file.as_file().set_permissions(PermissionsExt::from_mode(old)).unwrap();
            let chmod = Command::new("sh")
                .args(["-c", r#"umask 0; chmod -- "$@""#, "sh", text])
                .arg(file.path())
                .status();
            assert!(chmod.unwrap().success());
            let expected = file.path().metadata().unwrap().permissions().mode() & 0o7777;
            assert_eq!(
                text.parse::<Mode>().unwrap().apply(old, false).unwrap(),
                expected,
                "{text} of {old:o}"
            );
        }
        for text in ["", "8", "17777", "u", "x+r", "u+é", "u+r,"] {
            assert!(text.parse::<Mode>().is_err(), "{text}");
        }
    }
}
