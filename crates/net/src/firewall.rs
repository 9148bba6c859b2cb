//! The two nftables rulesets. Only numbers and addresses are put into their text.
//!
//! Anyone may flush the host's ruleset, and many firewalls do when they reload. So guests depend on it to get anywhere:
//! a sandbox's ruleset **seals** each outgoing packet by turning its source into a multicast address, which Linux
//! neither routes nor delivers. Only the host's ruleset turns it back.

use std::fs::File;
use std::io::{self, Seek, Write};

use aenv_guest_protocol::link::{GATEWAY, GUEST};
use aenv_types::Ranges;
use ipnet::Ipv4Net;
use rustix::fs::MemfdFlags;

use crate::netlink::{DUMP, NETFILTER_IPV4, Netlink, find, text};
use crate::shares::{GUEST_RATE, Shares};
use crate::uplink::{PREFIX, UPLINK};
use crate::{TAP, Terms};

/// Private, shared, link-local and special ranges, and Azure's metadata address, which is outside them all.
const CLOSED: &str = "0.0.0.0/8, 10.0.0.0/8, 100.64.0.0/10, 127.0.0.0/8, 168.63.129.16, 169.254.0.0/16, \
    172.16.0.0/12, 192.0.0.0/24, 192.168.0.0/16, 224.0.0.0/3";

/// One bit turns 169.254.0.0/16, which has the slots' addresses, into 233.254.0.0/16.
const SEAL: &str = "ip saddr set ip saddr | 64.0.0.0";
const UNSEAL: &str = "ip saddr 233.254.0.0/16 ip saddr set ip saddr & 191.255.255.255";
/// The host's chain that unseals.
const GATE: &str = "gate";
const HOST_TABLE_PREFIX: &str = "aenv-";

/// A refusal, not silence, so that programs fail at once.
const REFUSE: &str = "chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmp type admin-prohibited
}";

/// The rules in a VM's namespace. They judge every packet, both ways, so a change holds for open connections too.
pub(crate) fn for_sandbox(ranges: &Ranges, terms: &Terms, shares: Shares, capture_dns: bool) -> String {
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
    // An ICMP error quotes the packet that it is about, whose destination and port are at these bits.
    let quotes_a_query = format!("@th,192,32 {} @th,240,16 53", gateway.to_bits());
    let too_fast = GUEST_RATE.exceeded();
    // The host holds a guest to its share. This namespace's entries take the host's memory too, and there are more of
    // them: for queries, and for connections that the host has refused.
    let max_tracked = 4 * shares.per_guest();
    let chains = format!(
        "set tracked {{ type ipv4_addr; size 8; flags dynamic; }}
        chain admit {{
            {too_fast} drop
            add @tracked {{ ip saddr ct count over {max_tracked} }} goto refuse
        }}
        chain forged {{
            type filter hook prerouting priority raw
            iifname {TAP} ip saddr != {guest} drop
        }}
        chain impersonated {{
            type filter hook output priority raw
            oifname {TAP} ip saddr != {gateway} notrack
        }}
        # While one server hands over to the next, no resolver listens. A guest that is not told so asks again.
        chain between_resolvers {{
            type filter hook output priority filter
            icmp type destination-unreachable {quotes_a_query} drop
        }}
        chain dns {{
            type nat hook prerouting priority dstnat
            {capture}
        }}
        chain input {{
            type filter hook input priority filter
            iifname {UPLINK} goto refuse
            iifname {TAP} ct state new ct status & confirmed == 0 goto admit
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
            ct status & confirmed == 0 jump admit
            {outward}
            {inward}
            jump fence
            {allow}
            {deny}
        }}
        chain postrouting {{
            type nat hook postrouting priority srcnat
            oifname {UPLINK} masquerade
        }}
        chain seal {{
            type filter hook postrouting priority srcnat + 10
            oifname {UPLINK} {SEAL}
        }}"
    );
    replacing("aenv", &chains)
}

