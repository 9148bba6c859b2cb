//! One server's share of the host's network.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ipnet::Ipv4Net;

use crate::policy::Ranges;

use crate::{Egress, Namespace, Policy, Resolved, blocking, firewall, neighbours, uplink};

const GUARD_INTERVAL: Duration = Duration::from_secs(1);

/// What the operator grants every guest.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// Guests may reach the host and private ranges only within these.
    pub opened: Vec<Ipv4Net>,
    /// The most bytes a second, each way. Zero is no limit.
    pub rate: u64,
}

#[derive(Clone)]
pub struct Network {
    group: u32,
    terms: Arc<Terms>,
}

impl Network {
    /// Makes the host a gateway for guests. `server` tells this server's rules from others', and stays the same
    /// across its restarts.
    pub fn open(server: u32, terms: Terms) -> io::Result<Self> {
        let terms = Arc::new(Terms { opened: Ipv4Net::aggregate(&terms.opened), ..terms });
        // Groups are signed in some tools, and every other device is in the zeroth.
        let network = Self { group: server >> 1 | 1, terms };
        network.install()?;
        Ok(network)
    }

    /// Puts the rules back whenever they are gone, as they are after the host's firewall has been reloaded.
    pub async fn guard(&self) -> Infallible {
        loop {
            tokio::time::sleep(GUARD_INTERVAL).await;
            let network = self.clone();
            let repair = move || match firewall::exists(&firewall::host_table(network.group))? {
                true => Ok(()),
                false => network
                    .install()
                    .inspect(|()| tracing::warn!("the firewall was flushed; its rules are back")),
            };
            if let Err(error) = blocking(repair).await {
                tracing::error!("cannot restore the host's firewall: {error}");
            }
        }
    }

    /// Removes the rules. No guest of this server may be left.
    pub fn close(&self) -> io::Result<()> {
        let table = firewall::host_table(self.group);
        neighbours::withdraw(&table);
        firewall::apply(&format!("add table ip {table}\ndelete table ip {table}\n"))
    }

    fn install(&self) -> io::Result<()> {
        firewall::apply(&firewall::for_host(self.group, &self.terms.opened))?;
        neighbours::ask_for_passage(&firewall::host_table(self.group));
        uplink::enable_forwarding()
    }

    /// Gives `namespace` its way out, or takes over the one that an earlier server gave it.
    pub async fn connect(
        &self,
        namespace: Arc<Namespace>,
        policy: Policy,
        resolved: Resolved,
    ) -> io::Result<Egress> {
        // The rules first, so that no packet ever leaves unjudged.
        let egress = Egress::start(namespace.clone(), self.terms.clone(), policy, resolved).await?;
        let group = self.group;
        blocking(move || uplink::join(&namespace, group)).await?;
        Ok(egress)
    }
}

/// Builds a guest's network between two scratch namespaces, which leaves the host's alone.
pub fn check_support() -> io::Result<()> {
    let (host, sandbox) = (Namespace::create()?, Namespace::create()?);
    let nothing = Ranges { allowed: Vec::new(), denied: Vec::new() };
    sandbox.enter(|| firewall::apply(&firewall::for_sandbox(&nothing, &Terms::default(), true)))?;
    host.enter(|| uplink::join(&sandbox, Network::open(0, Terms::default())?.group))
}
