//! Starts a sandbox with several services at once. `aenv start --compose` makes such a request of a Compose file.

use std::collections::BTreeMap;

use aenv_api_types::docker::{HostLinks, Source};
use aenv_api_types::{NewService, Resources, Stack};
use aenv_control::containers::{check_name, default_size};
use aenv_control::{Content, MAX_SERVICES, size_for};
use aenv_guest_protocol::container::Spec;
use aenv_guest_protocol::service::{Condition, Dependency, Service};
use aenv_types::Id;
use axum::response::Response;
use serde::Deserialize;
use utoipa::ToSchema;

use super::config::Config;
use super::image_names;
use super::mounts::mounts;
use super::network_config::Network;
use super::request::{parse_object, typed};
use super::spec::{Membership, share_network, spec};
use crate::extract::{Buffered, parse_json};
use crate::idempotency::KeyHeader;
use crate::wire::create::{NewSandbox, create_and_reply};
use crate::wire::options::Version;
use crate::wire::sandbox::SandboxView;
use crate::{Caller, Error, Result};

#[derive(Deserialize, ToSchema)]
pub(super) struct NewStack {
    /// Its `templateID` is only shown, and is usually the main service's image. Its sizes default to what the services need.
    sandbox: NewSandbox,
    stack: Stack,
}

/// Create a sandbox that runs several services
#[utoipa::path(post, path = "/aenv/v1/stacks", params(KeyHeader), request_body = NewStack,
    responses((status = 201, description = "All services run, and those that have a health check pass it", body = SandboxView)))]
pub(super) async fn create(caller: Caller, Buffered(call): Buffered) -> Result<Response> {
    let NewStack { sandbox, mut stack } = parse_json(call.body())?;
    let mut new = sandbox.parse(Version::V2, &caller)?;
    if let Content::Changes(_) = new.content {
        return Err(Error::invalid("services take no changes: leave them out"));
    } else if stack.services.len() > MAX_SERVICES {
        return Err(Error::invalid(format!(
            "the services are over the limit of {MAX_SERVICES}: start fewer"
        )));
    }
    let (mut specs, mut sharers) = (BTreeMap::new(), BTreeMap::new());
    for (name, service) in &stack.services {
        let translated = translate(&caller, name, service, &stack).await;
        let (spec, owner) = translated.map_err(|error| error.about(&format!("the service {name}")))?;
        sharers.extend(owner.map(|owner| (name.clone(), owner)));
        specs.insert(name.clone(), spec);
    }
    for (name, owner) in &sharers {
        let dependency = Dependency { service: owner.clone(), condition: Condition::Started };
        stack.services.entry(name.clone()).and_modify(|service| service.depends_on.push(dependency));
    }
    stack.check().map_err(Error::invalid)?;
    for (name, NewService { depends_on, .. }) in stack.services {
        let owner = std::iter::successors(sharers.get(&name), |owner| sharers.get(*owner)).last();
        let owner = owner.map(|owner| specs[owner].clone());
        specs.entry(name).and_modify(|spec| {
            owner.iter().for_each(|owner| share_network(spec, owner));
            spec.service.iter_mut().for_each(|service| service.dependencies.clone_from(&depends_on));
        });
    }

    assign_ports(Vec::from_iter(specs.values_mut().filter_map(|spec| spec.service.as_mut())))?;

    let size = size_for(&Vec::from_iter(specs.values().map(|spec| &spec.limits)), default_size(&caller));
    let Resources { vcpus, memory_mib, .. } = &mut new.resources;
    vcpus.get_or_insert(size.vcpus);
    memory_mib.get_or_insert(size.memory_mib);
    new.content = Content::Services(specs.into_values().collect());
    create_and_reply(&caller, new, call).await
}

/// A port that asks for any number gets its own, unless that is taken. The main service chooses first.
fn assign_ports(mut services: Vec<&mut Service>) -> Result<()> {
    let mut taken = BTreeMap::new();
    for Service { name, ports, .. } in services.iter().map(|service| &**service) {
        for (outer, inner) in ports.iter().filter(|(outer, _)| *outer != 0) {
            let user = (name.clone(), *inner);
            if let Some((other, _)) = taken.insert(*outer, user.clone()).filter(|other| *other != user) {
                return Err(Error::invalid(format!(
                    "{other} and {name} both publish the port {outer}: give one another"
                )));
            }
        }
    }
    services.sort_by_key(|service| !service.is_main);
    for Service { name, ports, .. } in services {
        for (outer, inner) in ports.iter_mut().filter(|(outer, _)| *outer == 0) {
            if taken.entry(*inner).or_insert((name.clone(), *inner)).0 == *name {
                *outer = *inner;
            }
        }
    }
    Ok(())
}

/// Also returns the service whose network it is to use.
async fn translate(
    caller: &Caller,
    name: &str,
    service: &NewService,
    stack: &Stack,
) -> Result<(Spec, Option<String>)> {
    check_name("service", name)?;
    let json = parse_object(service.container.to_string().as_bytes())?;
    let config: Config = typed(&json)?;
    config.refuse_what_is_lacking()?;
    let template = image_names::find_usable(caller, &config.image).await?;
    let defaults = config.over(caller.templates.manifest(&template).await?.image.defaults)?;
    let mut network = Network::asked_for(&config)?;
    network
        .endpoints
        .iter_mut()
        .for_each(|it| it.is_internal = stack.internal_networks.contains(&it.network));

    let links: HostLinks = json.get("HostConfig").map(typed).transpose()?.unwrap_or_default();
    let points = links.mount_points().map_err(Error::invalid)?;
    if points.iter().any(|point| matches!(point.source, Source::Bind { .. })) {
        return Err(Error::invalid("the server has none of your files: make them an image, and mount that"));
    }
    let ports = links.ports(defaults.container.exposed_ports.iter()).map_err(Error::invalid)?;
    let id = Id::random();
    let mounts = mounts(&id, points, &config.host_config, &defaults.container.volumes)?.in_guest;
    let membership = Membership { names: [name, name], template: &template.id };
    let mut spec = spec(&id, (&config, &defaults), &network, mounts, Some(membership))?;
    if let Some(service) = &mut spec.service {
        service.starts_with_sandbox = true;
        service.is_main = name == stack.main;
        service.ports = ports.iter().map(|it| (*it.host_ports.start(), it.port)).collect();
    }
    Ok((spec, network.shared_with))
}