/// The rules on the host, for the interfaces of one server, which are those of the device group `group`.
/// The interfaces with the indexes `restricted` may forward only to guests.
pub(crate) fn for_host(group: u32, opened: &[Ipv4Net], shares: Shares, restricted: &[u32]) -> String {
    let open = bound_for(opened, "accept");
    let open_untracked = if_any(opened, |ranges| format!("ip daddr {ranges} accept"));
    // A bridge may show the firewall what it passes between its own ports.
    let bridged = if_any(restricted.iter().map(|index| format!("{index} . {index}")), |pairs| {
        format!("iif . oif != {pairs}")
    });
    let restrict =
        if_any(restricted, |indexes| format!("iif {indexes} oifname != \"{PREFIX}*\" {bridged} drop"));
    let shares = shares.rules();
    let chains = format!(
        "{shares}
        chain {GATE} {{
            type filter hook prerouting priority raw - 10
            iifgroup != {group} accept
            {UNSEAL}
            {open_untracked}
            # Here already, because a flush may come between this chain and the next.
            fib daddr type != unicast goto refuse
        }}
        chain connections {{
            type filter hook prerouting priority mangle
            iifgroup {group} ct state new ct status & confirmed == 0 goto share
        }}
        chain input {{
            type filter hook input priority filter - 1
            iifgroup != {group} accept
            {open}
            goto refuse
        }}
        chain forward {{
            type filter hook forward priority filter - 1
            {restrict}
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
    format!("{HOST_TABLE_PREFIX}{group}")
}

/// A rule for connections made to `ranges`.
fn bound_for(ranges: &[Ipv4Net], verdict: &str) -> String {
    if_any(ranges, |ranges| format!("ct original ip daddr {ranges} {verdict}"))
}

/// What `rule` makes of the set of `members`, or nothing: there is no empty set in nftables.
fn if_any(members: impl IntoIterator<Item: ToString>, rule: impl FnOnce(String) -> String) -> String {
    let members: Vec<_> = members.into_iter().map(|member| member.to_string()).collect();
    if members.is_empty() { String::new() } else { rule(format!("{{ {} }}", members.join(", "))) }
}

fn replacing(table: &str, chains: &str) -> String {
    format!("add table ip {table}\nflush table ip {table}\ntable ip {table} {{\n{REFUSE}\n{chains}\n}}\n")
}

/// Runs `script` as one transaction, in the calling thread's namespace.
pub(crate) fn apply(script: &str) -> io::Result<()> {
    let mut input = File::from(rustix::fs::memfd_create("rules", MemfdFlags::CLOEXEC)?);
    input.write_all(script.as_bytes())?;
    input.rewind()?;
    aenv_host::run(aenv_host::tool("nft").args(["--file", "-"]).stdin(input)).map(drop)
}

/// Whether the host's `table` is there and has its rules. By netlink, which unlike `nft` is cheap enough to ask often.
pub(crate) fn is_installed(table: &str) -> io::Result<bool> {
    const GET_RULE: u16 = 0xA07;
    const TABLE: u16 = 1;
    const CHAIN: u16 = 2;
    Ok(!list(GET_RULE, &[text(TABLE, table), text(CHAIN, GATE)].concat())?.is_empty())
}

/// Whether any server has a table on the host.
pub(crate) fn has_host_tables() -> io::Result<bool> {
    const GET_TABLE: u16 = 0xA01;
    const NAME: u16 = 1;
    let tables = list(GET_TABLE, &[])?;
    let mut names = tables.iter().filter_map(|table| find(table.get(NETFILTER_IPV4.len()..)?, &[NAME]));
    Ok(names.any(|name| name.starts_with(HOST_TABLE_PREFIX.as_bytes())))
}

fn list(kind: u16, filter: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    Netlink::open(Some(rustix::net::netlink::NETFILTER))?.ask(kind, DUMP, &[&NETFILTER_IPV4, filter].concat())
}
