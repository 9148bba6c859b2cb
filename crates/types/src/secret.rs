//! Secrets, and the placeholders that stand for them in a header's value.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const START: &str = "${e2b.";
const RANDOM_PREFIX: &str = "v2.";
const MAX_NAME: usize = 128;

/// All of a secret but its value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    pub id: String,
    pub name: String,
    /// What its placeholder has after `secrets.`: its name, or a random text.
    pub reference: String,
    pub version: u32,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

impl Secret {
    pub const ID_PREFIX: &str = "sec_";

    pub fn is_name(text: &str) -> bool {
        (1..=MAX_NAME).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    }

    pub fn random_reference() -> String {
        format!("{RANDOM_PREFIX}{}", crate::random_hex(24))
    }

    pub fn is_randomized(&self) -> bool {
        self.reference.starts_with(RANDOM_PREFIX)
    }

    pub fn placeholder(&self) -> String {
        format!("{START}secrets.{}}}", self.reference)
    }
}

/// A header's value, split at its placeholders.
#[derive(Debug, PartialEq)]
pub struct HeaderTemplate<'a> {
    /// Each has the text before a placeholder, and that one's [`Secret::reference`].
    parts: Vec<(&'a str, String)>,
    end: &'a str,
}

impl<'a> HeaderTemplate<'a> {
    /// An error never quotes the text, which may be a secret itself.
    pub fn parse(mut text: &'a str) -> Result<Self, &'static str> {
        const MALFORMED: &str = "a placeholder is malformed: write ${e2b.secrets.NAME}";
        let mut parts = Vec::new();
        while let Some((before, rest)) = text.split_once(START) {
            if rest.starts_with("identity.") {
                return Err("aenv does not support workload identity: use a secret");
            }
            let (reference, after) =
                rest.strip_prefix("secrets.").and_then(|rest| rest.split_once('}')).ok_or(MALFORMED)?;
            if !Secret::is_name(reference.strip_prefix(RANDOM_PREFIX).unwrap_or(reference)) {
                return Err(MALFORMED);
            }
            parts.push((before, reference.to_ascii_lowercase()));
            text = after;
        }
        Ok(Self { parts, end: text })
    }

    pub fn references(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|(_, reference)| reference.as_str())
    }

    /// Such a value is filled in only for a request that has it already.
    pub fn is_randomized(&self) -> bool {
        self.references().any(|reference| reference.starts_with(RANDOM_PREFIX))
    }

    pub fn fill<'v, E>(&self, value_of: impl Fn(&str) -> Result<&'v str, E>) -> Result<String, E> {
        let mut filled = String::new();
        for (text, reference) in &self.parts {
            filled.extend([*text, value_of(reference)?]);
        }
        Ok(filled + self.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_filled_once_and_other_text_stays() {
        let template = HeaderTemplate::parse("${HOME} ${e2b.secrets.Key}:${e2b.secrets.v2.ab}$").unwrap();
        let value_of =
            |reference: &str| Ok::<_, ()>(if reference == "key" { "${e2b.secrets.v2.ab}" } else { "b" });
        assert_eq!(template.fill(value_of).unwrap(), "${HOME} ${e2b.secrets.v2.ab}:b$");
        assert!(template.is_randomized());
        for text in [
            "${e2b.secrets.}",
            "${e2b.secrets.a",
            "${e2b.secret.a}",
            "${e2b.secrets.a.b}",
            "${e2b.identity.tokens.a}",
        ] {
            assert!(HeaderTemplate::parse(text).is_err(), "{text}");
        }
    }
}
