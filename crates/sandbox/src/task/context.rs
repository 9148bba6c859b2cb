//! What all tasks share.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::records::RecordStore;

pub(crate) struct Context<M> {
    pub(crate) machines: Arc<M>,
    pub(crate) records: Arc<dyn RecordStore>,
    pub(crate) ownership: Ownership,
    /// How long a paused sandbox's VM waits for a resume.
    pub(crate) keep_paused: Duration,
    pub(crate) now: Box<dyn Fn() -> Timestamp + Send + Sync>,
}

/// For how long a node keeps a sandbox.
#[derive(Clone, Copy, PartialEq)]
pub enum Ownership {
    /// No other node could take it.
    Permanent,
    /// The node releases it once it does not run and is whole in the store, so that it can wake on any node.
    WhileNeeded,
}
