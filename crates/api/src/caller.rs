//! Who is making a request.
//!
//! Projects' routes have no state, so a [`Caller`] is all that they can get, and its handles know only its project.

use std::ops::Deref;
use std::sync::Arc;

use aenv_api_types::Info;
use aenv_control::{KeyHolder, ProjectControl, phase_millis};
use aenv_machine::PhaseTimer;
use aenv_types::{Id, VolumeId};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

use crate::signer::{signed_url, volume_token};
use crate::{Api, Error, Result};

#[derive(Clone)]
pub(crate) struct Caller {
    project: ProjectControl,
    /// Private, because it reaches every project.
    api: Arc<Api>,
}

impl Caller {
    pub(crate) fn new(api: Arc<Api>, holder: KeyHolder) -> Self {
        Self { project: ProjectControl::new(api.control.clone(), holder), api }
    }

    pub(crate) fn domain(&self) -> &str {
        &self.api.settings.domain
    }

    pub(crate) fn info(&self) -> &Info {
        &self.api.settings.info
    }

    /// Adds the times of an operation's phases to the node's figures, and to `reply` as `Server-Timing`.
    pub(crate) fn timed(&self, name: &'static str, timer: &PhaseTimer, reply: impl IntoResponse) -> Response {
        self.note_operation(name, timer);
        let phases = phase_millis(timer).map(|(phase, time)| format!("{phase};dur={time:.3}"));
        ([("server-timing", Vec::from_iter(phases).join(", "))], reply).into_response()
    }

    pub(crate) fn upload_url(&self, key: &Id, request: &Parts) -> Result<String> {
        signed_url(self.api.control.keys.operator_key(), self.holder().key_id(), key, request)
    }

    pub(crate) fn volume_token(&self, volume: &VolumeId) -> String {
        volume_token(self.api.control.keys.operator_key(), self.holder().key_id(), volume.as_str())
    }
}

impl Deref for Caller {
    type Target = ProjectControl;

    fn deref(&self) -> &ProjectControl {
        &self.project
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let caller = parts.extensions.get().cloned();
        caller.ok_or_else(|| Error::internal("this route is not behind `require_key`"))
    }
}
