//! What a request's key lets it reach.
//!
//! Projects' routes have no state, so a [`Caller`] is all that they can get, and its handles know only its project.

use std::sync::Arc;

use aenv_build::ProjectBuilds;
use aenv_catalog::{Key, ProjectCatalog};
use aenv_sandbox::ProjectSandboxes;
use aenv_store::Id;
use aenv_template::{ProjectImporter, ProjectTemplates};
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use crate::native::Info;
use crate::uploads::Signer;
use crate::{Api, Error, Idempotency, Result, Timings};

/// Whose key a request has.
#[derive(Clone)]
pub(crate) enum Holder {
    /// The server's own key.
    Operator,
    Of(Key),
}

impl Holder {
    pub(crate) fn key_id(&self) -> Option<&Id> {
        if let Self::Of(key) = self { Some(&key.id) } else { None }
    }
}

#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) sandboxes: ProjectSandboxes,
    pub(crate) templates: ProjectTemplates,
    pub(crate) builds: ProjectBuilds,
    pub(crate) importer: ProjectImporter,
    pub(crate) catalog: ProjectCatalog,
    holder: Holder,
    /// Private, because it reaches every project.
    api: Arc<Api>,
}

impl Caller {
    pub(crate) fn new(api: Arc<Api>, holder: Holder) -> Self {
        let project = &match &holder {
            Holder::Operator => Default::default(),
            Holder::Of(key) => key.project.clone(),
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
        matches!(self.holder, Holder::Operator)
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

    /// A tar of all of a template's files.
    pub(crate) async fn export(&self, id_or_name: &str) -> Result<Body> {
        let template = self.templates.find(id_or_name).await?;
        Ok(Body::from_stream(self.api.node.export(&template.snapshot).await?))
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
