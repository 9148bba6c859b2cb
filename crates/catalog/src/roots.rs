//! Records as the store's roots, which keep their snapshots there, and bring them back after the catalog is lost.

use std::time::{Duration, SystemTime};

use aenv_store::{Holder, Root};
use serde_json::{Value, json};

use crate::{Sandbox, State, Template};

/// A sandbox outlasts its deadline while its server is down.
const OVERTIME: Duration = Duration::from_secs(24 * 3600);

impl Sandbox {
    pub fn root(&self) -> Root {
        let holder = match self.state {
            State::Running { deadline } => {
                Holder::RunningSandbox { until: SystemTime::from(deadline) + OVERTIME }
            }
            State::Paused { .. } | State::Parked { .. } | State::Asleep { .. } => {
                Holder::PausedSandbox(json!(self))
            }
        };
        let manifests =
            [Some(&self.snapshot), self.captures.whole.as_ref(), self.captures.disk_only.as_ref()];
        Root { manifests: manifests.into_iter().flatten().cloned().collect(), holder }
    }
}

impl Template {
    pub fn root(&self) -> Root {
        let mut record = json!(self);
        record["names"] = json!(self.names);
        Root { manifests: vec![self.snapshot.clone()], holder: Holder::Template(record) }
    }

    pub fn from_root(mut record: Value) -> serde_json::Result<Self> {
        let names = serde_json::from_value(record.get_mut("names").map(Value::take).unwrap_or_default())?;
        Ok(Self { names, ..serde_json::from_value(record)? })
    }
}
