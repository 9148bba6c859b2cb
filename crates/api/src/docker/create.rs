//! Turns a create request into a sandbox, and into what its guest is to run.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use aenv_api_types::docker::{HostLinks, RELAY_HEADER, values};
use aenv_control::containers::{self, Kind, NewContainer, Record, long_id};
use aenv_control::{NetworkRequest, NewSandbox, Target, dispatch};
use aenv_guest_protocol::container::{Dns, HealthCheck, Program, Restart, Spec, Stop};
use aenv_guest_protocol::environment::{check_command, check_defaults};
use aenv_guest_protocol::link::GUEST;
use aenv_guest_protocol::process::Size;
use aenv_image::Settings;
use aenv_types::{COMPOSE_PROJECT_KEY, Defaults, Egress, OnTimeout, SandboxId};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::config::{Config, HostConfig, unsupported};
use super::inspect::{Description, merge};
use super::mounts::mounts;
use super::request::{Parameters, parse_object, typed};
use super::{image_names, limits};
use crate::extract::Buffered;
use crate::wire::options::idle_time;
use crate::{Caller, Error, Result};

const STOP_SECONDS: i64 = 10;
const MAX_HOSTNAME: usize = 64;

pub(super) async fn create(
    caller: Caller,
    parameters: Parameters,
    Buffered(call): Buffered,
) -> Result<Response> {
    parameters.check_platform()?;
    let request = parse_object(call.body())?;
    let config: Config = typed(&request)?;
    config.refuse_what_is_lacking()?;
    let template = image_names::find(&caller, &config.image).await?;
    let defaults = config.over(caller.templates.manifest(&template).await?.image.defaults)?;
    let id = SandboxId::random();
    let name = parameters.text("name").map_or(id.as_str(), |name| name.strip_prefix('/').unwrap_or(name));
    containers::check_name("container", name)?;

    let network = Network::of(&caller, &config).await?;
    let record = Record {
        template: Some(template.id.clone()),
        ..record(&id, &request, &config, &defaults, &network)?
    };
    if (record.has_binds || record.has_ports) && !call.headers().contains_key(RELAY_HEADER) {
        return Err(Error::invalid(
            "bind mounts and published ports need the relay: run the client with `aenv with-docker`",
        ));
    }
    let project = record.labels.get("com.docker.compose.project");
    let sandbox = NewSandbox {
        template: template.id.to_string(),
        layers: Vec::new(),
        resources: limits::size(&config.host_config, &record.spec.limits, containers::default_size(&caller))?,
        network: NetworkRequest {
            // Docker opens no port that was not published.
            is_private: Some(true),
            egress: if network.is_offline { Egress::offline() } else { Egress::default() },
            ..NetworkRequest::default()
        },
        metadata: project.map(|name| (COMPOSE_PROJECT_KEY.into(), name.clone())).into_iter().collect(),
        env: defaults.env,
        timeout: Duration::MAX,
        on_timeout: OnTimeout::Kill,
        auto_resume: None,
        retention: None,
        idle: idle_time(None, &record.labels)?,
        is_container: true,
    };
    aenv_control::shape(sandbox.resources, template.shape)?;

    let create_here = || async {
        for volume in &record.volumes {
            containers::add_resource(&caller, Kind::Volume, volume, BTreeMap::new(), false).await?;
        }
        let new = NewContainer {
            id: id.clone(),
            name: name.into(),
            record: record.clone(),
            sandbox: sandbox.clone(),
        };
        containers::create(&caller, new).await
    };
    let reply = dispatch(&caller, &Target::NewSandbox(sandbox.template.clone()), &call, create_here).await?;
    Ok(reply.respond(|container| {
        (StatusCode::CREATED, Json(json!({"Id": long_id(container.id()), "Warnings": []}))).into_response()
    }))
}

#[derive(Default)]
struct Network {
    is_connected: bool,
    is_offline: bool,
    /// The user's own networks, by name.
    joined: BTreeSet<String>,
    aliases: Vec<String>,
}

