//! Why sandboxes ended.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Sandbox, TemplateId};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Killed,
    Timeout,
    GuestCrash,
    GuestOutOfMemory,
    /// The infrastructure failed it.
    Lost,
}

impl Reason {
    pub const ALL: [Self; 5] =
        [Self::Killed, Self::Timeout, Self::GuestCrash, Self::GuestOutOfMemory, Self::Lost];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Termination {
    pub reason: Reason,
    pub at: Timestamp,
    /// It may quote the guest.
    pub detail: Option<String>,
    /// For a sandbox that was lost, the template or snapshot that is nearest to its last state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_snapshot: Option<TemplateId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    /// Its last record, without what is secret or large.
    pub sandbox: Sandbox,
    #[serde(rename = "ending")]
    pub termination: Termination,
}
