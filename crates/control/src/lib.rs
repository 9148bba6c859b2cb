//! The operations beneath every protocol. A protocol parses a request, calls one of these, and formats the result.
//!
//! [`Control`] reaches all projects and is for the operator. A client's request gets a [`ProjectControl`], which reaches
//! only its project. An operation of several steps, such as [`create`], [`fork`] or [`resume`], is one function here.
//!
//! This crate also decides which node carries out a request. Protocols do not know whether there is a cluster: they pass
//! in the client's HTTP request as a [`Call`], and get a [`Reply`] that is either a result or another node's response.

mod address;
mod batch;
mod changes;
mod cipher;
pub mod containers;
mod control;
mod create;
mod dispatch;
mod error;
mod fork;
mod history;
mod idempotency;
mod job_records;
mod jobs;
mod keys;
mod lineage;
mod local_node;
mod lookups;
mod mount;
mod nodes;
pub mod peers;
mod project;
mod records;
mod resume;
mod routing;
mod search;
pub mod secrets;
mod service_status;
mod services;
mod size;
mod snapshots;
mod timings;
mod upkeep;
mod vault;
pub mod volumes;
pub mod webhooks;

pub use aenv_catalog::{
    Build, Fragment, Gauge, HISTORY_MINUTES, Key, KeyHolder, Line, Prefilter, Progress, Quota, Series,
    Summary, TemplateQuery, Usage, Window,
};
pub use aenv_cluster::{Hop, Member, connector as tls_connector, relay_upgraded};
pub use aenv_store::{Collected, Findings, is_outage};

pub use crate::batch::{BatchAction, Selector, batch};
pub use crate::cipher::Cipher;
pub use crate::control::{Components, Control};
pub use crate::create::{Content, Created, NetworkRequest, NewSandbox, create};
pub use crate::dispatch::{Target, dispatch, dispatch_stream};
pub use crate::error::{Error, Result, detached};
pub use crate::fork::fork;
pub use crate::history::{HistoryOf, history, keep_history};
pub use crate::idempotency::IdempotencyKey;
pub use crate::job_records::job_records;
pub use crate::jobs::{Job, JobDetails, Rollout, job, jobs};
pub use crate::keys::is_same_secret;
pub use crate::lineage::lineage;
pub use crate::mount::mount;
pub use crate::project::ProjectControl;
pub use crate::records::{Records, parse_sandbox_id};
pub use crate::resume::{Resume, resume};
pub use crate::routing::forward::{Call, Reply, Scheme, accept_from_predecessor, end_hop, readdress};
pub use crate::routing::traffic::Guest;
pub use crate::search::{Search, check_search};
pub use crate::service_status::{ServiceStatus, services_of};
pub use crate::services::{MAX_SERVICES, memory_for, size_for};
pub use crate::size::{resizable, shape};
pub use crate::snapshots::{DiffRequest, diff, patch, roll_back, snapshot};
pub use crate::timings::phase_millis;
pub use crate::upkeep::{Forgotten, Reindexed};
pub use crate::vault::CatalogVault;