impl Network {
    async fn of(caller: &Caller, config: &Config) -> Result<Self> {
        let mode = config.host_config.network_mode.as_str();
        if mode == "none" || config.network_disabled {
            return Ok(Self { is_offline: true, ..Self::default() });
        }
        let endpoints = &config.networking_config.endpoints_config;
        let aliases = endpoints.values().flat_map(|endpoint| endpoint.aliases.clone()).collect();
        let mut network = Self { is_connected: true, is_offline: true, aliases, ..Self::default() };
        let named = endpoints.keys().map(String::as_str);
        for name in named.chain(Some(mode).filter(|mode| !mode.is_empty() || endpoints.is_empty())) {
            match name {
                "" | "default" | "bridge" => network.is_offline = false,
                _ if name == "host" || name.starts_with("container:") => {
                    return Err(unsupported(&format!("NetworkMode={name}")));
                }
                _ => {
                    let found = containers::find_resource(caller, Kind::Network, name).await?;
                    network.is_offline &= found.is_internal;
                    network.joined.insert(found.name);
                }
            }
        }
        Ok(network)
    }
}

fn record(
    id: &SandboxId,
    request: &Value,
    config: &Config,
    defaults: &Defaults,
    network: &Network,
) -> Result<Record> {
    let host = &config.host_config;
    let links: HostLinks = request.get("HostConfig").map(typed).transpose()?.unwrap_or_default();
    let mounts = mounts(links.mount_points().map_err(Error::invalid)?, host, &defaults.container.volumes)?;
    let ports = links.ports(defaults.container.exposed_ports.iter()).map_err(Error::invalid)?;
    let spec = Spec { mounts: mounts.in_guest, ..spec(id, config, defaults, network)? };
    let stop = Stop {
        signal: values::signal(defaults.container.stop_signal.as_deref().unwrap_or("TERM"))
            .map_err(Error::invalid)?,
        timeout: config.stop_timeout.unwrap_or(STOP_SECONDS).try_into().ok().map(Duration::from_secs),
    };

    let mut shown = request.as_object().cloned().unwrap_or_default();
    let host_config = shown.remove("HostConfig").unwrap_or_default();
    shown.remove("NetworkingConfig");
    let mut shown = merge(shown.into(), json!(Settings::from(defaults.clone())));
    shown["Hostname"] = spec.hostname.clone().into();
    let description =
        Description { config: shown, host_config, mounts: mounts.shown, aliases: network.aliases.clone() };
    Ok(Record {
        created_at: Timestamp::now(),
        image: config.image.clone(),
        labels: defaults.container.labels.clone(),
        is_removed_at_exit: host.auto_remove,
        closes_input: config.stdin_once && !config.tty,
        networks: network.joined.clone(),
        volumes: mounts.named_volumes,
        has_binds: mounts.has_binds,
        has_ports: network.is_connected && !ports.is_empty(),
        description: json!(description),
        spec,
        stop,
        ..Record::default()
    })
}

fn spec(id: &SandboxId, config: &Config, defaults: &Defaults, network: &Network) -> Result<Spec> {
    let host = &config.host_config;
    let hostname = if config.hostname.is_empty() { &id.as_str()[..12] } else { &config.hostname };
    if hostname.len().max(config.domainname.len()) > MAX_HOSTNAME {
        return Err(Error::invalid(format!(
            "the host's or the domain's name is over Linux's limit of {MAX_HOSTNAME} bytes: shorten it"
        )));
    }
    let aliases = network.aliases.iter().map(|alias| Ok((GUEST.address.to_string(), alias.clone())));
    let hosts: Vec<_> =
        host.extra_hosts.iter().map(|entry| extra_host(entry)).chain(aliases).collect::<Result<_>>()?;
    let dns =
        Dns { servers: host.dns.clone(), search: host.dns_search.clone(), options: host.dns_options.clone() };
    // Each of these becomes a word in a file under /etc.
    let names = hosts.iter().map(|(_, name)| name).chain([&config.hostname, &config.domainname]);
    let has_blank = |word: &&String| word.contains(|it: char| it.is_whitespace() || it.is_control());
    if let Some(word) = names.chain(&dns.servers).chain(&dns.search).chain(&dns.options).find(has_blank) {
        return Err(Error::invalid(format!(
            "{word:?} cannot be a host's name or a DNS setting: leave out the blanks"
        )));
    }
    Ok(Spec {
        key: id.to_string(),
        program: program(config, defaults)?,
        hostname: hostname.into(),
        domain_name: config.domainname.clone(),
        hosts,
        dns,
        mounts: Vec::new(),
        has_init: host.init,
        has_network: network.is_connected,
        has_log: match host.log_config.driver.as_str() {
            "" | "json-file" | "local" => true,
            "none" => false,
            other => return Err(unsupported(&format!("the log driver {other}"))),
        },
        is_read_only: host.readonly_rootfs,
        limits: limits::limits(host)?,
        sysctls: host.sysctls.clone(),
        dropped_capabilities: limits::dropped_capabilities(config)?,
        denies_new_privileges: limits::denies_new_privileges(host)?,
        groups: host.group_add.clone(),
        restart: restart(host)?,
        health_check: health_check(defaults),
    })
}

