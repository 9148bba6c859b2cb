//! One running sandbox's way out: keeps its firewall in step with its policy and with the names that it resolves.

use std::io;

use std::sync::Arc;

use aenv_sync::blocking;
use aenv_types::{Policy, Ranges, Resolved};
use futures_util::{StreamExt, stream};
use tokio::sync::{Mutex, Notify};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::resolver::Answer;
use crate::{Namespace, Network, conntrack, firewall, resolver};

/// Dropping this stops the resolver. The rules stay for as long as the namespace.
pub struct Egress {
    filter: Arc<Filter>,
    _resolver: DropGuard,
}

impl Egress {
    pub(crate) async fn start(
        namespace: Arc<Namespace>,
        network: Network,
        policy: Policy,
        resolved: Resolved,
    ) -> io::Result<Self> {
        let rules = Mutex::new(Rules { policy: Policy::default(), resolved, installed: String::new() });
        let filter = Arc::new(Filter {
            namespace,
            network,
            rules,
            learned: Notify::new(),
            lookup_turn: Mutex::new(()),
        });
        // Queries wait in its socket until the rules are there.
        let resolver = resolver::serve(filter.clone())?;
        filter.enforce(policy).await?;
        let stop = CancellationToken::new();
        tokio::spawn(stop.clone().run_until_cancelled_owned(resolver));
        Ok(Self { filter, _resolver: stop.drop_guard() })
    }

    /// For a namespace in which nothing of a user's has run, so that there is no connection to cut.
    pub async fn reassign(&self, policy: Policy, resolved: Resolved) -> io::Result<()> {
        self.filter.rules.lock().await.resolved = resolved;
        self.filter.enforce(policy).await.map(drop)
    }

    /// When this returns, the connections that `policy` forbids are cut.
    pub async fn enforce(&self, policy: Policy) -> io::Result<()> {
        let ranges = self.filter.enforce(policy).await?;
        let namespace = self.filter.namespace.clone();
        blocking(move || namespace.enter(|| conntrack::cut(|address| !ranges.permit(address)))).await
    }

    /// The answers that the rules rest on. A restored guest still holds them, so its next `Egress` needs them too.
    pub async fn resolved(&self) -> Resolved {
        let rules = self.filter.rules.lock().await;
        rules.resolved.needed_by(&rules.policy)
    }

    /// Returns when a lookup has added to [`Self::resolved`].
    pub async fn learned(&self) {
        self.filter.learned.notified().await;
    }
}

/// What the resolver shares with its owner.
pub(crate) struct Filter {
    pub(crate) namespace: Arc<Namespace>,
    network: Network,
    rules: Mutex<Rules>,
    learned: Notify,
    lookup_turn: Mutex<()>,
}

struct Rules {
    policy: Policy,
    /// Also what no rule needs yet: a later policy may name the peer of a connection that is open now.
    resolved: Resolved,
    /// The script that the kernel has.
    installed: String,
}

impl Filter {
    pub(crate) async fn resolves(&self, name: &str) -> bool {
        self.rules.lock().await.policy.resolves(name)
    }

    /// Waits until the host's resolvers may be asked. A guest has one place in that queue, so guests take turns.
    pub(crate) async fn wait_to_look_up(&self) {
        let _turn = self.lookup_turn.lock().await;
        self.network.lookups().wait().await;
    }

    /// Says whether the guest may have the answer. It connects at once, so the rules are ready when this returns.
    pub(crate) async fn learn(&self, name: &str, answer: &Answer) -> io::Result<bool> {
        let Rules { policy, resolved, installed } = &mut *self.rules.lock().await;
        if !answer.aliases.iter().all(|alias| policy.follows(name, alias)) {
            return Ok(false);
        }
        resolved.note(name, &answer.addresses, policy);
        if self.install(policy, resolved, installed).await? {
            self.learned.notify_one();
        }
        Ok(true)
    }

    async fn enforce(&self, new: Policy) -> io::Result<Ranges> {
        // A guest that knows a denied domain's address never asks for it.
        let lookups: Vec<_> =
            new.denied_domains().map(async |name| (name, resolver::addresses_of(name).await)).collect();
        let denied: Vec<_> = stream::iter(lookups)
            .buffer_unordered(resolver::MAX_AT_ONCE)
            .take_until(tokio::time::sleep(3 * resolver::TIMEOUT))
            .collect()
            .await;

        let Rules { policy, resolved, installed } = &mut *self.rules.lock().await;
        for (name, addresses) in denied {
            resolved.note(name, &addresses, &new);
        }
        self.install(&new, resolved, installed).await?;
        *policy = new;
        Ok(policy.ranges(resolved))
    }

    /// Says whether the rules changed.
    async fn install(
        &self,
        policy: &Policy,
        resolved: &Resolved,
        installed: &mut String,
    ) -> io::Result<bool> {
        let script = self.network.sandbox_rules(&policy.ranges(resolved), policy.has_domains());
        if *installed == script {
            return Ok(false);
        }
        let namespace = self.namespace.clone();
        *installed = blocking(move || namespace.enter(|| firewall::apply(&script)).map(|()| script)).await?;
        Ok(true)
    }
}
