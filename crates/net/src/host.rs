//! One server's share of the host's network.

use std::io;
use std::sync::Arc;

use ipnet::Ipv4Net;

use crate::policy::Ranges;
use crate::uplink::PREFIX;
use crate::{Egress, Namespace, Policy, Resolved, blocking, firewall, uplink};

pub struct Network {
    group: u32,
    opened: Arc<[Ipv4Net]>,
}

impl Network {
    /// Makes the host a gateway for guests. `server` tells this server's rules from others', and stays the same
    /// across its restarts. Guests may reach the host and private ranges only within `opened`.
    pub fn open(server: u32, opened: Vec<Ipv4Net>) -> io::Result<Self> {
        // Groups are signed in some tools, and every other device is in the zeroth.
        let network = Self { group: server >> 1 | 1, opened: Ipv4Net::aggregate(&opened).into() };
        firewall::apply(&firewall::for_host(network.group, &network.opened))?;
        uplink::enable_forwarding()?;
        Ok(network)
    }

    /// Removes the rules. No guest of this server may be left.
    pub fn close(&self) -> io::Result<()> {
        let table = firewall::host_table(self.group);
        firewall::apply(&format!("add table ip {table}\ndelete table ip {table}\n"))
    }

    /// Gives `namespace` its way out, or takes over the one that an earlier server gave it.
    pub async fn connect(
        &self,
        namespace: Arc<Namespace>,
        policy: Policy,
        resolved: Resolved,
    ) -> io::Result<Egress> {
        // The rules first, so that no packet ever leaves unjudged.
        let egress = Egress::start(namespace.clone(), self.opened.clone(), policy, resolved).await?;
        let group = self.group;
        blocking(move || uplink::join(&namespace, group)).await?;
        Ok(egress)
    }
}

/// Builds a guest's network between two scratch namespaces, which leaves the host's alone.
pub fn check_support() -> io::Result<()> {
    let (host, sandbox) = (Namespace::create()?, Namespace::create()?);
    let nothing = Ranges { allowed: Vec::new(), denied: Vec::new() };
    sandbox.enter(|| firewall::apply(&firewall::for_sandbox(&nothing, &[], true)))?;
    host.enter(|| uplink::join(&sandbox, Network::open(0, Vec::new())?.group))
}

/// Fails if another firewall, such as Docker's or ufw, drops forwarded packets. No rule of ours can overrule that.
pub fn check_forwarding() -> io::Result<()> {
    let ruleset = aenv_process::run(aenv_process::tool("nft").args(["--terse", "list", "ruleset"]))?;
    let nftables = String::from_utf8_lossy(&ruleset);
    let drops = nftables.lines().any(|line| line.contains("hook forward") && line.contains("policy drop"));
    if drops && !nftables.contains(&format!("\"{PREFIX}*\"")) {
        return Err(io::Error::other(format!(
            "the host's firewall drops forwarded packets, so guests reach nothing: run `iptables -I FORWARD -i \
             {PREFIX}+ -j ACCEPT` and the same with -o, or add their like to your nftables rules"
        )));
    }
    Ok(())
}
