//! A running sandbox's egress: its firewall rules and its DNS server.

use std::io;
use std::sync::Arc;

use aenv_guest_protocol::link::GUEST;
use aenv_sync::blocking;
use aenv_types::{Policy, Ranges, Resolved};
use tokio_util::task::AbortOnDropHandle;

use crate::connection_limits::RateLimiter;
use crate::filter::Filter;
use crate::{conntrack, resolver};

/// Dropping this stops the DNS server. The rules last as long as the namespace.
pub struct Egress {
    filter: Arc<Filter>,
    _resolver: AbortOnDropHandle<()>,
}

impl Egress {
    pub(crate) async fn start(filter: Filter, policy: Policy, lookups: Arc<RateLimiter>) -> io::Result<Self> {
        let filter = Arc::new(filter);
        // Queries wait in the resolver's socket until the rules are installed.
        let resolver = resolver::serve(filter.clone(), lookups)?;
        set_policy(&filter, policy).await?;
        Ok(Self { filter, _resolver: AbortOnDropHandle::new(tokio::spawn(resolver)) })
    }

    /// Sets the policy of a pooled VM. No user's code has run in it, so there are no connections to reset.
    pub async fn reassign(&self, policy: Policy, resolved: Resolved) -> io::Result<()> {
        self.filter.set_resolved(resolved).await;
        set_policy(&self.filter, policy).await.map(drop)
    }

    /// Sets the policy, and resets the open connections that it forbids.
    pub async fn enforce(&self, policy: Policy) -> io::Result<()> {
        let ranges = set_policy(&self.filter, policy).await?;
        let namespace = self.filter.namespace.clone();
        blocking(move || namespace.enter(|| conntrack::reset(|address| !ranges.permit(address)))).await
    }

    /// Forgets the guest's connections, as a restore into a new namespace does. Its next write to each gets a reset.
    pub async fn forget_connections(&self) -> io::Result<()> {
        let namespace = self.filter.namespace.clone();
        blocking(move || namespace.enter(|| conntrack::delete(Some(GUEST.address), |_, _| true)))
            .await
            .map(drop)
    }

    /// The DNS answers that the rules depend on. A restored guest has them cached, so its next `Egress` needs them.
    pub async fn resolved(&self) -> Resolved {
        self.filter.resolved().await
    }

    /// Returns a function that reads the destinations that were refused more often since it was last called, each with
    /// its whole count. It may block.
    pub fn refusals(&self, vm: aenv_types::VmId) -> impl FnOnce() -> Vec<crate::Refusal> + use<> {
        let filter = self.filter.clone();
        move || filter.refusals.changed(&filter.namespace, vm)
    }

    /// Waits until a lookup has added to [`Self::resolved`].
    pub async fn learned(&self) {
        self.filter.learned.notified().await;
    }
}

async fn set_policy(filter: &Filter, policy: Policy) -> io::Result<Ranges> {
    // A guest that knows a denied domain's address never asks for it, so the server looks those domains up itself.
    let denied = resolver::resolve_all(policy.denied_domains().map(String::from).collect()).await;
    filter.set_policy(policy, denied).await
}
