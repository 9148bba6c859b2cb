//! A create request. Each option is carried out, made needless by the VM, or refused by name.

use std::collections::BTreeMap;

use aenv_guest_protocol::environment::{Variables, check_variable};
use aenv_types::{Defaults, HealthCheck};
use serde::Deserialize;
use serde_json::Value;

use crate::{Error, Result};

type Others = BTreeMap<String, Value>;

/// These only tell the client what to do, or matter only in an image.
const CLIENTS_OWN: &[&str] =
    &["AttachStdin", "AttachStdout", "AttachStderr", "ArgsEscaped", "OnBuild", "Shell"];
/// A VM makes the first of these needless, and the next only rank containers when the host is short.
/// The last are read as [`aenv_api_types::docker::HostLinks`].
const ACCEPTED: &[&str] = &[
    "CgroupnsMode",
    "UsernsMode",
    "ContainerIDFile",
    "Annotations",
    "CpuShares",
    "BlkioWeight",
    "OomScoreAdj",
    "MemoryReservation",
    "MemorySwap",
    "MemorySwappiness",
    "Binds",
    "Mounts",
    "PortBindings",
    "PublishAllPorts",
];
/// The values of these options that mean what a VM does anyway.
const USUAL_VALUES: &[(&str, &[&str])] = &[
    ("IpcMode", &["private", "shareable"]),
    ("Isolation", &["default"]),
    ("Runtime", &["runc", "crun", "runsc", "sysbox-runc", "firecracker", "qemu"]),
    ("VolumeDriver", &["local"]),
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Config {
    pub(super) image: String,
    pub(super) hostname: String,
    pub(super) domainname: String,
    user: String,
    working_dir: String,
    env: Vec<String>,
    cmd: Option<Words>,
    entrypoint: Option<Words>,
    pub(super) tty: bool,
    pub(super) open_stdin: bool,
    pub(super) stdin_once: bool,
    pub(super) network_disabled: bool,
    pub(super) labels: BTreeMap<String, String>,
    exposed_ports: Others,
    volumes: Others,
    healthcheck: Option<HealthCheck>,
    stop_signal: String,
    pub(super) stop_timeout: Option<i64>,
    pub(super) host_config: HostConfig,
    pub(super) networking_config: Networking,
    #[serde(flatten)]
    others: Others,
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "a string or a list of strings")]
pub(super) enum Words {
    One(String),
    Many(Vec<String>),
}

