//! Reading the options that several routes share.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_api_types::units;
use aenv_types::Keep;
use serde_json::Value;

use crate::unknown_fields::unknown;
use crate::{Error, Result};

/// The version of a route. E2B's CLI and its older SDKs use the first.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Version {
    V1,
    V2,
}

pub(crate) const IDLE_KEY: &str = "aenv.idle";

/// The default timeouts of the API's two versions, in seconds.
pub(crate) const V1_TIMEOUT: u32 = 15;
pub(crate) const V2_TIMEOUT: u32 = 300;

pub(crate) fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

pub(crate) fn keep(memory: Option<bool>) -> Keep {
    if memory == Some(false) { Keep::DiskOnly } else { Keep::Everything }
}

pub(crate) fn idle(count: Option<u32>) -> Result<Option<Duration>> {
    match count {
        Some(0) => Err(Error::invalid("the idle time is 0: ask for a second or more, or for none")),
        count => Ok(count.map(seconds)),
    }
}

/// Without the field, the key `aenv.idle` of the metadata or the labels gives the time.
pub(crate) fn idle_time(field: Option<u32>, metadata: &BTreeMap<String, String>) -> Result<Option<Duration>> {
    let parse = |text: &String| {
        units::seconds(text).map_err(|remedy| Error::invalid(format!("{IDLE_KEY} is {text:?}: {remedy}")))
    };
    idle(field.map(Ok).or_else(|| metadata.get(IDLE_KEY).map(parse)).transpose()?)
}

/// Keys that start with `aenv.` stand for options, so a mistyped one must not pass for the user's own.
pub(crate) fn check_own_keys(metadata: &BTreeMap<String, String>, known: &[&str]) -> Result<()> {
    let is_unknown = |key: &&String| {
        key.trim().to_ascii_lowercase().starts_with("aenv.") && !known.contains(&key.as_str())
    };
    metadata.keys().find(is_unknown).map_or(Ok(()), |key| Err(unknown("key", key, known)))
}

pub(crate) fn retention(count: Option<u32>) -> Result<Option<Duration>> {
    match count {
        Some(0) => Err(Error::invalid(
            "pausedRetentionSeconds is 0: ask for 1 or more, or for null to keep it for ever",
        )),
        count => Ok(count.map(seconds)),
    }
}

/// Whether an option has a value other than null or an empty list, at any depth.
pub(crate) fn is_set(option: &Value) -> bool {
    match option {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
        _ => true,
    }
}

/// An unsupported option is refused, because ignoring it would give the caller something other than it expects.
pub(crate) fn refuse_unsupported(option: &str, is_asked: bool) -> Result<()> {
    if is_asked {
        Err(Error::invalid(format!("aenv does not support {option}: leave it out")))
    } else {
        Ok(())
    }
}
