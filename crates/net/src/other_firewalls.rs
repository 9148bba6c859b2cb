//! The host's other firewalls. If any of them drops a packet, no rule in our own table can let it through.

use std::io;

use aenv_guest_protocol::netlink::{DUMP, Netlink, text};
use aenv_host::{find_program, run, tool};
use serde_json::Value;

use crate::slot::PREFIX;

/// The firewalld zone that forwards all. Our own table still keeps guests from the host.
const ZONE: &str = "--zone=trusted";

/// Lets guests' packets past iptables and firewalld. `label` marks the rules.
pub(crate) fn allow_guests(label: &str) {
    let outcomes = iptables_programs().map(|program| allow_in_iptables(program, label));
    for error in outcomes.chain([allow_in_firewalld()]).filter_map(Result::err) {
        tracing::warn!("guests may reach nothing: {error}");
    }
}

/// Errors are ignored, because most hosts have no such rule.
pub(crate) fn remove_rules(label: &str) {
    for program in iptables_programs() {
        let _ = edit(program, &["--delete", "FORWARD"], "-i", label).and(edit(
            program,
            &["--delete", "FORWARD"],
            "-o",
            label,
        ));
    }
}

/// For the last server on the host.
pub(crate) fn leave_firewalld() {
    if firewalld_knows_guests() == Some(true) {
        let _ = run(tool("firewall-cmd").args([ZONE, &format!("--remove-interface={PREFIX}+")]));
    }
}

/// The kernel applies the legacy tables too, if it has any, whichever kind `iptables` is.
fn iptables_programs() -> impl Iterator<Item = &'static str> {
    let has_legacy = std::fs::read_to_string("/proc/thread-self/net/ip_tables_names")
        .is_ok_and(|it| it.contains("filter"));
    let usual = if find_program("iptables-nft").is_some() { "iptables-nft" } else { "iptables" };
    [usual].into_iter().chain(has_legacy.then_some("iptables-legacy")).filter(|it| find_program(it).is_some())
}

fn allow_in_iptables(program: &str, label: &str) -> io::Result<()> {
    let Ok(listing) = run(tool(program).args(["--wait", "--list-rules", "FORWARD"])) else { return Ok(()) };
    let listing = String::from_utf8_lossy(&listing);
    for side in ["-o", "-i"] {
        if let Some(position) = position_for(&listing, side, label) {
            // It may be there already, behind the rule that refuses all.
            let _ = edit(program, &["--delete", "FORWARD"], side, label);
            edit(program, &["--insert", "FORWARD", &position.to_string()], side, label)?;
        }
    }
    Ok(())
}

/// Where our rule for `side` must be inserted, unless it is not needed. That is just before the chain refuses all that is
/// left, so the operator's other rules take precedence.
fn position_for(listing: &str, side: &str, label: &str) -> Option<usize> {
    let rules = Vec::from_iter(listing.lines().filter_map(|line| line.strip_prefix("-A FORWARD ")));
    let refuses_all = |rule: &&str| {
        let commented =
            rule.strip_prefix("-m comment ").and_then(|rest| rest.rfind("-j ").map(|at| &rest[at..]));
        ["-j DROP", "-j REJECT", "-j ufw-reject-forward"]
            .iter()
            .any(|it| commented.unwrap_or(rule).starts_with(it))
    };
    let end = rules
        .iter()
        .position(refuses_all)
        .or(listing.starts_with("-P FORWARD DROP").then_some(rules.len()))?;
    (!rules[..end].iter().any(|rule| rule.starts_with(side) && rule.contains(label))).then_some(end + 1)
}

fn edit(program: &str, command: &[&str], side: &str, label: &str) -> io::Result<Vec<u8>> {
    let rule = [side, &format!("{PREFIX}+"), "-m", "comment", "--comment", label, "-j", "ACCEPT"];
    run(tool(program).arg("--wait").args(command).args(rule))
}

/// This lasts until firewalld reloads, and changes none of its files.
fn allow_in_firewalld() -> io::Result<()> {
    match firewalld_knows_guests() {
        Some(false) => {
            run(tool("firewall-cmd").args([ZONE, &format!("--add-interface={PREFIX}+")])).map(drop)
        }
        _ => Ok(()),
    }
}

/// `None` if firewalld has no rules. This uses netlink, because it is called too often to run `firewall-cmd`.
fn firewalld_knows_guests() -> Option<bool> {
    const GET_RULE: u16 = 0xA07;
    const INET: [u8; 4] = [1, 0, 0, 0];
    const TABLE: u16 = 1;
    let rules = Netlink::netfilter()
        .ok()?
        .request(GET_RULE, DUMP, &[&INET[..], &text(TABLE, "firewalld")].concat())
        .ok()?;
    let names_guests = |rule: &Vec<u8>| rule.windows(PREFIX.len()).any(|it| it == PREFIX.as_bytes());
    (!rules.is_empty()).then(|| rules.iter().any(names_guests))
}

/// The tables besides ours that see forwarded packets, as `nft` names them.
pub(crate) fn forwarding_tables() -> io::Result<Vec<String>> {
    let chains: Value = serde_json::from_slice(&run(tool("nft").args(["--json", "list", "chains"]))?)?;
    let chains = chains["nftables"].as_array().into_iter().flatten().map(|item| &item["chain"]);
    let forwarding = chains.filter(|chain| chain["hook"] == "forward" && chain["family"] != "ip6");
    let name =
        |chain: &Value| Some((chain["family"].as_str()?.to_owned(), chain["table"].as_str()?.to_owned()));
    let others = forwarding.filter_map(name).filter(|(_, table)| !table.starts_with(PREFIX));
    Ok(others.map(|(family, table)| format!("{family} {table}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_rule_goes_just_before_whatever_refuses_all() {
        let ours = "-i aenv+ -m comment --comment own -j ACCEPT";
        for (policy, rules, expected) in [
            ("ACCEPT", vec!["-d 192.0.2.1/32 -j DROP"], None),
            ("DROP", vec!["-j DOCKER-USER"], Some(2)),
            ("DROP", vec![ours], None),
            ("ACCEPT", vec!["-j mine", "-j REJECT --reject-with icmp-host-prohibited", ours], Some(2)),
            ("ACCEPT", vec![r#"-m comment --comment "the rest" -j DROP"#], Some(1)),
        ] {
            let listing = format!("-P FORWARD {policy}\n-A FORWARD {}", rules.join("\n-A FORWARD "));
            assert_eq!(position_for(&listing, "-i", "own"), expected, "{listing}");
        }
    }
}
