//! What a request's key lets it reach.
//!
//! Projects' routes have no state, so a [`Caller`] is all that they can get, and its handles know only its project.

use std::path::Path;
use std::sync::Arc;

use aenv_api_types::Info;
use aenv_build::ProjectBuilds;
use aenv_catalog::{KeyHolder, ProjectCatalog};
use aenv_sandbox::{Change, Comparison, Locks, ProjectSandboxes};
use aenv_template::{ProjectImporter, ProjectTemplates};
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use crate::cipher::Cipher;
use crate::uploads::Signer;
use crate::{Api, Error, Idempotency, Result, Routing, Timings};

#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) sandboxes: ProjectSandboxes,
    pub(crate) templates: ProjectTemplates,
    pub(crate) builds: ProjectBuilds,
    pub(crate) importer: ProjectImporter,
    pub(crate) catalog: ProjectCatalog,
    holder: KeyHolder,
    /// Private, because it reaches every project.
    api: Arc<Api>,
}

impl Caller {
    pub(crate) fn new(api: Arc<Api>, holder: KeyHolder) -> Self {
        let project = &match &holder {
            KeyHolder::Operator => Default::default(),
            KeyHolder::Of(key) => key.project.clone(),
        };
        Self {
            sandboxes: api.sandboxes.of(project),
            templates: api.templates.of(project),
            builds: api.builds.of(project),
            importer: api.importer.of(project),
            catalog: api.catalog.of(project),
            holder,
            api,
        }
    }

    pub(crate) fn is_operator(&self) -> bool {
        matches!(self.holder, KeyHolder::Operator)
    }

    pub(crate) fn holder(&self) -> &KeyHolder {
        &self.holder
    }

    /// In a cluster.
    pub(crate) fn routing(&self) -> Option<&Routing> {
        self.api.routing.as_ref()
    }

    /// See [`Api::successor`].
    pub(crate) fn successor(&self) -> Option<&Path> {
        self.api.successor()
    }

    pub(crate) fn locks(&self) -> &Arc<Locks> {
        self.api.node.locks()
    }

    pub(crate) fn domain(&self) -> &str {
        &self.api.domain
    }

    pub(crate) fn info(&self) -> &Info {
        &self.api.info
    }

    pub(crate) fn timings(&self) -> &Timings {
        &self.api.timings
    }

    pub(crate) fn idempotency(&self) -> &Idempotency {
        &self.api.idempotency
    }

    pub(crate) fn signer(&self) -> Signer<'_> {
        Signer::new(&self.api.key, self.holder.key_id())
    }

    pub(crate) fn cipher(&self) -> Cipher {
        Cipher::new(&self.api.key)
    }

    /// A tar of all of a template's files.
    pub(crate) async fn export(&self, id_or_name: &str) -> Result<Body> {
        let template = self.templates.find(id_or_name).await?;
        self.templates.reach(&template).await?;
        Ok(Body::from_stream(self.api.node.export(self.catalog.project(), &template.snapshot).await?))
    }

    pub(crate) async fn diff(&self, comparison: Comparison) -> Result<Vec<Change>> {
        Ok(self.api.node.diff(self.catalog.project(), comparison).await?)
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts
            .extensions
            .get()
            .cloned()
            .ok_or_else(|| Error::internal("this route is not behind `require_key`"))
    }
}
