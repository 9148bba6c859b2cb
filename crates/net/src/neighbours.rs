//! The host's other firewalls. What one of them drops, no table of ours can let through.

use std::io;

use serde_json::Value;

use crate::uplink::PREFIX;

/// Docker and ufw make iptables drop all forwarding that no rule accepts. Ours come last, so the operator's still win.
pub(crate) fn ask_for_passage(label: &str) {
    if iptables(&["--list-rules", "FORWARD"]).is_ok_and(|rules| rules.starts_with(b"-P FORWARD DROP")) {
        for direction in ["-i", "-o"] {
            if let Err(error) =
                edit("--check", direction, label).or_else(|_| edit("--append", direction, label))
            {
                tracing::warn!("guests will reach nothing: {error}");
            }
        }
    }
}

pub(crate) fn withdraw(label: &str) {
    // Mostly there is no such rule, or no iptables.
    let _ = edit("--delete", "-i", label).and(edit("--delete", "-o", label));
}

fn edit(verb: &str, direction: &str, label: &str) -> io::Result<Vec<u8>> {
    iptables(&[
        verb,
        "FORWARD",
        direction,
        &format!("{PREFIX}+"),
        "-m",
        "comment",
        "--comment",
        label,
        "-j",
        "ACCEPT",
    ])
}

fn iptables(arguments: &[&str]) -> io::Result<Vec<u8>> {
    aenv_host::run(aenv_host::tool("iptables").arg("--wait").args(arguments))
}

/// Fails if a table that is not iptables' drops forwarded packets, and does not name our interfaces both ways.
pub fn check_forwarding() -> io::Result<()> {
    let ruleset = aenv_host::run(aenv_host::tool("nft").args(["--json", "--terse", "list", "ruleset"]))?;
    let ruleset: Value = serde_json::from_slice(&ruleset)?;
    let items = |kind| ruleset["nftables"].as_array().into_iter().flatten().map(move |item| &item[kind]);
    let drops = |chain: &&Value| {
        chain["hook"] == "forward"
            && chain["policy"] == "drop"
            && chain["family"] != "ip6"
            && chain["name"] != "FORWARD"
    };
    for table in items("chain").filter(drops).map(|chain| &chain["table"]) {
        let rules: Vec<_> =
            items("rule").filter(|rule| rule["table"] == *table).map(Value::to_string).collect();
        let names =
            |side| rules.iter().any(|rule| rule.contains(side) && rule.contains(&format!("{PREFIX}*")));
        if !(names("iifname") && names("oifname")) {
            return Err(io::Error::other(format!(
                "the nftables table {table} drops forwarded packets, so guests reach nothing: add \
                 `iifname \"{PREFIX}*\" accept` and `oifname \"{PREFIX}*\" accept` to its forward chain"
            )));
        }
    }
    Ok(())
}
