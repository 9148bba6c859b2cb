//! The record of a converted OCI layer.

use std::time::SystemTime;

use aenv_types::Id;
use serde::{Deserialize, Serialize};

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
