//! The host's other firewalls. If any of them drops a packet, no rule in our own table can let it through.

use std::io;

use aenv_host::{run, tool};
use serde_json::Value;

use crate::slot::PREFIX;

/// Docker and ufw make iptables drop forwarded packets by default, so this adds rules that accept the guests'.
/// They come last, so the operator's rules take precedence.
pub(crate) fn allow_guests(label: &str) {
    if !iptables(&["--list-rules", "FORWARD"]).is_ok_and(|rules| rules.starts_with(b"-P FORWARD DROP")) {
        return;
    }
    for side in ["-i", "-o"] {
        if let Err(error) = edit("--check", side, label).or_else(|_| edit("--append", side, label)) {
            tracing::warn!("guests will reach nothing: {error}");
        }
    }
}

pub(crate) fn remove_rules(label: &str) {
    // Errors are ignored, because most hosts have no such rule, or no iptables.
    let _ = edit("--delete", "-i", label).and(edit("--delete", "-o", label));
}

fn edit(verb: &str, side: &str, label: &str) -> io::Result<Vec<u8>> {
    let guests = format!("{PREFIX}+");
    iptables(&[verb, "FORWARD", side, &guests, "-m", "comment", "--comment", label, "-j", "ACCEPT"])
}

fn iptables(arguments: &[&str]) -> io::Result<Vec<u8>> {
    run(tool("iptables").arg("--wait").args(arguments))
}

/// Fails if a native nftables table drops forwarded packets and lacks rules for our interfaces in both directions.
pub fn check_forwarding() -> io::Result<()> {
    let ruleset = run(tool("nft").args(["--json", "--terse", "list", "ruleset"]))?;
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