impl From<Words> for Vec<String> {
    fn from(words: Words) -> Self {
        match words {
            Words::One(word) => vec![word],
            Words::Many(words) => words,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct HostConfig {
    pub(super) auto_remove: bool,
    pub(super) init: bool,
    pub(super) readonly_rootfs: bool,
    pub(super) console_size: (u16, u16),
    pub(super) network_mode: String,
    pub(super) extra_hosts: Vec<String>,
    pub(super) dns: Vec<String>,
    pub(super) dns_search: Vec<String>,
    pub(super) dns_options: Vec<String>,
    pub(super) memory: u64,
    pub(super) nano_cpus: u64,
    pub(super) cpu_quota: i64,
    pub(super) cpu_period: u64,
    pub(super) cpuset_cpus: String,
    pub(super) pids_limit: i64,
    pub(super) shm_size: u64,
    pub(super) storage_opt: BTreeMap<String, String>,
    pub(super) ulimits: Vec<Ulimit>,
    pub(super) tmpfs: BTreeMap<String, String>,
    pub(super) sysctls: BTreeMap<String, String>,
    pub(super) cap_add: Vec<String>,
    pub(super) cap_drop: Vec<String>,
    pub(super) privileged: bool,
    pub(super) links: Vec<String>,
    pub(super) group_add: Vec<String>,
    pub(super) security_opt: Vec<String>,
    pub(super) restart_policy: RestartPolicy,
    pub(super) log_config: LogConfig,
    #[serde(flatten)]
    others: Others,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Ulimit {
    pub(super) name: String,
    pub(super) soft: i64,
    pub(super) hard: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct RestartPolicy {
    pub(super) name: String,
    pub(super) maximum_retry_count: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct LogConfig {
    #[serde(rename = "Type")]
    pub(super) driver: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Networking {
    pub(super) endpoints_config: BTreeMap<String, Endpoint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Endpoint {
    pub(super) aliases: Vec<String>,
    pub(super) links: Vec<String>,
    #[serde(flatten)]
    others: Others,
}

impl Config {
    pub(super) fn refuse_what_is_lacking(&self) -> Result<()> {
        refuse_others(&self.others, CLIENTS_OWN)?;
        refuse_others(&self.host_config.others, ACCEPTED)?;
        self.networking_config
            .endpoints_config
            .values()
            .try_for_each(|it| refuse_others(&it.others, &["GwPriority"]))
    }

    /// Fills in from the image what the request leaves out.
    pub(super) fn over(&self, mut image: Defaults) -> Result<Defaults> {
        let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        image.user = given(&self.user).or(image.user);
        image.working_dir = given(&self.working_dir).or(image.working_dir);
        apply_variables(&self.env, &mut image.env)?;

        let [entrypoint, cmd] = [&self.entrypoint, &self.cmd].map(|words| words.clone().map(Vec::from));
        // The image's arguments are for the image's entry point.
        if entrypoint.as_ref().is_some_and(|words| !words.is_empty())
            || cmd.as_ref().is_some_and(|words| !words.is_empty())
        {
            image.cmd = cmd.unwrap_or_default();
        }
        image.entrypoint =
            entrypoint.map_or(image.entrypoint, |words| if words == [""] { Vec::new() } else { words });

        let container = &mut image.container;
        container.labels.extend(self.labels.clone());
        container.exposed_ports.extend(self.exposed_ports.keys().cloned());
        container.volumes.extend(self.volumes.keys().cloned());
        container.stop_signal = given(&self.stop_signal).or(container.stop_signal.take());
        if let Some(own) = self.healthcheck.clone() {
            let base = container.health_check.take().unwrap_or_default();
            let or = |own: Option<u64>, base| own.filter(|time| *time > 0).or(base);
            container.health_check = Some(HealthCheck {
                test: own.test.filter(|test| !test.is_empty()).or(base.test),
                interval: or(own.interval, base.interval),
                timeout: or(own.timeout, base.timeout),
                start_period: or(own.start_period, base.start_period),
                start_interval: or(own.start_interval, base.start_interval),
                retries: own.retries.filter(|retries| *retries > 0).or(base.retries),
            });
        }
        Ok(image)
    }
}

/// Each of `entries` is `NAME=VALUE`, or a name alone, which unsets the variable.
pub(super) fn apply_variables(entries: &[String], variables: &mut Variables) -> Result<()> {
    for entry in entries {
        match entry.split_once('=') {
            Some((name, value)) => {
                check_variable(name, value).map_err(Error::invalid)?;
                variables.insert(name.into(), value.into());
            }
            None => drop(variables.remove(entry)),
        }
    }
    Ok(())
}

pub(super) fn refuse_others(options: &Others, accepted: &[&str]) -> Result<()> {
    let is_usual = |name: &str, value: &Value| {
        USUAL_VALUES
            .iter()
            .any(|(option, values)| *option == name && values.iter().any(|usual| value == usual))
    };
    match options
        .iter()
        .find(|(name, value)| is_set(value) && !accepted.contains(&name.as_str()) && !is_usual(name, value))
    {
        Some((name, _)) if name == "DeviceRequests" => Err(unsupported("a GPU (DeviceRequests)")),
        Some((name, Value::String(value))) => Err(unsupported(&format!("{name}={value}"))),
        Some((name, _)) => Err(unsupported(name)),
        None => Ok(()),
    }
}

pub(super) fn unsupported(option: &str) -> Error {
    Error::invalid(format!("aenv does not support {option}: leave it out"))
}

/// Go's clients send every option, with its type's zero if it is not set.
fn is_set(option: &Value) -> bool {
    match option {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
    }
}
