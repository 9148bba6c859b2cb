//! Turns a create request into a container's record, and into the sandbox that it needs unless it joins one.

use std::collections::BTreeSet;
use std::time::Duration;

use aenv_api_types::Resources;
use aenv_api_types::docker::{HostLinks, RELAY_HEADER, SANDBOX_HEADER, Source, values};
use aenv_control::containers::{self, Container, Group, Kind, NewContainer, Record, long_id};
use aenv_control::{Content, NetworkRequest, NewSandbox, Target, dispatch, size_for};
use aenv_guest_protocol::container::Stop;
use aenv_guest_protocol::service::{DEFAULT_NETWORK, Endpoint};
use aenv_image::Settings;
use aenv_types::{COMPOSE_PROJECT_KEY, Defaults, Egress, Id, OnTimeout, Template};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::config::{Config, unsupported};
use super::inspect::{Description, merge};
use super::mounts::mounts;
use super::network_config::Network;
use super::request::{Parameters, conflict, parse_object, typed};
use super::spec::{Membership, share_network, spec};
use super::{image_names, limits};
use crate::extract::Buffered;
use crate::wire::options::{IDLE_KEY, check_own_keys, idle_time};
use crate::{Caller, Error, Result};

const STOP_SECONDS: i64 = 10;
const PROJECT_LABEL: &str = "com.docker.compose.project";

struct Request<'a> {
    id: Id,
    name: &'a str,
    json: Value,
    config: Config,
    template: Template,
    defaults: Defaults,
    network: Network,
}

pub(super) async fn create(
    caller: Caller,
    parameters: Parameters,
    Buffered(call): Buffered,
) -> Result<Response> {
    parameters.check_platform()?;
    let json = parse_object(call.body())?;
    let config: Config = typed(&json)?;
    config.refuse_what_is_lacking()?;
    let template = image_names::find_usable(&caller, &config.image).await?;
    let defaults = config.over(caller.templates.manifest(&template).await?.image.defaults)?;
    let id = Id::random();
    let name = parameters.text("name").map_or(id.as_str(), |name| name.strip_prefix('/').unwrap_or(name));
    containers::check_name("container", name)?;
    let network = network(&caller, &config).await?;
    let owner = match &network.shared_with {
        Some(owner) => Some(owner_of_network(&caller, owner).await?),
        None => None,
    };
    let request = Request { id: id.clone(), name, json, config, template, defaults, network };
    let record = request.record(owner.as_ref())?;
    if (record.has_binds || record.has_ports) && !call.headers().contains_key(RELAY_HEADER) {
        return Err(Error::invalid(
            "bind mounts and published ports need the relay: run the client with `aenv with-docker`",
        ));
    }
    let sandbox = request.sandbox(&caller, &record)?;
    let target = Target::NewContainer { groups: record.groups.clone(), template: sandbox.template.clone() };
    let new = NewContainer { id: id.clone(), name: name.into(), record, sandbox };
    Ok(dispatch(&caller, &target, &call, || containers::create(&caller, new.clone())).await?.respond(
        |container| {
            let created = Json(json!({"Id": long_id(container.id()), "Warnings": []}));
            (StatusCode::CREATED, [(SANDBOX_HEADER, container.sandbox.id.to_string())], created)
                .into_response()
        },
    ))
}

async fn network(caller: &Caller, config: &Config) -> Result<Network> {
    let mut network = Network::asked_for(config)?;
    for mut endpoint in std::mem::take(&mut network.endpoints) {
        if endpoint.network != DEFAULT_NETWORK {
            let found = containers::find_resource(caller, Kind::Network, &endpoint.network).await?;
            endpoint = Endpoint { network: found.name, is_internal: found.is_internal, ..endpoint };
        }
        network.add(endpoint);
    }
    Ok(network)
}

async fn owner_of_network(caller: &Caller, name: &str) -> Result<Container> {
    Some(containers::find(caller, name).await?).filter(|owner| !owner.record.groups.is_empty()).ok_or_else(|| {
        conflict(format!(
            "the container {name} has a sandbox to itself, so no other can use its network: create it on a network of \
             your own"
        ))
    })
}

