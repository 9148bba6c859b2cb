//! The Unix socket. Whoever can use it has the project's key, so only its own user may.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustix::process::geteuid;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::routes::Relay;

/// How long connections may stay open once the relay is to end.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(75);

/// Dropping this removes the socket.
pub(super) struct Socket {
    path: PathBuf,
    connections: watch::Sender<usize>,
    _accepting: AbortOnDropHandle<()>,
}

impl Socket {
    pub(super) fn serve(path: &Path, relay: Arc<Relay>) -> Result<Self> {
        let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
        let is_refused = |error: std::io::Error| error.kind() == std::io::ErrorKind::ConnectionRefused;
        // A relay that was killed has left it behind.
        if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(is_refused) {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)
            .with_context(|| format!("cannot listen on {}: choose another path", path.display()))?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        let connections = watch::Sender::new(0);
        let accepting = tokio::spawn(accept(listener, relay, connections.clone()));
        Ok(Self { path: path.into(), connections, _accepting: AbortOnDropHandle::new(accepting) })
    }

    /// Returns once no client has been connected for `time`.
    pub(super) async fn until_unused_for(&self, time: Duration) {
        let mut connections = self.connections.subscribe();
        let unused = async {
            while connections.wait_for(|count| *count == 0).await.is_ok()
                && !time.is_zero()
                && timeout(time, connections.changed()).await.is_ok()
            {}
        };
        let _ = timeout(DRAIN_TIMEOUT, unused).await;
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn accept(listener: UnixListener, relay: Arc<Relay>, connections: watch::Sender<usize>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        // Another user may have connected before the socket had its mode.
        if stream.peer_cred().is_ok_and(|peer| peer.uid() == geteuid().as_raw()) {
            let (relay, connections) = (relay.clone(), connections.clone());
            connections.send_modify(|count| *count += 1);
            tokio::spawn(async move {
                let service = service_fn(|request| {
                    let relay = relay.clone();
                    async move { Ok::<_, Infallible>(relay.answer(request).await) }
                });
                let _ = http1::Builder::new()
                    .title_case_headers(true)
                    .serve_connection(TokioIo::new(stream), service)
                    .with_upgrades()
                    .await;
                connections.send_modify(|count| *count -= 1);
            });
        }
    }
}
