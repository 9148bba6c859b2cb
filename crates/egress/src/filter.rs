//! Keeps a sandbox's firewall in step with its policy and with the names that its guest has resolved.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use aenv_net::{Firewall, Namespace, SandboxRules};
use aenv_sync::blocking;
use aenv_types::{Policy, Resolved};
use tokio::sync::{Mutex, Notify, watch};

use crate::refusals::Refusals;
use crate::wire::Settings;
use crate::{Credentials, resolver};

pub(crate) struct Filter {
    pub(crate) namespace: Arc<Namespace>,
    /// Its receivers hear of a new policy, and of no other change.
    pub(crate) rules: watch::Sender<Rules>,
    /// Tells of a lookup that has changed the firewall. Each server that holds the namespace has a receiver.
    pub(crate) learned: watch::Sender<()>,
    /// Ends all of the proxy's connections.
    pub(crate) forgotten: Notify,
    pub(crate) refusals: Refusals,
    /// The firewall, and the script that was last applied. This is locked during a change.
    installed: Mutex<(Firewall, SandboxRules)>,
}

#[derive(Default)]
pub(crate) struct Rules {
    pub(crate) policy: Policy,
    pub(crate) credentials: Credentials,
    /// Includes names that no rule mentions, because a later policy may deny the peer of an open connection.
    pub(crate) resolved: Resolved,
    /// The policy's own resolvers, without those that the operator keeps closed.
    pub(crate) resolvers: Option<Vec<Ipv4Addr>>,
}

impl Filter {
    pub(crate) fn new(namespace: Namespace, firewall: Firewall) -> Self {
        let (rules, learned, forgotten, refusals) = Default::default();
        let installed = Mutex::new((firewall, SandboxRules::default()));
        Self { namespace: namespace.into(), rules, learned, forgotten, refusals, installed }
    }

    /// The answers that the rules depend on.
    pub(crate) fn resolved(&self) -> Resolved {
        let rules = self.rules.borrow();
        rules.resolved.needed_by(&rules.policy)
    }

    /// Returns whether the guest may have a DNS answer. If so, the rules already cover the answer's addresses.
    pub(crate) async fn learn(
        &self,
        name: &str,
        aliases: &[String],
        addresses: &[Ipv4Addr],
    ) -> io::Result<bool> {
        let (firewall, installed) = &mut *self.installed.lock().await;
        if !aliases.iter().all(|alias| self.rules.borrow().policy.may_follow(name, alias)) {
            return Ok(false);
        }
        self.change_quietly(|Rules { policy, resolved, .. }| resolved.record(name, addresses, policy));
        let ranges = {
            let rules = self.rules.borrow();
            rules.policy.ranges(&rules.resolved)
        };
        if self.install(firewall.sandbox_rules(&ranges), installed).await? {
            self.learned.send_replace(());
        }
        Ok(true)
    }

    /// Keeps the answers and the firewall that it has, unless others are given. Returns [`Self::resolved`].
    pub(crate) async fn set(
        &self,
        Settings { policy, credentials }: Settings,
        resolved: Option<Resolved>,
        new_firewall: Option<Firewall>,
    ) -> io::Result<Resolved> {
        let looked_up = resolver::resolve_all(policy.domains_to_resolve().map(String::from).collect()).await;
        let (firewall, installed) = &mut *self.installed.lock().await;
        if let Some(new) = new_firewall {
            *firewall = new;
        }
        let mut resolved = resolved.unwrap_or_else(|| self.rules.borrow().resolved.clone());
        looked_up.iter().for_each(|(name, addresses)| resolved.record(name, addresses, &policy));
        self.install(firewall.sandbox_rules(&policy.ranges(&resolved)), installed).await?;
        let is_reachable = |server: &Ipv4Addr| firewall.config().is_reachable(SocketAddrV4::new(*server, 53));
        let resolvers =
            policy.resolvers().map(|servers| servers.iter().copied().filter(is_reachable).collect());
        self.rules.send_replace(Rules { policy, credentials, resolved, resolvers });
        Ok(self.resolved())
    }

    /// Also resets the open connections that the policy forbids. The proxy does the same with its own.
    pub(crate) async fn enforce(&self, settings: Settings) -> io::Result<Resolved> {
        let has_new_route = self.rules.borrow().policy.socks.is_none() && settings.policy.socks.is_some();
        let policy = settings.policy.clone();
        let resolved = self.set(settings, None, None).await?;
        let (namespace, ranges) = (self.namespace.clone(), policy.ranges(&resolved));
        let is_forbidden =
            move |peer| has_new_route || !(ranges.permit(peer) || ranges.judged.contains(peer));
        blocking(move || aenv_net::reset_connections(&namespace, is_forbidden)).await.map(|()| resolved)
    }

    pub(crate) fn set_credentials(&self, credentials: Credentials) {
        self.change_quietly(|rules| rules.credentials = credentials);
    }

    pub(crate) async fn forget_connections(&self) -> io::Result<()> {
        self.forgotten.notify_waiters();
        let namespace = self.namespace.clone();
        blocking(move || aenv_net::forget_connections(&namespace)).await
    }

    fn change_quietly(&self, change: impl FnOnce(&mut Rules)) {
        self.rules.send_if_modified(|rules| {
            change(rules);
            false
        });
    }

    /// Returns whether the rules changed.
    async fn install(&self, script: SandboxRules, installed: &mut SandboxRules) -> io::Result<bool> {
        if *installed == script {
            return Ok(false);
        }
        let namespace = self.namespace.clone();
        *installed = blocking(move || script.install(&namespace).map(|()| script)).await?;
        Ok(true)
    }
}
