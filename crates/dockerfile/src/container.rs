//! The instructions that describe an image's containers, and change nothing in its other sandboxes.

use aenv_types::{ContainerDefaults, HealthCheck};
use anyhow::{Context, Result, bail, ensure};
use jiff::SignedDuration;

use crate::syntax::Instruction;
use crate::words::{self, Scope};

pub(crate) const FOR_CONTAINERS: [&str; 5] = ["EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL"];
/// Each port of a range becomes an entry of its own.
const MAX_PORTS: usize = 4096;

pub(crate) fn apply(
    defaults: &mut ContainerDefaults,
    instruction: &Instruction,
    scope: &Scope,
) -> Result<()> {
    let arguments = &instruction.arguments;
    match instruction.keyword {
        "EXPOSE" => {
            scope.expand(arguments)?.split_whitespace().try_for_each(|ports| expose(defaults, ports))?
        }
        "HEALTHCHECK" => defaults.health_check = Some(health_check(instruction, scope)?),
        "LABEL" => defaults.labels.extend(words::assignments("LABEL", arguments, scope)?),
        "STOPSIGNAL" => defaults.stop_signal = Some(scope.expand(arguments)?),
        _ => {}
    }
    Ok(())
}

fn expose(defaults: &mut ContainerDefaults, text: &str) -> Result<()> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    // Docker allows a port of the host before it, and ignores that.
    let ports = ports.rsplit(':').next().unwrap_or(ports);
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let (Ok(first), Ok(last)) = (first.parse::<u16>(), last.parse()) else {
        bail!("{text} is no port: write EXPOSE 80, EXPOSE 53/udp or EXPOSE 8000-8010");
    };
    let room = MAX_PORTS.saturating_sub(defaults.exposed_ports.len());
    defaults
        .exposed_ports
        .extend((first..=last).take(room).map(|port| format!("{port}/{}", protocol.to_ascii_lowercase())));
    Ok(())
}

fn health_check(instruction: &Instruction, scope: &Scope) -> Result<HealthCheck> {
    let (kind, command) = words::first(&instruction.arguments, scope.escape);
    if kind.eq_ignore_ascii_case("NONE") {
        return Ok(HealthCheck { test: Some(vec!["NONE".into()]), ..HealthCheck::default() });
    }
    ensure!(
        kind.eq_ignore_ascii_case("CMD") && !command.is_empty(),
        "write HEALTHCHECK CMD COMMAND, or HEALTHCHECK NONE"
    );
    let test = match serde_json::from_str::<Vec<String>>(command) {
        Ok(argv) => ["CMD".into()].into_iter().chain(argv).collect(),
        Err(_) => vec!["CMD-SHELL".into(), command.into()],
    };
    let mut check = HealthCheck { test: Some(test), ..HealthCheck::default() };
    for (flag, value) in &instruction.flags {
        let value = value.trim_matches(['"', '\'']);
        let time = match flag.as_str() {
            "interval" => &mut check.interval,
            "timeout" => &mut check.timeout,
            "start-period" => &mut check.start_period,
            "start-interval" => &mut check.start_interval,
            "retries" => {
                check.retries = Some(value.parse().context("write --retries=NUMBER")?);
                continue;
            }
            _ => bail!("HEALTHCHECK has no flag --{flag}: remove it"),
        };
        let parsed = if value == "0" { Ok(SignedDuration::ZERO) } else { value.parse() };
        let nanoseconds = parsed.ok().and_then(|time| time.as_nanos().try_into().ok());
        *time = Some(
            nanoseconds
                .with_context(|| format!("--{flag}={value} is no time: write it like 30s or 1m30s"))?,
        );
    }
    Ok(check)
}
