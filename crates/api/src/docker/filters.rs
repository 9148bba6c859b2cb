//! The `filters` of a list. An item must pass every filter, and one of the values of each.

use std::collections::BTreeMap;

use jiff::Timestamp;
use regex_lite::{Regex, RegexBuilder};
use serde::Deserialize;

use super::request::Parameters;
use crate::{Error, Result};

const MAX_VALUES: usize = 256;
/// Bounds the time that a pattern takes for each name.
const MAX_PATTERN_BYTES: usize = 64 << 10;

pub(super) struct Filters {
    values: BTreeMap<String, Vec<String>>,
    names: Vec<Regex>,
    until: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Values {
    List(Vec<String>),
    Set(BTreeMap<String, bool>),
}

impl Filters {
    pub(super) fn parse(parameters: &Parameters, known: &[&str]) -> Result<Self> {
        let given: BTreeMap<String, Values> =
            serde_json::from_str(parameters.text("filters").unwrap_or("{}")).map_err(|_| {
                Error::invalid(r#"invalid filter: write JSON such as {"label": ["key=value"]}"#)
            })?;
        let mut values = BTreeMap::new();
        for (name, given) in given {
            let list: Vec<String> = match given {
                Values::List(list) => list,
                Values::Set(set) => set.into_keys().collect(),
            };
            if !known.contains(&name.as_str()) {
                return Err(Error::invalid(format!(
                    "invalid filter '{name}': use one of {}",
                    known.join(", ")
                )));
            } else if list.len() > MAX_VALUES {
                return Err(Error::invalid(format!(
                    "the filter {name} is over the limit of {MAX_VALUES} values: give fewer"
                )));
            }
            values.insert(name, list);
        }
        let of = |name: &str| values.get(name).into_iter().flatten();
        // As under Docker, a name that is no pattern matches nothing.
        let names = of("name")
            .filter_map(|name| RegexBuilder::new(name).size_limit(MAX_PATTERN_BYTES).build().ok())
            .collect();
        let until = of("until")
            .next()
            .map(|text| aenv_api_types::docker::values::time(text))
            .transpose()
            .map_err(Error::invalid)?;
        Ok(Self { values, names, until })
    }

    pub(super) fn values(&self, name: &str) -> &[String] {
        self.values.get(name).map_or(&[], Vec::as_slice)
    }

    pub(super) fn allows(&self, name: &str, matches: impl Fn(&str) -> bool) -> bool {
        self.values(name).is_empty() || self.values(name).iter().any(|value| matches(value))
    }

    pub(super) fn allows_value(&self, name: &str, value: &str) -> bool {
        self.allows(name, |wanted| wanted == value)
    }

    pub(super) fn flag(&self, name: &str) -> Option<bool> {
        self.values(name).first().map(|value| matches!(value.as_str(), "true" | "True" | "1"))
    }

    pub(super) fn allows_name(&self, name: &str) -> bool {
        self.values("name").is_empty() || self.names.iter().any(|pattern| pattern.is_match(name))
    }

    /// Unlike other filters, `label` needs all of its values to match.
    pub(super) fn allows_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        let has = |wanted: &String| match wanted.split_once('=') {
            Some((name, value)) => labels.get(name).is_some_and(|own| own == value),
            None => labels.contains_key(wanted),
        };
        let unwanted = self.values("label!");
        self.values("label").iter().all(has) && (unwanted.is_empty() || !unwanted.iter().all(has))
    }

    pub(super) fn allows_age(&self, created_at: Timestamp) -> bool {
        self.until.is_none_or(|until| created_at < until)
    }
}
