//! Gives a guest what only some sandboxes have: volumes, a size within its VM's, and an authority to trust.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::control::{NFS_PORT, Setup, SharedVolume, UsableSize};
use aenv_net::Namespace;
use aenv_types::{Project, SandboxId, Settings, Shape, Size, VolumeMount};
use futures_util::future::BoxFuture;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

const BIND_INTERVAL: Duration = Duration::from_millis(20);

/// Serves a sandbox's volumes on the listener, for as long as the future is polled.
pub type ServeVolumes = Arc<dyn Fn(&Grant, TcpListener) -> BoxFuture<'static, ()> + Send + Sync>;

/// What a sandbox's settings give its guest.
#[derive(Clone)]
pub struct Grant {
    pub project: Project,
    pub sandbox: SandboxId,
    pub volumes: Vec<VolumeMount>,
    size: Option<UsableSize>,
}

impl Grant {
    pub fn new(project: &Project, sandbox: &SandboxId, settings: &Settings) -> Self {
        let usable = |size| {
            let shape: Shape = Size::within(Some(size), settings.shape);
            let spare_bytes = settings.shape.memory_bytes().saturating_sub(shape.memory_bytes());
            UsableSize { vcpus: shape.vcpus, memory_bytes: shape.memory_bytes(), spare_bytes }
        };
        let volumes = settings.volumes.clone();
        Self { project: project.clone(), sandbox: sandbox.clone(), volumes, size: settings.size.map(usable) }
    }

    /// For a VM that is no sandbox's. Its memory may have mounts, whose calls must be refused rather than left waiting.
    pub(crate) fn nothing() -> Self {
        Self { project: Project::default(), sandbox: SandboxId::random(), volumes: Vec::new(), size: None }
    }

    pub(crate) fn setup(&self, authority: Option<String>) -> Setup {
        let shared = |VolumeMount { volume, path, is_read_only, .. }: &VolumeMount| SharedVolume {
            export: format!("/{volume}"),
            path: path.clone(),
            is_read_only: *is_read_only,
        };
        let mut volumes = Vec::from_iter(self.volumes.iter().map(shared));
        volumes.sort_by(|one, other| one.path.cmp(&other.path));
        Setup { authority, volumes, size: self.size }
    }

    pub(crate) fn serve_volumes(
        &self,
        serve: ServeVolumes,
        namespace: Arc<Namespace>,
    ) -> AbortOnDropHandle<()> {
        let (grant, mut bound) = (self.clone(), namespace.listen(NFS_PORT));
        AbortOnDropHandle::new(tokio::spawn(async move {
            // The namespace's last owner closes the port a moment after it has let go.
            while bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse) {
                tokio::time::sleep(BIND_INTERVAL).await;
                bound = namespace.listen(NFS_PORT);
            }
            match bound {
                Ok(listener) => serve(&grant, listener).await,
                Err(error) => {
                    tracing::error!("cannot serve the volumes of sandbox {}: {error}", grant.sandbox)
                }
            }
        }))
    }
}
