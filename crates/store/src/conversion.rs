//! The record of a converted OCI layer.

use std::time::SystemTime;

use aenv_types::{Id, LayerId};
use serde::{Deserialize, Serialize};

/// What an OCI layer, or the repair of some, was converted to. Stored under an ID that the input determines.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Conversion {
    /// If this is `None`, the layer has the same ID as the conversion.
    pub layer: Option<LayerId>,
    pub size: u64,
    pub may_need_repair: bool,
    /// The layer's root directory is opaque, which overlayfs ignores.
    pub hides_all_below: bool,
    /// When a collection found that no image needs the layer. New images must convert it again.
    pub retired_at: Option<SystemTime>,
}

impl Conversion {
    pub fn layer(&self, own: &Id) -> LayerId {
        self.layer.clone().unwrap_or_else(|| own.clone().into())
    }
}
