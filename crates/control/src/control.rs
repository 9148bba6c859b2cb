//! Everything that a server can do, for any project.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_build::Builds;
use aenv_catalog::{Catalog, History, Quota};
use aenv_cluster::Cluster;
use aenv_image::Converter;
use aenv_machine::{Differ, Machines};
use aenv_sandbox::Sandboxes;
use aenv_store::Collected;
use aenv_template::{GC_GRACE, Importer, Logins, Templates};
use aenv_types::{Project, Shape};
use aenv_volume::Volumes;

use crate::containers::Watchers;
use crate::idempotency::Idempotency;
use crate::keys::Keys;
use crate::local_node::LocalNode;
use crate::lookups::Lookups;
use crate::nodes::Nodes;
use crate::records::Records;
use crate::routing::router::Router;
use crate::routing::traffic::Traffic;
use crate::timings::Timings;
use crate::upkeep::Upkeep;
use crate::{Cipher, Error, Result, detached};

/// What the server opens, and passes to [`Control::new`].
pub struct Components {
    pub catalog: Catalog,
    pub history: Arc<History>,
    pub machines: Arc<Machines>,
    pub cluster: Option<Arc<Cluster>>,
    pub templates: Templates,
    pub importer: Arc<Importer>,
    pub builds: Arc<Builds>,
    pub converter: Converter,
    pub logins: Logins,
    pub operator_key: String,
    pub cipher: Cipher,
    pub volumes: Volumes,
    /// The socket on which the newest process of this server takes requests from the processes that it replaced.
    pub local_socket: PathBuf,
    /// The size of a container that asks for none.
    pub container_size: Shape,
}

pub struct Control {
    pub sandboxes: Sandboxes,
    pub templates: Templates,
    pub importer: Arc<Importer>,
    pub builds: Arc<Builds>,
    pub keys: Keys,
    pub node: LocalNode,
    pub upkeep: Upkeep,
    pub router: Arc<Router>,
    pub traffic: Traffic,
    pub timings: Timings,
    pub history: Arc<History>,
    pub(crate) machines: Arc<Machines>,
    pub(crate) cipher: Cipher,
    pub(crate) volumes: Volumes,
    pub(crate) containers: Watchers,
    pub(crate) container_size: Shape,
    pub(crate) differ: Differ,
    pub(crate) idempotency: Idempotency,
    pub(crate) catalog: Catalog,
}

impl Control {
    pub fn new(components: Components, sandboxes: Sandboxes) -> Self {
        let Components { catalog, machines, cluster, templates, converter, logins, .. } = components;
        let store = machines.store().clone();
        let lookups = Arc::<Lookups>::default();
        let router = Arc::new(Router {
            cluster: cluster.clone(),
            machines: machines.clone(),
            sandboxes: sandboxes.clone(),
            local_socket: components.local_socket,
        });
        Self {
            keys: Keys::new(components.operator_key, catalog.clone(), cluster, lookups.clone()),
            upkeep: Upkeep::new(
                catalog.clone(),
                store,
                templates.clone(),
                converter,
                logins,
                components.volumes.clone(),
            ),
            cipher: components.cipher,
            volumes: components.volumes,
            traffic: Traffic::new(router.clone(), lookups),
            node: LocalNode(machines.clone()),
            containers: Watchers::default(),
            container_size: components.container_size,
            differ: Differ::new(machines.clone()),
            idempotency: Idempotency::default(),
            timings: Timings::default(),
            history: components.history,
            importer: components.importer,
            builds: components.builds,
            machines,
            sandboxes,
            templates,
            router,
            catalog,
        }
    }

    /// Fails on a server that is in no cluster.
    pub fn nodes(&self) -> Result<Nodes<'_>> {
        let message =
            "this server is in no cluster: start each node with --catalog postgres://… and a shared --store";
        let cluster = self.router.cluster().ok_or_else(|| Error::Conflict(message.into()))?;
        Ok(Nodes { cluster, machines: &self.machines, sandboxes: &self.sandboxes })
    }

    pub fn records(&self, project: &Project) -> Records {
        Records { catalog: self.catalog.of(project) }
    }

    pub async fn set_quota(&self, project: &Project, quota: Quota) -> Result<()> {
        self.catalog.set_quota(project, quota).await?;
        if quota.storage_mib.is_some() {
            // This reads manifests, which may take longer than the client waits.
            let templates = self.templates.of(project);
            detached(async move { Ok(templates.count_older_templates().await?) }).await?;
        }
        Ok(())
    }

    /// Deletes the base snapshots and the stored objects that nothing has needed for `grace`, by default an hour.
    pub async fn collect_garbage(&self, grace: Option<Duration>) -> Result<Collected> {
        let grace = grace.unwrap_or(GC_GRACE);
        if let Err(error) = self.machines.base_snapshots().trim(grace).await {
            tracing::warn!("unused base snapshots stay until the next collection: {error:#}");
        }
        self.upkeep.collect(grace).await
    }
}
