//! Keeps a sandbox's firewall in step with its policy and with the names that its guest has resolved.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use aenv_sync::blocking;
use aenv_types::{Policy, Ranges, Resolved};
use tokio::sync::{Mutex, Notify};

use crate::firewall::{self, Firewall};
use crate::namespace::Namespace;
use crate::refusals::Refusals;

pub(crate) struct Filter {
    pub(crate) namespace: Arc<Namespace>,
    firewall: Arc<Firewall>,
    rules: Mutex<Rules>,
    /// Notified when a lookup has changed the rules.
    pub(crate) learned: Notify,
    pub(crate) refusals: Refusals,
}

#[derive(Default)]
struct Rules {
    policy: Policy,
    /// Includes names that no rule mentions, because a later policy may deny the peer of an open connection.
    resolved: Resolved,
    /// The nftables script that was last applied.
    installed: String,
}

impl Filter {
    pub(crate) fn new(namespace: Arc<Namespace>, firewall: Arc<Firewall>, resolved: Resolved) -> Self {
        let rules = Mutex::new(Rules { resolved, ..Rules::default() });
        Self { namespace, firewall, rules, learned: Notify::new(), refusals: Refusals::default() }
    }

    pub(crate) async fn may_resolve(&self, name: &str) -> bool {
        self.rules.lock().await.policy.may_resolve(name)
    }

    pub(crate) async fn resolved(&self) -> Resolved {
        let rules = self.rules.lock().await;
        rules.resolved.needed_by(&rules.policy)
    }

    pub(crate) async fn set_resolved(&self, resolved: Resolved) {
        self.rules.lock().await.resolved = resolved;
    }

    /// Returns whether the guest may have a DNS answer. If so, the rules already cover the answer's addresses.
    pub(crate) async fn learn(
        &self,
        name: &str,
        aliases: &[String],
        addresses: &[Ipv4Addr],
    ) -> io::Result<bool> {
        let Rules { policy, resolved, installed } = &mut *self.rules.lock().await;
        if !aliases.iter().all(|alias| policy.may_follow(name, alias)) {
            return Ok(false);
        }
        resolved.record(name, addresses, policy);
        if self.install(policy, resolved, installed).await? {
            self.learned.notify_one();
        }
        Ok(true)
    }

    /// `denied` has the addresses of the domains that the new policy denies.
    pub(crate) async fn set_policy(
        &self,
        new: Policy,
        denied: Vec<(String, Vec<Ipv4Addr>)>,
    ) -> io::Result<Ranges> {
        let Rules { policy, resolved, installed } = &mut *self.rules.lock().await;
        for (name, addresses) in denied {
            resolved.record(&name, &addresses, &new);
        }
        self.install(&new, resolved, installed).await?;
        *policy = new;
        Ok(policy.ranges(resolved))
    }

    /// Returns whether the rules changed.
    async fn install(&self, policy: &Policy, resolved: &Resolved, current: &mut String) -> io::Result<bool> {
        let script = self.firewall.sandbox_rules(&policy.ranges(resolved), policy.has_domains());
        if *current == script {
            return Ok(false);
        }
        let namespace = self.namespace.clone();
        *current = blocking(move || namespace.enter(|| firewall::apply(&script)).map(|()| script)).await?;
        Ok(true)
    }
}
