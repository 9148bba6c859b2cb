//! One service, as the request that creates its container.

use std::collections::BTreeMap;

use aenv_guest_protocol::service::{Condition, Dependency};
use serde_json::{Value, json};

use crate::node::{Content, Fields, Node};
use crate::{Result, Scope, Service, image, mounts, networks, resources};

type Convert = fn(&Node) -> Result<Value>;

const TEXT: Convert = |node| Ok(node.text()?.into());
const FLAG: Convert = |node| Ok(node.flag()?.into());
const LIST: Convert = |node| Ok(node.strings()?.into());
const WORDS: Convert = |node| Ok(node.words()?.into());
const DICTIONARY: Convert = |node| Ok(node.dictionary()?.into_iter().collect());

/// The keys that have a field of their own in the request.
const CONFIG: &[(&str, &str, Convert)] = &[
    ("command", "Cmd", WORDS),
    ("domainname", "Domainname", TEXT),
    ("entrypoint", "Entrypoint", WORDS),
    ("healthcheck", "Healthcheck", health_check),
    ("hostname", "Hostname", TEXT),
    ("labels", "Labels", DICTIONARY),
    ("stdin_open", "OpenStdin", FLAG),
    ("stop_grace_period", "StopTimeout", |node| Ok((node.nanoseconds()? / 1_000_000_000).into())),
    ("stop_signal", "StopSignal", TEXT),
    ("tty", "Tty", FLAG),
    ("user", "User", TEXT),
    ("working_dir", "WorkingDir", TEXT),
];
const HOST_CONFIG: &[(&str, &str, Convert)] = &[
    ("cap_add", "CapAdd", LIST),
    ("cap_drop", "CapDrop", LIST),
    ("dns", "Dns", LIST),
    ("dns_opt", "DnsOptions", LIST),
    ("dns_search", "DnsSearch", LIST),
    ("group_add", "GroupAdd", LIST),
    ("init", "Init", FLAG),
    ("logging", "LogConfig", logging),
    ("privileged", "Privileged", FLAG),
    ("read_only", "ReadonlyRootfs", FLAG),
    ("restart", "RestartPolicy", restart),
    ("runtime", "Runtime", TEXT),
    ("security_opt", "SecurityOpt", LIST),
    ("sysctls", "Sysctls", DICTIONARY),
];

pub(crate) fn read(node: &Node, scope: &Scope<'_>) -> Result<Service> {
    let mut fields = node.fields()?;
    fields.ignore(&["profiles", "attach", "annotations"]);
    fields.only("platform", image::PLATFORMS)?;
    fields.only("scale", &["1"])?;
    fields.only("ipc", &["private", "shareable"])?;
    fields.only("cgroup", &["private"])?;
    let mut service = Service {
        image: fields.read("image", Node::string)?,
        build: fields.read("build", |build| image::build(build, scope.variables))?,
        pull: fields.read("pull_policy", image::pull)?.unwrap_or_default(),
        container: convert(&mut fields, CONFIG)?,
        ..Service::default()
    };
    // This is Inspect's way of saying so.
    if fields.read("x-local", Node::flag)? == Some(true) {
        service.pull = image::Pull::Never;
    }
    service.container["Env"] = environment(&mut fields, scope)?;
    service.container["HostConfig"] = convert(&mut fields, HOST_CONFIG)?;
    resources::read(&mut fields, &mut service.container["HostConfig"])?;
    mounts::read(&mut fields, scope, &mut service)?;
    dependencies(&mut fields, scope, &mut service)?;
    networks::read(&mut fields, scope, &mut service)?;
    fields.finish()?;
    match (&service.image, &service.build) {
        (None, None) => Err(node.error("the service has nothing to run: give it `image` or `build`")),
        _ => Ok(service),
    }
}

fn convert(fields: &mut Fields<'_>, table: &[(&str, &str, Convert)]) -> Result<Value> {
    let given = table
        .iter()
        .filter_map(|(key, field, how)| Some(how(fields.take(key)?).map(|value| (*field, value))));
    given.collect()
}

