//! The two nftables rulesets. Only numbers and addresses are put into their text.

use std::fs::File;
use std::io::{self, Seek, Write};

use aenv_protocol::link::{GATEWAY, GUEST};
use ipnet::Ipv4Net;
use rustix::fs::MemfdFlags;

use crate::netlink::{NETFILTER_IPV4, Netlink, attribute};
use crate::policy::Ranges;
use crate::uplink::UPLINK;
use crate::{TAP, Terms};

/// Private, shared, link-local and special ranges, and Azure's metadata address, which is outside them all.
const CLOSED: &str = "0.0.0.0/8, 10.0.0.0/8, 100.64.0.0/10, 127.0.0.0/8, 168.63.129.16, 169.254.0.0/16, \
    172.16.0.0/12, 192.0.0.0/24, 192.168.0.0/16, 224.0.0.0/3";

const NEW_CONNECTIONS: &str = "250/second burst 2000 packets";

/// A refusal, not silence, so that programs fail at once.
const REFUSE: &str = "chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmp type admin-prohibited
}";

/// The rules in a VM's namespace. They judge every packet, both ways, so a change holds for open connections too.
pub(crate) fn for_sandbox(ranges: &Ranges, terms: &Terms, capture_dns: bool) -> String {
    let (gateway, guest) = (GATEWAY.address, GUEST.address);
    let (allow, deny) = (bound_for(&ranges.allowed, "accept"), bound_for(&ranges.denied, "goto refuse"));
    let open = bound_for(&terms.opened, "return");
    let police = |link| match terms.rate {
        0 => String::new(),
        rate => format!("iifname {link} limit rate over {rate} bytes/second drop"),
    };
    let (outward, inward) = (police(TAP), police(UPLINK));
    // Rules on domains work only if this namespace's resolver sees the answers.
    let capture = match capture_dns {
        true => format!("iifname {TAP} meta l4proto {{ tcp, udp }} th dport 53 dnat to {gateway}"),
        false => String::new(),
    };
    let chains = format!(
        "chain forged {{
            type filter hook prerouting priority raw
            iifname {TAP} ip saddr != {guest} drop
        }}
        chain impersonated {{
            type filter hook output priority raw
            oifname {TAP} ip saddr != {gateway} notrack
        }}
        chain dns {{
            type nat hook prerouting priority dstnat
            {capture}
        }}
        chain input {{
            type filter hook input priority filter
            iifname {UPLINK} goto refuse
        }}
        chain fence {{
            {open}
            ct original ip daddr {{ {CLOSED} }} goto refuse
        }}
        chain forward {{
            type filter hook forward priority filter
            ct state invalid,untracked drop
            iifname {UPLINK} ct state new drop
            # What a restored guest has left of a connection, or one that was cut.
            ct state new tcp flags & syn == 0 goto refuse
            # Each takes a place in a table that the whole host shares.
            ct state new limit rate over {NEW_CONNECTIONS} drop
            {outward}
            {inward}
            jump fence
            {allow}
            {deny}
        }}
        chain postrouting {{
            type nat hook postrouting priority srcnat
            oifname {UPLINK} masquerade
        }}"
    );
    replacing("aenv", &chains)
}

/// The rules on the host, for the interfaces of one server, which are those of the device group `group`.
pub(crate) fn for_host(group: u32, opened: &[Ipv4Net]) -> String {
    let open = bound_for(opened, "accept");
    let chains = format!(
        "chain input {{
            type filter hook input priority filter - 1
            iifgroup != {group} accept
            {open}
            goto refuse
        }}
        chain forward {{
            type filter hook forward priority filter - 1
            oifgroup {group} ct state new,invalid,untracked drop
            iifgroup != {group} accept
            tcp flags & syn == syn tcp option maxseg size set rt mtu
            {open}
            # Again, because the host may have rewritten the address, as it does for a container's published port.
            ip daddr {{ {CLOSED} }} goto refuse
        }}
        chain postrouting {{
            type nat hook postrouting priority srcnat
            # Forks hold the same ports, and must not inherit each other's place at a peer.
            iifgroup {group} masquerade fully-random
        }}"
    );
    replacing(&host_table(group), &chains)
}

pub(crate) fn host_table(group: u32) -> String {
    format!("aenv-{group}")
}

/// A rule for connections made to `ranges`. There is no empty set in nftables.
fn bound_for(ranges: &[Ipv4Net], verdict: &str) -> String {
    let set: Vec<_> = ranges.iter().map(Ipv4Net::to_string).collect();
    if set.is_empty() {
        String::new()
    } else {
        format!("ct original ip daddr {{ {} }} {verdict}", set.join(", "))
    }
}

fn replacing(table: &str, chains: &str) -> String {
    format!("add table ip {table}\nflush table ip {table}\ntable ip {table} {{\n{REFUSE}\n{chains}\n}}\n")
}

/// Runs `script` as one transaction, in the calling thread's namespace.
pub(crate) fn apply(script: &str) -> io::Result<()> {
    let mut input = File::from(rustix::fs::memfd_create("rules", MemfdFlags::CLOEXEC)?);
    input.write_all(script.as_bytes())?;
    input.rewind()?;
    aenv_process::run(aenv_process::tool("nft").args(["--file", "-"]).stdin(input)).map(drop)
}

/// By netlink, which unlike `nft` is cheap enough to ask every second.
pub(crate) fn exists(table: &str) -> io::Result<bool> {
    const GET_TABLE: u16 = 0xA01;
    const NAME: u16 = 1;
    let request = [NETFILTER_IPV4.to_vec(), attribute(NAME, format!("{table}\0").as_bytes())].concat();
    match Netlink::open(Some(rustix::net::netlink::NETFILTER))?.ask(GET_TABLE, 0, &request) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        found => found.map(|_| true),
    }
}
