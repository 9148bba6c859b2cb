//! Projects. A project needs no record: it exists as soon as something names it.

use derive_more::Display;
use serde::{Deserialize, Serialize};

const DEFAULT: &str = "default";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display)]
#[serde(try_from = "String")]
pub struct Project(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} cannot name a project or a key: use 1 to 63 letters, digits, dashes and underscores")]
pub struct InvalidLabel(String);

/// The name of a project or a key. Letter case does not matter.
pub fn parse_label(text: &str) -> Result<String, InvalidLabel> {
    let label = text.trim().to_ascii_lowercase();
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if (1..64).contains(&label.len()) && label.bytes().all(fits) {
        Ok(label)
    } else {
        Err(InvalidLabel(text.into()))
    }
}

impl Project {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// What to hash into an ID that content determines, so that no other project arrives at the same. The default
    /// project adds nothing, and so keeps what was stored before there were projects.
    pub fn salt(&self) -> Option<&str> {
        Some(self.as_str()).filter(|name| *name != DEFAULT)
    }
}

/// The project of the server's own key.
impl Default for Project {
    fn default() -> Self {
        Self(DEFAULT.into())
    }
}

impl TryFrom<String> for Project {
    type Error = InvalidLabel;

    fn try_from(text: String) -> Result<Self, InvalidLabel> {
        parse_label(&text).map(Self)
    }
}
