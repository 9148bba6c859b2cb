//! The documents that keep other objects in the store, and from which a catalog can be rebuilt.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Captures, Id, ManifestId, Sandbox, State, Template};

/// A sandbox outlasts its deadline while its server is down.
const OVERTIME: Duration = Duration::from_secs(24 * 3600);

/// Stored under its holder's ID, and replaced whenever that changes. It is never simply removed: a collection that is
/// under way, perhaps on another host, must see either the hold or its recent end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GcRoot {
    pub manifests: Vec<ManifestId>,
    pub holder: Holder,
}

impl GcRoot {
    pub fn has_ended(&self) -> bool {
        matches!(self.holder, Holder::Ended { .. })
    }

    /// The catalog's record, if a catalog can be rebuilt from this root.
    pub fn record(&self) -> Option<&Value> {
        match &self.holder {
            Holder::Template(record) | Holder::PausedSandbox(record) => Some(record),
            _ => None,
        }
    }

    /// It differs from the root's own ID if the record was adopted from another catalog.
    pub fn record_id(&self) -> Option<Id> {
        Id::deserialize(self.record()?.get("id")?).ok()
    }

    #[must_use]
    pub fn ended(self) -> Self {
        Self { holder: Holder::Ended { at: SystemTime::now() }, ..self }
    }
}

impl Sandbox {
    pub fn root(&self) -> GcRoot {
        let holder = match self.state {
            State::Running { deadline } => {
                Holder::RunningSandbox { until: SystemTime::from(deadline) + OVERTIME }
            }
            State::Paused { .. } | State::Parked { .. } | State::Asleep { .. } => {
                Holder::PausedSandbox(json!(self))
            }
        };
        let Captures { whole, disk_only, joined } = self.captures.clone();
        let manifests = [Some(self.snapshot.clone()), whole, disk_only, joined];
        GcRoot { manifests: manifests.into_iter().flatten().collect(), holder }
    }
}

impl Template {
    pub fn root(&self) -> GcRoot {
        let mut record = json!(self);
        record["names"] = json!(self.names);
        GcRoot { manifests: vec![self.snapshot.clone()], holder: Holder::Template(record) }
    }

    pub fn from_root(mut record: Value) -> serde_json::Result<Self> {
        let names = serde_json::from_value(record.get_mut("names").map(Value::take).unwrap_or_default())?;
        Ok(Self { names, ..serde_json::from_value(record)? })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    /// The catalog's record.
    Template(Value),
    /// The catalog's record.
    PausedSandbox(Value),
    /// Its host may die without a word, so its hold lapses.
    RunningSandbox { until: SystemTime },
    /// Stored as a [`BaseSnapshotRoot`]. With no manifest, it is the mark of a cluster's store.
    #[serde(rename = "blank")]
    BaseSnapshot,
    /// A build under way, or the cached result of a step.
    Build { until: SystemTime },
    /// It holds for a grace period more, for whatever is being made from it.
    Ended { at: SystemTime },
}

/// A base snapshot's GC root lapses unless its server renews it. The time lies beside the holder, where servers of earlier
/// releases pass over it.
#[derive(Serialize, Deserialize)]
pub struct BaseSnapshotRoot {
    #[serde(flatten)]
    pub root: GcRoot,
    /// With none, an earlier release wrote the root, and no collection has dated it yet.
    #[serde(default)]
    pub until: Option<SystemTime>,
}

impl BaseSnapshotRoot {
    /// What a collection gives a root that has no time. Its server may still run the earlier release.
    pub const TIME_TO_UPGRADE: Duration = Duration::from_secs(30 * 24 * 3600);
}
