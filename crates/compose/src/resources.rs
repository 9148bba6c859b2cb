//! A service's limits.

use serde_json::{Value, json};

use crate::Result;
use crate::node::{Fields, Node};

/// `host` is the request's `HostConfig`.
pub(crate) fn read(fields: &mut Fields<'_>, host: &mut Value) -> Result<()> {
    // These only rank containers when the host is short, or ask for swap, which a guest does not have.
    fields.ignore(&["cpu_shares", "mem_reservation", "mem_swappiness", "memswap_limit", "oom_score_adj"]);
    limits(fields, ["mem_limit", "cpus", "pids_limit"], host)?;
    host["ShmSize"] = fields.read("shm_size", Node::bytes)?.into();
    host["CpusetCpus"] = fields.read("cpuset", Node::string)?.into();
    host["Ulimits"] = fields.read("ulimits", ulimits)?.into();

    let mut deploy = fields.read("deploy", Node::fields)?.unwrap_or_default();
    deploy.only("replicas", &["1"])?;
    deploy.only("mode", &["replicated"])?;
    let mut resources = deploy.read("resources", Node::fields)?.unwrap_or_default();
    let mut upper = resources.read("limits", Node::fields)?.unwrap_or_default();
    let mut lower = resources.read("reservations", Node::fields)?.unwrap_or_default();
    limits(&mut upper, ["memory", "cpus", "pids"], host)?;
    lower.ignore(&["memory", "cpus"]);
    [deploy, resources, upper, lower].into_iter().try_for_each(Fields::finish)
}

fn limits(fields: &mut Fields<'_>, [memory, cpus, pids]: [&str; 3], host: &mut Value) -> Result<()> {
    if let Some(memory) = fields.take(memory) {
        host["Memory"] = memory.bytes()?.into();
    }
    if let Some(cpus) = fields.take(cpus) {
        // A duration turns a fraction into billionths, and refuses what is negative or too large.
        let share = std::time::Duration::try_from_secs_f64(cpus.number()?).ok();
        let billionths = share.and_then(|share| u64::try_from(share.as_nanos()).ok());
        host["NanoCpus"] =
            billionths.ok_or_else(|| cpus.error("this is no count of CPUs: write one like 0.5 or 2"))?.into();
    }
    if let Some(pids) = fields.take(pids) {
        host["PidsLimit"] = pids.number::<i64>()?.into();
    }
    Ok(())
}

fn ulimits(node: &Node) -> Result<Value> {
    let one = |(name, limit): &(Node, Node)| {
        let [soft, hard] = ["soft", "hard"].map(|key| limit.get(key).unwrap_or(limit).number::<i64>());
        Ok(json!({"Name": name.text()?, "Soft": soft?, "Hard": hard?}))
    };
    node.entries()?.iter().map(one).collect()
}