impl Request<'_> {
    /// It shares the network of `owner`, if there is one.
    fn record(&self, owner: Option<&Container>) -> Result<Record> {
        let Self { id, name, json, config, template, defaults, network } = self;
        let (host, labels) = (&config.host_config, &defaults.container.labels);
        let links: HostLinks = json.get("HostConfig").map(typed).transpose()?.unwrap_or_default();
        let points = links.mount_points().map_err(Error::invalid)?;
        let ports = links.ports(defaults.container.exposed_ports.iter()).map_err(Error::invalid)?;
        // An image that was committed from a container has that one's labels, and is no part of its project.
        let mut groups =
            BTreeSet::from_iter(config.labels.get(PROJECT_LABEL).map(|it| Group::Project.named(it)));
        groups.extend(network.own().map(|name| Group::Network.named(name)));
        groups.extend(owner.into_iter().flat_map(|owner| owner.record.groups.clone()));
        for point in &points {
            match &point.source {
                Source::Volume { name: Some(name), .. } => drop(groups.insert(Group::Volume.named(name))),
                Source::Image { .. } => return Err(unsupported("a mount of the type \"image\"")),
                _ => {}
            }
        }
        let mounts = mounts(id, points, host, &defaults.container.volumes)?;
        let membership = Membership { names: [self.service_name(), name], template: &template.id };
        let mut spec = spec(
            id,
            (config, defaults),
            network,
            mounts.in_guest,
            (!groups.is_empty()).then_some(membership),
        )?;
        owner.iter().for_each(|owner| share_network(&mut spec, &owner.record.spec));
        let signal = defaults.container.stop_signal.as_deref().unwrap_or("TERM");
        let stop = Stop {
            signal: values::signal(signal).map_err(Error::invalid)?,
            timeout: config.stop_timeout.unwrap_or(STOP_SECONDS).try_into().ok().map(Duration::from_secs),
        };

        let mut shown = json.as_object().cloned().unwrap_or_default();
        let host_config = shown.remove("HostConfig").unwrap_or_default();
        shown.remove("NetworkingConfig");
        let mut shown = merge(shown.into(), json!(Settings::from(defaults.clone())));
        shown["Hostname"] = spec.hostname.clone().into();
        let aliases = network.endpoints.iter().map(|it| (it.network.clone(), it.names.clone())).collect();
        Ok(Record {
            created_at: Timestamp::now(),
            image: config.image.clone(),
            template: Some(template.id.clone()),
            labels: labels.clone(),
            is_removed_at_exit: host.auto_remove,
            closes_input: config.stdin_once && !config.tty,
            networks: network.own().cloned().collect(),
            volumes: mounts.named_volumes,
            has_binds: mounts.has_binds,
            has_ports: network.has_way_out() && !ports.is_empty(),
            description: json!(Description { config: shown, host_config, mounts: mounts.shown, aliases }),
            ports: Vec::new(),
            groups,
            spec,
            stop,
        })
    }

    /// A service of Compose's gives its name to its first container.
    fn service_name(&self) -> &str {
        let label = |name| self.config.labels.get(&format!("com.docker.compose.{name}")).map(String::as_str);
        let is_first = label("container-number") == Some("1") && label("oneoff") != Some("True");
        label("service")
            .filter(|name| is_first && containers::check_name("service", name).is_ok())
            .unwrap_or(self.name)
    }

    fn sandbox(&self, caller: &Caller, Record { spec, labels, .. }: &Record) -> Result<NewSandbox> {
        let default = containers::default_size(caller);
        let mut resources = limits::size(&self.config.host_config, &spec.limits, default)?;
        aenv_control::shape(resources, self.template.shape)?;
        if spec.service.is_some() {
            resources =
                Resources { disk_mib: resources.disk_mib, ..size_for(&[&spec.limits], default).into() };
        }
        let project = self.config.labels.get(PROJECT_LABEL);
        Ok(NewSandbox {
            template: self.template.id.to_string(),
            layers: Vec::new(),
            volumes: Vec::new(),
            resources,
            network: NetworkRequest {
                // Docker opens no port that was not published.
                is_private: Some(true),
                egress: if self.network.has_way_out() { Egress::default() } else { Egress::offline() },
                ..NetworkRequest::default()
            },
            metadata: project.map(|name| (COMPOSE_PROJECT_KEY.into(), name.clone())).into_iter().collect(),
            env: if spec.service.is_some() { Default::default() } else { self.defaults.env.clone() },
            timeout: Duration::MAX,
            on_timeout: OnTimeout::Kill,
            auto_resume: None,
            retention: None,
            idle: check_own_keys(labels, &[IDLE_KEY]).and_then(|()| idle_time(None, labels))?,
            content: if spec.service.is_some() { Content::Containers } else { Content::Container },
        })
    }
}
