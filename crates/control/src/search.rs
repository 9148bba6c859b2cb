//! A search for sandboxes, as a person types it.
//!
//! It is a list of terms, all of which must match. `KEY=VALUE` matches metadata, and for a few keys the sandbox's own
//! fields too. Any other text matches a part of the ID, the template's name or the metadata. Letter case never matters.

use aenv_catalog::{Fragment, Prefilter};
use aenv_types::{Reason, Sandbox};

use crate::{Error, Result};

const MAX_LENGTH: usize = 1000;
const MAX_TERMS: usize = 32;

/// Commas and spaces separate terms, but a value may have them too. So the text is read in several ways.
pub struct Search(Vec<Vec<Term>>);

#[derive(PartialEq)]
enum Term {
    Pair(String, String),
    Text(String),
}

pub fn check_search(text: &str) -> Result<()> {
    match text.len() {
        ..=MAX_LENGTH => Ok(()),
        _ => Err(Error::Invalid(format!("the search is longer than {MAX_LENGTH} bytes: shorten it"))),
    }
}

impl Search {
    pub fn parse(text: &str) -> Result<Self> {
        check_search(text)?;
        let text = text.trim().to_lowercase();
        let tight = Vec::from_iter(text.split('=').map(str::trim)).join("=");
        let terms = |parts: Vec<&str>| Vec::from_iter(parts.into_iter().filter_map(Term::parse));
        let mut readings = vec![
            terms(vec![&text]),
            terms(text.rsplit_once(',').map_or(vec![&text], |(first, last)| vec![first, last])),
            terms(text.split(',').collect()),
            terms(tight.split(|it: char| it == ',' || it.is_whitespace()).collect()),
        ];
        readings.dedup();
        readings.retain(|terms| terms.len() <= MAX_TERMS);
        Ok(Self(readings))
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().any(Vec::is_empty)
    }

    /// `reason` is why the sandbox has ended, if it has.
    pub fn matches(&self, sandbox: &Sandbox, reason: Option<Reason>) -> bool {
        self.0.iter().any(|terms| terms.iter().all(|term| term.matches(sandbox, reason)))
    }

    pub fn narrow(&self, prefilter: Prefilter) -> Prefilter {
        prefilter.and_any(self.0.iter().map(|terms| terms.iter().filter_map(Term::fragment)))
    }
}

impl Term {
    fn parse(text: &str) -> Option<Self> {
        match text.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
            Some((key, value)) => Some(Self::Pair(key.into(), value.into())),
            None => Some(text.trim()).filter(|text| !text.is_empty()).map(|text| Self::Text(text.into())),
        }
    }

    fn matches(&self, sandbox: &Sandbox, reason: Option<Reason>) -> bool {
        let settings = &sandbox.settings;
        let state = sandbox.state_name(reason.is_some());
        let reason = reason.map(Reason::name);
        let name = settings.template_name.as_deref().unwrap_or_default();
        let mut metadata =
            settings.metadata.iter().map(|(key, value)| (key.to_lowercase(), value.to_lowercase()));
        match self {
            Self::Pair(key, value) => {
                let is_own = match key.as_str() {
                    "state" => state == value,
                    "reason" => reason == Some(value),
                    "node" => sandbox.node.as_ref().is_some_and(|node| node.as_str().starts_with(value)),
                    "template" => {
                        [settings.template.as_str(), settings.public_template_id(), name].contains(&&**value)
                    }
                    _ => false,
                };
                is_own || metadata.any(|(own_key, own)| own_key == *key && own == *value)
            }
            Self::Text(text) => {
                [Some(state), reason].contains(&Some(text))
                    || sandbox.id.as_str().starts_with(text)
                    || settings.template.as_str().starts_with(text)
                    || name.contains(text)
                    || metadata.any(|(key, value)| key.contains(text) || value.contains(text))
            }
        }
    }

    /// A record has neither its node nor its state in these words.
    fn fragment(&self) -> Option<Fragment<'_>> {
        match self {
            Self::Pair(key, _) if key == "state" || key == "node" => None,
            Self::Pair(key, value) if key == "template" => Some(Fragment::Text(value)),
            Self::Pair(key, value) => Some(Fragment::Pair(key, value)),
            Self::Text(text) => {
                (!Sandbox::STATE_NAMES.contains(&text.as_str())).then_some(Fragment::Text(text))
            }
        }
    }
}
