//! The egress process: it takes servers' requests, and serves each namespace for as long as that is needed.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_net::{Firewall, Namespace, NetworkConfig, RateLimiter};
use aenv_sync::{blocking, lock};
use aenv_types::Resolved;
use futures_util::future::join;
use tokio::net::UnixListener;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::filter::Filter;
use crate::proxy::{self, SystemRoots};
use crate::resolver;
use crate::wire::{Action, Connection, Request, Settings};

/// A VMM usually ends a moment after its server has let go of it. From then on it is looked for less and less often.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

struct Daemon {
    links: Mutex<HashMap<u32, Weak<Link>>>,
    lookups: Arc<RateLimiter>,
    roots: Arc<SystemRoots>,
}

/// Dropping it closes all of this process's sockets in the namespace. The rules last as long as the namespace does.
struct Link {
    filter: Arc<Filter>,
    _servers: AbortOnDropHandle<((), ())>,
}

/// Runs until the process is killed.
pub fn serve(socket: &Path) -> io::Result<()> {
    let lookups = RateLimiter::for_lookups()?.into();
    let daemon = Arc::new(Daemon { links: Mutex::default(), lookups, roots: Arc::default() });
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
        let listener = aenv_host::listen(socket)?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(daemon.clone().answer(Connection::new(stream)))),
                Err(error) => {
                    tracing::error!("cannot accept a request: {error}");
                    sleep(MAX_POLL_INTERVAL).await;
                }
            }
        }
    })
}

impl Daemon {
    async fn answer(self: Arc<Self>, mut server: Connection) -> io::Result<()> {
        let Request(number, action) = server.receive().await?;
        let known = lock(&self.links).get(&number).and_then(Weak::upgrade);
        let filter = known.as_ref().map(|link| link.filter.clone());
        match (action, filter) {
            (Action::Attach { namespace, config, settings, resolved }, _) => {
                match self.attach(number, &namespace, config, settings, resolved).await {
                    Ok(link) => hold(link, server).await,
                    Err(error) => server.send_reply(Err::<(), _>(error)).await,
                }
            }
            (_, None) => {
                let error = io::Error::other("the egress process has just restarted: try again");
                server.send_reply(Err::<(), _>(error)).await
            }
            (Action::Reassign(settings, resolved), Some(filter)) => {
                server.send_reply(filter.set(settings, Some(resolved), None).await).await
            }
            (Action::Enforce(settings), Some(filter)) => {
                server.send_reply(filter.enforce(settings).await).await
            }
            (Action::SetCredentials(credentials), Some(filter)) => {
                filter.set_credentials(credentials);
                server.send_reply(Ok(())).await
            }
            (Action::ForgetConnections, Some(filter)) => {
                server.send_reply(filter.forget_connections().await).await
            }
            (Action::Resolved, Some(filter)) => server.send_reply(Ok(filter.resolved())).await,
            (Action::Refusals(vm), Some(filter)) => {
                let changed = blocking(move || Ok(filter.refusals.changed(&filter.namespace, vm)));
                server.send_reply(changed.await).await
            }
        }
    }

    async fn attach(
        &self,
        number: u32,
        namespace: &Path,
        config: NetworkConfig,
        settings: Settings,
        resolved: Resolved,
    ) -> io::Result<Arc<Link>> {
        let firewall = Firewall::new(config)?;
        let known = lock(&self.links).get(&number).and_then(Weak::upgrade);
        // This process knows better than a new server what the guest has looked up.
        if let Some(link) = known {
            return link.filter.set(settings, None, Some(firewall)).await.map(|_| link);
        }
        let filter = Arc::new(Filter::new(Namespace::open(namespace)?, firewall));
        // Queries and connections wait in the sockets until the rules are installed.
        let resolver = resolver::serve(filter.clone(), self.lookups.clone())?;
        let proxy = proxy::serve(filter.clone(), self.roots.clone())?;
        filter.set(settings, Some(resolved), None).await?;
        let link =
            Arc::new(Link { filter, _servers: AbortOnDropHandle::new(tokio::spawn(join(resolver, proxy))) });
        let mut links = lock(&self.links);
        links.retain(|_, link| link.strong_count() > 0);
        links.insert(number, Arc::downgrade(&link));
        Ok(link)
    }
}

/// Keeps the link while the server does, and then until its guest is gone or another server has it.
async fn hold(link: Arc<Link>, mut server: Connection) -> io::Result<()> {
    let mut learned = link.filter.learned.subscribe();
    while server.send_reply(Ok(link.filter.resolved())).await.is_ok() {
        tokio::select! {
            _ = learned.changed() => {}
            () = server.closed() => break,
        }
    }
    drop(server);
    drop(learned);
    let mut interval = MIN_POLL_INTERVAL;
    while link.filter.learned.receiver_count() == 0 && link.filter.namespace.has_guest() {
        sleep(interval).await;
        interval = MAX_POLL_INTERVAL.min(2 * interval);
    }
    Ok(())
}