/// `environment` wins over the files, and a later file over an earlier one.
fn environment(fields: &mut Fields<'_>, scope: &Scope<'_>) -> Result<Value> {
    let mut all = BTreeMap::new();
    for item in fields.read("env_file", Node::items)?.unwrap_or_default() {
        let (mut path, mut is_required) = (item, true);
        if item.is_map() {
            let mut options = item.fields()?;
            path = options.take("path").ok_or_else(|| item.error("it has no `path`: add one"))?;
            is_required = options.read("required", Node::flag)?.unwrap_or(true);
            options.finish()?;
        }
        let found = scope.variables.read_file(path.text()?, is_required, item.line)?;
        all.extend(found.into_iter().map(|(name, value)| (name, Some(value))));
    }
    all.extend(
        fields
            .read("environment", |own| scope.variables.fill_in(own.pairs()?, own.line))?
            .unwrap_or_default(),
    );
    Ok(all
        .into_iter()
        .map(|(name, value)| value.map_or(name.clone(), |value| format!("{name}={value}")))
        .collect())
}

fn health_check(node: &Node) -> Result<Value> {
    const TIME: Convert = |node| Ok(node.nanoseconds()?.into());
    let test: Convert = |node| match (&node.content, node.strings()?) {
        (Content::Text(line), _) => Ok(json!(["CMD-SHELL", line])),
        (_, words)
            if words.first().is_some_and(|kind| ["CMD", "CMD-SHELL", "NONE"].contains(&kind.as_str())) =>
        {
            Ok(words.into())
        }
        _ => Err(node.error("the test does not say how to run it: start it with CMD or CMD-SHELL")),
    };
    let mut fields = node.fields()?;
    let mut check = convert(
        &mut fields,
        &[
            ("test", "Test", test),
            ("interval", "Interval", TIME),
            ("timeout", "Timeout", TIME),
            ("start_period", "StartPeriod", TIME),
            ("start_interval", "StartInterval", TIME),
            ("retries", "Retries", |node| Ok(node.number::<u32>()?.into())),
        ],
    )?;
    if fields.read("disable", Node::flag)? == Some(true) {
        check["Test"] = json!(["NONE"]);
    }
    fields.finish().map(|()| check)
}

fn restart(node: &Node) -> Result<Value> {
    let policy = &*node.text()?.to_ascii_lowercase();
    match policy.split_once(':').map_or((policy, Ok(0)), |(name, count)| (name, count.parse::<u32>())) {
        ("no" | "false", _) => Ok(Value::Null),
        (name @ ("always" | "unless-stopped" | "on-failure"), Ok(count)) => {
            Ok(json!({"Name": name, "MaximumRetryCount": count}))
        }
        _ => {
            Err(node
                .error("this is no restart policy: write no, always, unless-stopped or on-failure[:COUNT]"))
        }
    }
}

/// The options only say how to rotate the log, which has a limit of its own here.
fn logging(node: &Node) -> Result<Value> {
    let mut fields = node.fields()?;
    fields.ignore(&["options"]);
    let config = convert(&mut fields, &[("driver", "Type", TEXT)])?;
    fields.finish().map(|()| config)
}

fn dependencies(fields: &mut Fields<'_>, scope: &Scope<'_>, service: &mut Service) -> Result<()> {
    for (name, mut options) in fields.read("depends_on", Node::named)?.unwrap_or_default() {
        // It is about `docker compose restart`.
        options.ignore(&["restart"]);
        let condition = options.read("condition", |node| {
            let remedy = "write service_started, service_healthy or service_completed_successfully";
            serde_json::from_value(node.text()?.into())
                .map_err(|_| node.error(format!("this is no condition: {remedy}")))
        })?;
        if options.read("required", Node::flag)? != Some(false) || scope.services.contains(name.text()?) {
            depend_on(service, scope, name, name.text()?, condition.unwrap_or(Condition::Started))?;
        }
        options.finish()?;
    }
    Ok(())
}

pub(crate) fn depend_on(
    service: &mut Service,
    scope: &Scope<'_>,
    place: &Node,
    name: &str,
    condition: Condition,
) -> Result<()> {
    if !scope.services.contains(name) {
        return Err(place
            .error(format!("there is no service {name}: add it, or name its profile in COMPOSE_PROFILES")));
    }
    service.depends_on.push(Dependency { service: name.into(), condition });
    Ok(())
}
