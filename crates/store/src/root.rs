//! The documents that keep other objects in the store, and from which a catalog can be rebuilt.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Id;

/// Stored under its holder's ID, and replaced whenever that changes. It is never simply removed: a collection that is
/// under way, perhaps on another host, must see either the hold or its recent end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Root {
    pub manifests: Vec<Id>,
    pub holder: Holder,
}

impl Root {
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    /// The catalog's record.
    Template(Value),
    /// The catalog's record.
    PausedSandbox(Value),
    /// Its host may die without a word, so its hold lapses.
    RunningSandbox { until: SystemTime },
    /// Stored as a [`BlankRoot`]. With no manifest, it is the mark of a cluster's store.
    Blank,
    /// A build under way, or the cached result of a step.
    Build { until: SystemTime },
    /// It holds for a grace period more, for whatever is being made from it.
    Ended { at: SystemTime },
}

/// A blank's root lapses unless its server renews it. The time lies beside the holder, where servers of earlier
/// releases pass over it.
#[derive(Serialize, Deserialize)]
pub struct BlankRoot {
    #[serde(flatten)]
    pub root: Root,
    /// With none, an earlier release wrote the root, and no collection has dated it yet.
    #[serde(default)]
    pub until: Option<SystemTime>,
}

impl BlankRoot {
    /// What a collection gives a root that has no time. Its server may still run the earlier release.
    pub(crate) const TIME_TO_UPGRADE: Duration = Duration::from_secs(30 * 24 * 3600);
}

/// What an OCI layer, or the repair of some, was converted to. Stored under an ID that the input determines.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Conversion {
    /// With none, the layer has the conversion's own ID.
    #[serde(default)]
    pub layer: Option<Id>,
    pub size: u64,
    pub may_need_repair: bool,
    /// Its root is opaque, which overlayfs ignores.
    pub hides_all_below: bool,
    /// No image needs it, and its layer is about to go. New images must convert it again.
    #[serde(default)]
    pub retired_at: Option<SystemTime>,
}

impl Conversion {
    pub fn layer(&self, own: &Id) -> Id {
        self.layer.as_ref().unwrap_or(own).clone()
    }
}
