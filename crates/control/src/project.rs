//! What one key lets a request reach.

use std::sync::Arc;

use aenv_build::ProjectBuilds;
use aenv_catalog::KeyHolder;
use aenv_cluster::Hop;
use aenv_machine::PhaseTimer;
use aenv_sandbox::ProjectSandboxes;
use aenv_template::{ProjectImporter, ProjectTemplates};
use aenv_types::{Encrypted, NodeId, Policy, Project, Sandbox};
use axum::body::Body;
use axum::extract::Request;
use serde::de::DeserializeOwned;

use crate::records::Records;
use crate::routing::router::Route;
use crate::upkeep::UPLOAD_TIMEOUT;
use crate::{Call, Control, Error, IdempotencyKey, Reply, Result, address, detached, peers};

/// Every public handle names the key's project in each query, so no other project exists to it.
#[derive(Clone)]
pub struct ProjectControl {
    pub sandboxes: ProjectSandboxes,
    pub templates: ProjectTemplates,
    pub builds: ProjectBuilds,
    pub importer: ProjectImporter,
    pub records: Records,
    holder: KeyHolder,
    /// Not public, because it reaches every project.
    pub(crate) control: Arc<Control>,
}

impl ProjectControl {
    pub fn new(control: Arc<Control>, holder: KeyHolder) -> Self {
        let project = match &holder {
            KeyHolder::Operator => Default::default(),
            KeyHolder::Of(key) => key.project.clone(),
        };
        Self::of(control, &project, holder)
    }

    pub(crate) fn of(control: Arc<Control>, project: &Project, holder: KeyHolder) -> Self {
        Self {
            sandboxes: control.sandboxes.of(project),
            templates: control.templates.of(project),
            builds: control.builds.of(project),
            importer: control.importer.of(project),
            records: control.records(project),
            holder,
            control,
        }
    }

    pub fn holder(&self) -> &KeyHolder {
        &self.holder
    }

    pub fn encrypt(&self, secret: impl Into<Vec<u8>>) -> Encrypted {
        self.control.cipher.encrypt(self.records.project(), secret)
    }

    /// For what a user has given in a sandbox's rules, and may read back.
    pub fn decrypt(&self, text: &Encrypted) -> Option<String> {
        self.control.cipher.decrypt_text(self.records.project(), text)
    }

    /// Refuses rules that name a proxy or a resolver which no guest may reach.
    pub async fn check_egress(&self, rules: &Policy) -> Result<()> {
        let proxy = rules.socks.iter().map(|socks| ("egressProxy", socks.host.clone(), socks.port));
        let resolvers =
            rules.dns_servers.iter().flatten().map(|server| ("dnsServers", server.to_string(), 53));
        for (field, host, port) in Vec::from_iter(proxy.chain(resolvers)) {
            let checking = address::of_host(self.control.machines.network().config(), &host, port);
            checking.await.map_err(|error| Error::Invalid(format!("{field}: {error}")))?;
        }
        Ok(())
    }

    /// Adds an operation that has succeeded to the node's histograms and to the history.
    pub fn note_operation(&self, name: &'static str, timer: &PhaseTimer) {
        self.control.timings.record(name, timer);
        self.control.history.add_operation(self.records.project(), name, timer.total());
    }

    pub fn note_server_error(&self) {
        self.control.history.add_server_error(self.records.project());
    }

    pub fn is_operator(&self) -> bool {
        matches!(self.holder, KeyHolder::Operator)
    }

    pub(crate) fn route(&self, call: &Call) -> Route<'_> {
        self.control.router.route(call.extensions(), Some(self.holder.clone()))
    }

    /// The node that all nodes choose for work on this project's template or image `name`.
    pub(crate) fn home_of(&self, name: &str) -> Option<NodeId> {
        self.control.router.cluster()?.home_of(&[self.records.project().as_str().as_bytes(), name.as_bytes()])
    }

    /// Runs `work` unless a request with the same `key` has succeeded, in which case that one's reply is repeated.
    /// `record` gives the JSON to repeat, or `None` if the result is a failure after all.
    pub async fn once<T: Send + 'static>(
        &self,
        key: Option<IdempotencyKey>,
        work: impl Future<Output = Result<T>> + Send + 'static,
        record: impl FnOnce(&T) -> Option<String> + Send + 'static,
    ) -> Result<Reply<T>> {
        let Some(key) = key else { return work.await.map(Reply::Done) };
        let control = self.control.clone();
        let catalog = self.records.catalog.clone();
        // A client that hangs up will ask again, and must then find the result.
        detached(async move { control.idempotency.run(&control.machines, catalog, key, work, record).await })
            .await
    }

    /// Sends a `GET` of `path` to the node that owns `sandbox`. Returns `None` if no other node owns it.
    pub async fn ask_owner<T: DeserializeOwned>(&self, sandbox: &Sandbox, path: &str) -> Option<Result<T>> {
        let cluster = self.control.router.cluster()?;
        let owner = self.control.router.if_remote(sandbox.node.clone())?;
        let hop = Hop { count: 1, holder: Some(self.holder.clone()), ..Hop::default() };
        Some(peers::call(cluster, &owner, &hop, Request::get(path).body(Body::empty()).ok()?).await)
    }

    /// Returns once the client's next request can use the image layers that this node has converted, whichever node
    /// that request reaches.
    pub async fn publish_layers(&self) -> Result<()> {
        if self.control.router.cluster().is_none() {
            return Ok(());
        }
        self.control.machines.store().flush_conversions(UPLOAD_TIMEOUT).await.map_err(Error::unavailable)
    }

    /// Returns a tar of all of a template's files.
    pub async fn export(&self, id_or_name: &str) -> Result<Body> {
        let template = self.templates.find(id_or_name).await?;
        self.templates.wait_until_readable(&template).await?;
        let tar = aenv_machine::export(&self.control.machines, self.records.project(), &template.snapshot);
        Ok(Body::from_stream(tar.await?))
    }
}
