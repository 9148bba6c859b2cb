//! A container as Docker describes it. All of this comes from the catalog, so it wakes no sandbox.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use aenv_control::containers::{Container, State, long_id};
use aenv_guest_protocol::container::{Health, HealthResult};
use aenv_guest_protocol::service::{DEFAULT_NETWORK, Service};
use axum::Json;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::image_names::image_id;
use super::request::Named;

/// What a create request said, for showing it again. Containers' records hold this, so a new field needs a default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Description {
    pub(super) config: Value,
    pub(super) host_config: Value,
    pub(super) mounts: Vec<Value>,
    /// By network.
    pub(super) aliases: BTreeMap<String, Vec<String>>,
}

impl Description {
    pub(super) fn of(container: &Container) -> Self {
        Self::deserialize(&container.record.description).unwrap_or_default()
    }
}

pub(super) async fn inspect(Named(container): Named) -> Json<Value> {
    let Container { name, record, status, .. } = &container;
    let Description { config, host_config, mounts, .. } = Description::of(&container);
    let unset = json!({
        "Domainname": "", "User": "", "WorkingDir": "", "AttachStdin": false, "AttachStdout": false, "AttachStderr": false,
        "Tty": false, "OpenStdin": false, "StdinOnce": false, "Cmd": null, "Entrypoint": null, "Volumes": null, "OnBuild": null,
    });
    let mut config = merge(unset, config);
    config["Labels"] = json!(record.labels);
    let unset = json!({
        "AutoRemove": false, "Privileged": false, "ReadonlyRootfs": false, "PublishAllPorts": false, "Binds": null,
        "PortBindings": {}, "Memory": 0, "NanoCpus": 0, "RestartPolicy": {"Name": "no", "MaximumRetryCount": 0},
    });
    let mut host_config = merge(unset, host_config);
    host_config["NetworkMode"] = network_mode(&container).into();
    host_config["LogConfig"] =
        json!({"Type": if record.spec.has_log { "json-file" } else { "none" }, "Config": {}});
    let (path, arguments) = record.spec.program.argv.split_first().unzip();
    Json(json!({
        "Id": long_id(container.id()), "Name": format!("/{name}"), "Created": record.created_at,
        "Path": path, "Args": arguments, "Image": record.template.as_ref().map(image_id),
        "State": state(&container), "RestartCount": status.restarts, "Driver": "aenv", "Platform": "linux", "ExecIDs": null,
        "Config": config, "HostConfig": host_config, "Mounts": mounts,
        "NetworkSettings": {"Ports": ports(&container), "IPAddress": "", "Gateway": "", "Networks": networks(&container)},
    }))
}

/// Lays the fields of `over` that are not null over those of `base`.
pub(super) fn merge(mut base: Value, over: Value) -> Value {
    if let (Value::Object(base), Value::Object(over)) = (&mut base, over) {
        base.extend(over.into_iter().filter(|(_, value)| !value.is_null()));
    }
    base
}

/// Takes a time that a guest has reported.
pub(super) fn time(since_epoch: Option<Duration>) -> Option<Timestamp> {
    Timestamp::UNIX_EPOCH.checked_add(since_epoch?).ok()
}

/// Go's zero stands for a time that is not set.
pub(super) fn time_text(since_epoch: Option<Duration>) -> String {
    time(since_epoch).map_or("0001-01-01T00:00:00Z".into(), |time| time.to_string())
}

fn state(container: &Container) -> Value {
    let (state, status) = (container.state(), &container.status);
    let mut view = json!({
        "Status": <&str>::from(state), "Running": !container.is_stopped(), "Paused": state == State::Paused,
        "Restarting": state == State::Restarting, "OOMKilled": status.is_oom_killed, "Dead": false, "Pid": status.pid,
        "ExitCode": status.exit_code, "Error": status.error,
        "StartedAt": time_text(status.started_at), "FinishedAt": time_text(status.finished_at),
    });
    if let Some(Health { failing_streak, log, .. }) = &status.health {
        let result = |HealthResult { start, end, exit_code, output }: &HealthResult| json!({"Start": time_text(Some(*start)), "End": time_text(Some(*end)), "ExitCode": exit_code, "Output": output});
        let log = Vec::from_iter(log.iter().map(result));
        view["Health"] = json!({"Status": health(container), "FailingStreak": failing_streak, "Log": log});
    }
    view
}

pub(super) fn health(container: &Container) -> &'static str {
    match container.status.health.as_ref().map(|health| health.is_healthy) {
        None => "none",
        Some(None) => "starting",
        Some(Some(true)) => "healthy",
        Some(Some(false)) => "unhealthy",
    }
}

pub(super) fn network_mode(container: &Container) -> String {
    let spec = &container.record.spec;
    match &spec.service {
        Some(Service { network_of: Some(_), .. }) => {
            container.record.description["host_config"]["NetworkMode"].as_str().unwrap_or_default().into()
        }
        Some(Service { endpoints, .. }) if let Some(first) = endpoints.first() => first.network.clone(),
        _ => if spec.has_network { DEFAULT_NETWORK } else { "none" }.into(),
    }
}

/// Only services have addresses, and only other services can reach those.
pub(super) fn networks(container: &Container) -> Map<String, Value> {
    let mut aliases = Description::of(container).aliases;
    let addresses = if container.is_stopped() { &[][..] } else { &container.status.addresses };
    let mut view = |name: &String, address: Option<&Ipv4Addr>| {
        let aliases = aliases.remove(name).filter(|aliases| !aliases.is_empty());
        let gateway = address.map(|own| Ipv4Addr::from_bits(own.to_bits() & !0xFFFF | 1));
        let [own, gateway] =
            [address.copied(), gateway].map(|it| it.map(|it| it.to_string()).unwrap_or_default());
        let endpoint = json!({
            "Aliases": aliases, "NetworkID": "", "EndpointID": "", "IPAddress": own, "Gateway": gateway,
            "IPPrefixLen": address.map_or(0, |_| 16),
        });
        (name.clone(), endpoint)
    };
    match &container.record.spec.service {
        Some(Service { network_of: Some(_), .. }) => Map::new(),
        Some(Service { endpoints, .. }) if !endpoints.is_empty() => endpoints
            .iter()
            .enumerate()
            .map(|(at, endpoint)| view(&endpoint.network, addresses.get(at)))
            .collect(),
        _ => Map::from_iter([view(&network_mode(container), None)]),
    }
}

/// Each port of a container that runs, with where it is published.
pub(super) fn ports(container: &Container) -> Map<String, Value> {
    if container.is_stopped() {
        return Map::new();
    }
    let exposed =
        container.record.description["config"]["ExposedPorts"].as_object().into_iter().flat_map(Map::keys);
    let mut ports: Map<_, _> = exposed.map(|port| (port.clone(), Value::Null)).collect();
    for published in &container.record.ports {
        let binding = json!({"HostIp": published.host.ip(), "HostPort": published.host.port().to_string()});
        match ports.entry(format!("{}/tcp", published.port)).or_insert(Value::Null) {
            Value::Array(bindings) => bindings.push(binding),
            none => *none = json!([binding]),
        }
    }
    ports
}
