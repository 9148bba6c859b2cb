//! Turns a create request into what a guest is to run.

use std::net::IpAddr;
use std::time::Duration;

use aenv_guest_protocol::container::{Dns, HealthCheck, Mount, Program, Restart, Spec};
use aenv_guest_protocol::environment::{check_command, check_defaults};
use aenv_guest_protocol::process::Size;
use aenv_guest_protocol::service::Service;
use aenv_types::{Defaults, Id};

use super::config::{Config, HostConfig, unsupported};
use super::limits;
use super::network_config::Network;
use crate::{Error, Result};

const MAX_HOSTNAME: usize = 64;

/// What makes a container a service.
pub(super) struct Membership<'a> {
    /// The name for `--service`, and the container's own.
    pub(super) names: [&'a str; 2],
    pub(super) template: &'a Id,
}

pub(super) fn spec(
    id: &Id,
    (config, defaults): (&Config, &Defaults),
    network: &Network,
    mounts: Vec<Mount>,
    membership: Option<Membership<'_>>,
) -> Result<Spec> {
    let host = &config.host_config;
    let short_id = &id.as_str()[..12];
    let hostname = if config.hostname.is_empty() { short_id } else { &config.hostname };
    if hostname.len().max(config.domainname.len()) > MAX_HOSTNAME {
        return Err(Error::invalid(format!(
            "the host's or the domain's name is over Linux's limit of {MAX_HOSTNAME} bytes: shorten it"
        )));
    }
    let hosts: Vec<_> = host.extra_hosts.iter().map(|entry| extra_host(entry)).collect::<Result<_>>()?;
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
    let service = membership.map(|Membership { names: [name, container], template }| {
        let mut endpoints = network.endpoints.clone();
        for endpoint in &mut endpoints {
            endpoint.names.insert(0, container.into());
            endpoint.names.extend([short_id, hostname].map(String::from));
        }
        Service {
            name: name.into(),
            image: template.to_string(),
            endpoints,
            links: network.links.clone(),
            is_privileged: host.privileged,
            has_syscall_filter: limits::has_syscall_filter(host),
            ..Service::default()
        }
    });
    Ok(Spec {
        key: id.to_string(),
        program: program(config, defaults)?,
        hostname: hostname.into(),
        domain_name: config.domainname.clone(),
        hosts,
        dns,
        mounts,
        has_init: host.init,
        has_network: !network.endpoints.is_empty(),
        has_log: match host.log_config.driver.as_str() {
            "" | "json-file" | "local" => true,
            "none" => false,
            other => return Err(unsupported(&format!("the log driver {other}"))),
        },
        is_read_only: host.readonly_rootfs,
        limits: limits::limits(host)?,
        sysctls: host.sysctls.clone(),
        dropped_capabilities: limits::dropped_capabilities(host, service.is_some())?,
        denies_new_privileges: limits::denies_new_privileges(host)?,
        groups: host.group_add.clone(),
        restart: restart(host)?,
        health_check: health_check(defaults),
        service,
    })
}

/// As under Docker, a service that uses the network of `owner` also has that one's names and resolver.
pub(super) fn share_network(spec: &mut Spec, owner: &Spec) {
    let Spec { key, hostname, domain_name, hosts, dns, has_network, service, .. } = owner.clone();
    if let (Some(own), Some(owners)) = (&mut spec.service, service) {
        own.endpoints = owners.endpoints;
        own.network_of = owners.network_of.or(Some(key));
    }
    *spec = Spec { hostname, domain_name, hosts, dns, has_network, ..spec.clone() };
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