fn program(config: &Config, defaults: &Defaults) -> Result<Program> {
    let argv = [&defaults.entrypoint[..], &defaults.cmd].concat();
    let working_dir = defaults.working_dir.clone().unwrap_or_default();
    if argv.is_empty() {
        return Err(Error::invalid("no command specified"));
    } else if !working_dir.is_empty() && !working_dir.starts_with('/') {
        return Err(Error::invalid(format!(
            "the working directory '{working_dir}' is invalid, it needs to be an absolute path"
        )));
    }
    check_defaults(&defaults.env)
        .and(check_command(argv.iter().map(String::as_str), &defaults.env))
        .map_err(Error::invalid)?;
    let (rows, cols) = config.host_config.console_size;
    Ok(Program {
        argv,
        env: defaults.env.clone(),
        user: defaults.user.clone().unwrap_or_default(),
        working_dir,
        terminal: config.tty.then_some(Size { rows, cols }),
        has_input: config.open_stdin,
    })
}

fn extra_host(entry: &str) -> Result<(String, String)> {
    match entry.split_once(['=', ':']) {
        Some((_, "host-gateway")) => Err(unsupported("host-gateway in ExtraHosts")),
        Some((name, address)) if address.parse::<IpAddr>().is_ok() => Ok((address.into(), name.into())),
        _ => Err(Error::invalid(format!("invalid IP address in add-host: {entry:?}"))),
    }
}

fn restart(host: &HostConfig) -> Result<Restart> {
    match host.restart_policy.name.as_str() {
        "" | "no" => Ok(Restart::Never),
        _ if host.auto_remove => {
            Err(Error::invalid("can't create 'AutoRemove' container with restart policy"))
        }
        "always" | "unless-stopped" => Ok(Restart::Always),
        "on-failure" => Ok(Restart::OnFailure(host.restart_policy.maximum_retry_count)),
        other => Err(Error::invalid(format!(
            "invalid restart policy: unknown policy '{other}'; use one of 'no', 'always', 'on-failure', or 'unless-stopped'"
        ))),
    }
}

fn health_check(defaults: &Defaults) -> Option<HealthCheck> {
    let check = defaults.container.health_check.as_ref()?;
    let shell =
        if defaults.shell.is_empty() { vec!["/bin/sh".into(), "-c".into()] } else { defaults.shell.clone() };
    let argv = match check.test.as_deref()?.split_first()? {
        (kind, command) if kind == "CMD" => command.to_vec(),
        (kind, command) if kind == "CMD-SHELL" => [&shell, command].concat(),
        _ => return None,
    };
    let time = |given: Option<u64>, seconds| {
        given.filter(|it| *it > 0).map_or(Duration::from_secs(seconds), Duration::from_nanos)
    };
    Some(HealthCheck {
        argv,
        interval: time(check.interval, 30),
        timeout: time(check.timeout, 30),
        start_period: time(check.start_period, 0),
        start_interval: time(check.start_interval, 5),
        retries: check.retries.filter(|retries| *retries > 0).unwrap_or(3),
    })
}
