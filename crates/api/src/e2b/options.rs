//! Reading the options that several routes share.

use std::time::Duration;

use aenv_types::Keep;
use serde_json::Value;

use crate::{Error, Result};

/// The default timeouts of the API's two versions, in seconds.
pub(super) const V1_TIMEOUT: u32 = 15;
pub(super) const V2_TIMEOUT: u32 = 300;

pub(super) fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

pub(super) fn keep(memory: Option<bool>) -> Keep {
    if memory == Some(false) { Keep::DiskOnly } else { Keep::Everything }
}

pub(super) fn retention(count: Option<u32>) -> Result<Option<Duration>> {
    match count {
        Some(0) => Err(Error::invalid(
            "pausedRetentionSeconds is 0: ask for 1 or more, or for null to keep it for ever",
        )),
        count => Ok(count.map(seconds)),
    }
}

/// Whether an option says more than its absence would.
pub(super) fn is_set(option: &Value) -> bool {
    match option {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
        _ => true,
    }
}

/// Ignoring an option would give the caller something else than it thinks.
pub(super) fn refuse_unsupported(option: &str, is_asked: bool) -> Result<()> {
    if is_asked {
        Err(Error::invalid(format!("aenv does not support {option}: leave it out")))
    } else {
        Ok(())
    }
}
