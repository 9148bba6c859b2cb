//! The networks that a create request asks for.

use std::collections::BTreeMap;

use aenv_guest_protocol::service::{DEFAULT_NETWORK, Endpoint};

use super::config::{Config, unsupported};
use crate::Result;

#[derive(Default)]
pub(super) struct Network {
    /// Each has its network as the request names it, and only the aliases as its names.
    pub(super) endpoints: Vec<Endpoint>,
    /// Each alias, with the container that it stands for.
    pub(super) links: BTreeMap<String, String>,
    /// The container whose network namespace it is to use.
    pub(super) shared_with: Option<String>,
}

impl Network {
    pub(super) fn asked_for(config: &Config) -> Result<Self> {
        let mode = config.host_config.network_mode.as_str();
        if mode == "none" || config.network_disabled {
            return Ok(Self::default());
        } else if let Some(owner) = mode.strip_prefix("container:") {
            return Ok(Self { shared_with: Some(owner.into()), ..Self::default() });
        }
        let given = &config.networking_config.endpoints_config;
        let mut network = Self::default();
        let first = Some(mode).filter(|mode| !mode.is_empty() || given.is_empty());
        for name in first.into_iter().chain(given.keys().map(String::as_str)) {
            let names = given.get(name).map(|endpoint| endpoint.aliases.clone()).unwrap_or_default();
            let name = match name {
                "" | "default" => DEFAULT_NETWORK,
                "host" => return Err(unsupported("NetworkMode=host")),
                name => name,
            };
            network.add(Endpoint { network: name.into(), is_internal: false, names });
        }
        let links = given.values().flat_map(|endpoint| &endpoint.links).chain(&config.host_config.links);
        let links = links.map(|link| link.split_once(':').unwrap_or((link, link)));
        network.links = links.map(|(target, alias)| (alias.into(), target.into())).collect();
        if !network.links.is_empty() && network.own().next().is_none() {
            return Err(unsupported("Links on the default network"));
        }
        Ok(network)
    }

    /// A network may be named twice, as by its name and by its ID.
    pub(super) fn add(&mut self, endpoint: Endpoint) {
        match self.endpoints.iter_mut().find(|known| known.network == endpoint.network) {
            Some(known) if known.names.is_empty() => known.names = endpoint.names,
            Some(_) => {}
            None => self.endpoints.push(endpoint),
        }
    }

    /// The names of the user's own networks.
    pub(super) fn own(&self) -> impl Iterator<Item = &String> {
        self.endpoints.iter().map(|endpoint| &endpoint.network).filter(|name| *name != DEFAULT_NETWORK)
    }

    pub(super) fn has_way_out(&self) -> bool {
        self.endpoints.iter().any(|endpoint| !endpoint.is_internal)
    }
}
