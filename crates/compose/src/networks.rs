//! A service's networks, names and ports.

use std::ops::RangeInclusive;

use aenv_guest_protocol::service::Condition;
use serde_json::{Value, json};

use crate::node::{Fields, Node};
use crate::service::depend_on;
use crate::{Result, Scope, Service};

/// The key of the network that a service is on unless it names others.
const DEFAULT: &str = "default";
const MAX_PORTS: usize = 1024;

pub(crate) struct Network {
    pub(crate) name: String,
    pub(crate) is_internal: bool,
}

/// The prefix keeps a network that is called `default`, `bridge` or `none` apart from Docker's own.
fn name_of(key: &str) -> String {
    format!("compose_{key}")
}

pub(crate) fn declaration(key: &Node, fields: &mut Fields<'_>) -> Result<Network> {
    fields.ignore(&["labels", "attachable"]);
    fields.only("driver", &["bridge"])?;
    fields.only("external", &["false"])?;
    fields.only("enable_ipv6", &["false"])?;
    let is_internal = fields.read("internal", Node::flag)?.unwrap_or_default();
    Ok(Network { name: name_of(fields.take("name").unwrap_or(key).text()?), is_internal })
}

pub(crate) fn read(fields: &mut Fields<'_>, scope: &Scope<'_>, service: &mut Service) -> Result<()> {
    let own_name = fields.read("container_name", Node::string)?;
    let mut endpoints = serde_json::Map::new();
    let mut join = |key: &str, aliases: Vec<String>| {
        let name = scope.networks.get(key).map(|network| network.name.clone());
        let name = name.or_else(|| (key == DEFAULT).then(|| name_of(key)))?;
        endpoints
            .insert(name, json!({"Aliases": Vec::from_iter(aliases.into_iter().chain(own_name.clone()))}));
        Some(())
    };
    let networks = fields.read("networks", Node::named)?.unwrap_or_default();
    match fields.take("network_mode") {
        Some(mode) if !networks.is_empty() => {
            return Err(mode.error("`network_mode` and `networks` rule each other out: keep one"));
        }
        Some(mode) => service.container["HostConfig"]["NetworkMode"] = network_mode(mode, scope)?.into(),
        None if networks.is_empty() => _ = join(DEFAULT, Vec::new()),
        None => {}
    }
    for (key, mut options) in networks {
        options.ignore(&["priority"]);
        let undeclared = || key.error("the network is not declared: add it under `networks`");
        join(key.text()?, options.read("aliases", Node::strings)?.unwrap_or_default())
            .ok_or_else(undeclared)?;
        options.finish()?;
    }
    service.container["NetworkingConfig"]["EndpointsConfig"] = endpoints.into();

    if let Some(links) = fields.take("links") {
        for link in links.items()? {
            let target = link.text()?.split(':').next().unwrap_or_default();
            depend_on(service, scope, link, target, Condition::Started)?;
        }
        service.container["HostConfig"]["Links"] = links.strings()?.into();
    }
    if let Some(hosts) = fields.take("extra_hosts") {
        let join = |(name, address): (String, Option<String>)| {
            address.map_or(name.clone(), |it| format!("{name}:{it}"))
        };
        let hosts = hosts.pairs()?.into_iter().map(|pair| join(pair).replace(['[', ']'], ""));
        service.container["HostConfig"]["ExtraHosts"] = hosts.collect();
    }
    // Services reach all of each other's ports anyway.
    fields.ignore(&["expose"]);
    service.container["HostConfig"]["PortBindings"] = fields.read("ports", ports)?.into();
    Ok(())
}

fn network_mode(node: &Node, scope: &Scope<'_>) -> Result<String> {
    let mode = node.text()?;
    match mode.strip_prefix("service:") {
        Some(owner) if scope.services.contains(owner) => Ok(format!("container:{owner}")),
        Some(owner) => Err(node.error(format!("there is no service {owner}: name one that the file has"))),
        None if matches!(mode, "none" | "bridge" | "default") => Ok(mode.into()),
        None => Err(node.unsupported(&format!("`network_mode: {mode}`"))),
    }
}

/// A published port is a port of the sandbox, so the address of the user's machine that it names is of no use.
fn ports(list: &Node) -> Result<Value> {
    let mut pairs = Vec::new();
    for item in list.items()? {
        let (inner, outer, protocol) = if item.is_map() {
            let mut fields = item.fields()?;
            fields.ignore(&["name", "host_ip", "mode", "app_protocol"]);
            let mut text = |key| fields.read(key, Node::text);
            let all =
                (text("target")?.unwrap_or_default(), text("published")?, text("protocol")?.unwrap_or("tcp"));
            fields.finish().map(|()| all)?
        } else {
            let (ports, protocol) = item.text()?.split_once('/').unwrap_or((item.text()?, "tcp"));
            let mut parts = ports.rsplit(':');
            (parts.next().unwrap_or_default(), parts.next(), protocol)
        };
        if !protocol.eq_ignore_ascii_case("tcp") {
            return Err(item
                .error("aenv publishes only TCP ports: leave this one out, since services reach it anyway"));
        }
        let outer = outer.filter(|outer| !matches!(*outer, "" | "0"));
        let (is_any, outer) = (outer.is_none(), outer.unwrap_or(inner));
        let (inner, outer) = range(inner)
            .zip(range(outer))
            .filter(|(inner, outer)| inner.len() == 1 || inner.len() == outer.len())
            .ok_or_else(|| item.error("these are no ports: write 80, 8080:80 or 8000-8009:8000-8009"))?;
        if pairs.len() + inner.len() > MAX_PORTS {
            return Err(
                item.error(format!("the published ports are over the limit of {MAX_PORTS}: publish fewer"))
            );
        }
        pairs.extend(inner.zip(outer.map(|port| if is_any { 0 } else { port })));
    }
    pairs.sort_unstable();
    let of_port = |same: &[(u16, u16)]| {
        (
            format!("{}/tcp", same[0].0),
            Value::from_iter(same.iter().map(|(_, outer)| json!({"HostPort": outer.to_string()}))),
        )
    };
    Ok(pairs.chunk_by(|a, b| a.0 == b.0).map(of_port).collect())
}

fn range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
}
