//! The services' networks. Each is a bridge in the agent's namespace, which plays the part of Docker's host.
//!
//! ```text
//! the host ── eth0 ─┤ NAT ├─ br1 ─┬─ veth ── eth0 ─┤ a service
//!                                 └─ veth ── eth0 ─┤ another
//! ```
//!
//! So all that leaves has the sandbox's one address, and meets the sandbox's egress rules.

mod bridges;
mod link;
mod nat;
mod resolver;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, Weak};

use aenv_guest_protocol::container::Spec;
use aenv_guest_protocol::link::GUEST;
use aenv_guest_protocol::service::{DEFAULT_NETWORK, Endpoint};
use aenv_sync::lock;

use self::bridges::{Address, Bridges, MAX_NETWORKS};
pub(super) use self::link::Link;
pub(super) use self::resolver::RESOLVER;
use crate::error::invalid;

#[derive(Default)]
pub(super) struct Networks {
    /// Work on these may wait for a module to load, so the agent's main thread never takes this lock.
    bridges: Mutex<Bridges>,
    /// By the keys of their services.
    members: Mutex<HashMap<String, Member>>,
}

/// A service keeps its addresses until it is removed.
#[derive(Clone, Default)]
struct Member {
    endpoints: Vec<(Endpoint, Address)>,
    /// Set while it runs.
    link: Weak<Link>,
}

/// Whether names resolve through [`RESOLVER`].
pub(super) fn has_resolver(spec: &Spec) -> bool {
    spec.service.iter().flat_map(|service| &service.endpoints).any(|it| it.network != DEFAULT_NETWORK)
}

impl Networks {
    /// This may block.
    pub(super) fn prepare(&self) -> io::Result<()> {
        lock(&self.bridges).prepare()
    }

    /// Gives a container its addresses, unless it has them.
    pub(super) fn reserve(&self, spec: &Spec) -> io::Result<Vec<Ipv4Addr>> {
        let Some(service) = &spec.service else {
            return Ok(Vec::from_iter(spec.has_network.then_some(GUEST.address)));
        };
        let key = service.network_of.as_ref().unwrap_or(&spec.key);
        let mut members = lock(&self.members);
        if !members.contains_key(key) {
            let mut endpoints = Vec::new();
            for endpoint in &service.endpoints {
                let taken =
                    Vec::from_iter(members.values().flat_map(|member| &member.endpoints).chain(&endpoints));
                endpoints.push((endpoint.clone(), free_address(&endpoint.network, &taken)?));
            }
            members.insert(key.clone(), Member { endpoints, link: Weak::new() });
        }
        // The service may have been renamed.
        let known = members.get_mut(&spec.key).into_iter().flat_map(|member| &mut member.endpoints);
        known.zip(&service.endpoints).for_each(|((known, _), endpoint)| known.clone_from(endpoint));
        Ok(members[key].endpoints.iter().map(|(_, address)| address.ip()).collect())
    }

    pub(super) fn release(&self, key: &str) {
        lock(&self.members).remove(key);
    }

    /// The network namespace for a run of a service. It comes after [`Self::reserve`], and may block.
    pub(super) fn connect(self: &Arc<Self>, spec: &Spec) -> io::Result<Option<Arc<Link>>> {
        let Some(service) = &spec.service else { return Ok(None) };
        let key = service.network_of.as_ref().unwrap_or(&spec.key);
        let member = lock(&self.members).get(key).cloned().unwrap_or_default();
        if service.network_of.is_some() {
            let stopped = || invalid("cannot join network of a non running container".into());
            return member.link.upgrade().ok_or_else(stopped).map(Some);
        }
        let mut bridges = lock(&self.bridges);
        member
            .endpoints
            .iter()
            .try_for_each(|(endpoint, address)| bridges.ensure(*address, endpoint.is_internal))?;
        drop(bridges);
        let link = Arc::new(Link::new(self, spec, &member.endpoints)?);
        lock(&self.members).entry(key.clone()).or_default().link = Arc::downgrade(&link);
        Ok(Some(link))
    }

    /// Takes a service whose run has ended off its networks. This may block.
    pub(super) fn disconnect(&self, key: &str) {
        let mut members = lock(&self.members);
        let Some(member) = members.get_mut(key) else { return };
        member.link = Weak::new();
        let addresses = Vec::from_iter(member.endpoints.iter().map(|(_, address)| *address));
        drop(members);
        addresses.into_iter().for_each(link::unplug);
    }

    /// With the gateways, from which the agent connects.
    pub(super) fn all_addresses(&self) -> Vec<IpAddr> {
        let members = lock(&self.members);
        let addresses = members.values().flat_map(|member| &member.endpoints);
        addresses.flat_map(|(_, address)| [address.ip(), address.gateway().ip()]).map(IpAddr::V4).collect()
    }

    /// The running services that share a network with the service `key`, by network. It is among them.
    fn neighbours(&self, key: &str) -> BTreeMap<String, Vec<(Vec<String>, Ipv4Addr)>> {
        let members = lock(&self.members);
        let own = members.get(key).into_iter().flat_map(|member| &member.endpoints);
        let own = own.filter(|(endpoint, _)| endpoint.network != DEFAULT_NETWORK);
        let mut networks =
            BTreeMap::from_iter(own.map(|(endpoint, _)| (endpoint.network.clone(), Vec::new())));
        for (endpoint, address) in
            members.values().filter(|it| it.link.strong_count() > 0).flat_map(|it| &it.endpoints)
        {
            networks
                .get_mut(&endpoint.network)
                .into_iter()
                .for_each(|it| it.push((endpoint.names.clone(), address.ip())));
        }
        networks
    }
}

/// As under Docker, the default network is the first, and the others take the lowest number that is free.
fn free_address(network: &str, taken: &[&(Endpoint, Address)]) -> io::Result<Address> {
    let known =
        taken.iter().find(|(endpoint, _)| endpoint.network == network).map(|(_, address)| address.network);
    let unused =
        || (1..=MAX_NETWORKS).find(|number| taken.iter().all(|(_, address)| address.network != *number));
    let network = known.or((network == DEFAULT_NETWORK).then_some(0)).or_else(unused);
    let network = network
        .ok_or_else(|| invalid(format!("the networks are over the limit of {MAX_NETWORKS}: use fewer")))?;
    let mut addresses = (2..u16::MAX).map(|host| Address { network, host });
    addresses
        .find(|address| taken.iter().all(|(_, other)| other != address))
        .ok_or(io::ErrorKind::AddrInUse.into())
}
