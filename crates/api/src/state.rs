//! What the routes share.

use std::sync::Arc;

use aenv_api_types::Info;
use aenv_control::Control;
use axum::extract::State;

use crate::rate::Rates;
use crate::requests::Requests;

pub struct Settings {
    /// Guests' ports are at `PORT-ID.DOMAIN`. Clients are told the domain, so that one that lacks `E2B_SANDBOX_URL`
    /// never falls back to E2B's own host.
    pub domain: String,
    pub info: Info,
    /// How many requests each key may make in a second. Zero is no limit.
    pub request_rate: u32,
}

/// This reaches every project, so only the operator's and the nodes' routes get it. The others get a `Caller`.
pub(crate) struct Api {
    pub(crate) control: Arc<Control>,
    pub(crate) settings: Settings,
    pub(crate) rates: Rates,
    pub(crate) requests: Arc<Requests>,
}

pub(crate) type Shared = State<Arc<Api>>;
