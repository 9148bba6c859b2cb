//! The two nftables rulesets. Only numbers and addresses are put into their text.
//!
//! Anyone may flush the host's ruleset, and many firewalls do when they reload. That must not set guests free, so a
//! sandbox's ruleset **seals** each outgoing packet by turning its source into a multicast address, which Linux neither
//! routes nor delivers. Only the host's ruleset restores the address.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};

use aenv_guest_protocol::link::{GATEWAY, GUEST};
use aenv_types::{Ranges, Targets};
use ipnet::Ipv4Net;
use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};

use crate::connection_limits::{ConnectionLimits, GUEST_RATE};
use crate::namespace::{Namespace, TAP};
use crate::slot::PREFIX;
use crate::uplink::UPLINK;
use aenv_guest_protocol::netlink::{DUMP, NETFILTER_IPV4, Netlink, each, find, text};

/// Private, shared, link-local and special ranges, and Azure's metadata address, which is outside them all.
const CLOSED: &str = "0.0.0.0/8, 10.0.0.0/8, 100.64.0.0/10, 127.0.0.0/8, 168.63.129.16/32, 169.254.0.0/16, \
    172.16.0.0/12, 192.0.0.0/24, 192.168.0.0/16, 224.0.0.0/3";

/// One bit turns 169.254.0.0/16, which has the slots' addresses, into 233.254.0.0/16.
const SEAL: &str = "ip saddr set ip saddr | 64.0.0.0";
const UNSEAL: &str = "ip saddr 233.254.0.0/16 ip saddr set ip saddr & 191.255.255.255";
/// The host's chain that unseals.
const GATE: &str = "gate";
const HOST_TABLE_PREFIX: &str = "aenv-";
const SANDBOX_TABLE: &str = "aenv";
/// The set in which a sandbox's rules count the packets that they refuse, for this many destinations.
const REFUSED: &str = "refused";
pub const MAX_REFUSED: usize = 128;
/// The gateway's port to which a sandbox's rules redirect the connections that the proxy must see.
pub const PROXY_PORT: u16 = 3128;

/// Packets are rejected rather than dropped, so that programs fail at once.
const REFUSE: &str = "chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmp type admin-prohibited
}";

/// The operator's settings for all guests.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NetworkConfig {
    /// Guests may reach the host and private networks only within these ranges.
    pub opened: Targets,
    /// The most bytes a second, each way. Zero means no limit.
    pub rate: u64,
}

impl NetworkConfig {
    /// Whether the host's rules let a guest reach `target`. The server asks before it connects on a user's behalf.
    pub fn is_reachable(&self, target: SocketAddrV4) -> bool {
        let mut closed = CLOSED.split(", ").flat_map(str::parse::<Ipv4Net>);
        // Connecting sends nothing. It only chooses a source, which for one of the host's addresses is that address.
        let source =
            UdpSocket::bind("0.0.0.0:0").and_then(|it| it.connect(target).and_then(|()| it.local_addr()));
        let is_own = source.is_ok_and(|source| source.ip() == *target.ip());
        self.opened.contains(target) || !(is_own || closed.any(|range| range.contains(target.ip())))
    }
}

/// Writes one server's rulesets.
pub struct Firewall {
    config: NetworkConfig,
    limits: ConnectionLimits,
}

impl Firewall {
    pub fn new(config: NetworkConfig) -> io::Result<Self> {
        Ok(Self { config, limits: ConnectionLimits::of_host()? })
    }

    pub fn config(&self) -> &NetworkConfig {
        &self.config
    }

    /// The rules in a VM's namespace. They check every packet, both ways, so a change affects open connections too.
    pub fn sandbox_rules(&self, ranges: &Ranges) -> SandboxRules {
        let gateway = GATEWAY.address;
        let guest = GUEST.address;
        let allow = bound_for(&ranges.allowed, "accept");
        let deny = bound_for(&ranges.denied, "goto deny");
        let open = bound_for(&self.config.opened, "return");
        let police = |link| match self.config.rate {
            0 => String::new(),
            rate => format!("iifname {link} limit rate over {rate} bytes/second drop"),
        };
        let [outward, inward] = [TAP, UPLINK].map(police);
        let (redirect, redirecting_chains) = self.redirection(ranges);
        // QUIC names its server where the proxy cannot see it. Clients that are refused fall back to TCP.
        let no_quic = bound_for(&ranges.judged, "meta l4proto udp ct original proto-dst 443 goto refuse");
        let no_direct_tcp = if ranges.proxies_all { "meta l4proto tcp goto refuse" } else { "" };
        let capture = match ranges.captures_dns {
            true => format!("iifname {TAP} meta l4proto {{ tcp, udp }} th dport 53 dnat to {gateway}"),
            false => String::new(),
        };
        // An ICMP error quotes the packet that it is about, whose destination and port are at these bits.
        let quotes_a_query = format!("@th,192,32 {} @th,240,16 53", gateway.to_bits());
        let too_fast = GUEST_RATE.exceeded();
        // The host's rules limit a guest's connections there. This namespace's entries take the host's memory too, and
        // there are more of them: for DNS queries, and for connections that the host has refused.
        let max_tracked = 4 * self.limits.per_guest();
        let chains = format!(
            "set tracked {{ type ipv4_addr; size 8; flags dynamic; }}
            set {REFUSED} {{ type ipv4_addr . inet_proto . inet_service; size {MAX_REFUSED}; flags dynamic; }}
            chain deny {{
                iifname {TAP} meta l4proto {{ tcp, udp }} add @{REFUSED} {{ ip daddr . meta l4proto . th dport counter }}
                goto refuse
            }}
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
            # No resolver listens while one server hands over to the next. Without the ICMP error, the guest retries.
            chain between_resolvers {{
                type filter hook output priority filter
                icmp type destination-unreachable {quotes_a_query} drop
            }}
            {redirecting_chains}
            chain dns {{
                type nat hook prerouting priority dstnat
                {capture}
                {redirect}
            }}
            chain police {{
                {outward}
                {inward}
            }}
            chain input {{
                type filter hook input priority filter
                ct status dnat jump police
                # These are the replies to the proxy's own connections.
                iifname {UPLINK} ct state established,related goto police
                iifname {UPLINK} goto refuse
                iifname {TAP} ct state new ct status & confirmed == 0 goto admit
            }}
            chain fence {{
                {open}
                ct original ip daddr {{ {CLOSED} }} goto deny
            }}
            chain forward {{
                type filter hook forward priority filter
                ct state invalid,untracked drop
                iifname {UPLINK} ct state new drop
                # This packet belongs to a connection from before a restore, or to one that was reset.
                ct state new tcp flags & syn == 0 goto refuse
                ct status & confirmed == 0 jump admit
                jump police
                jump fence
                {no_quic}
                {no_direct_tcp}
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
        SandboxRules(replacing(SANDBOX_TABLE, &chains))
    }

    /// The rule that starts to choose the connections for the proxy, and the chains that it leads to. Those that no name
    /// could make permitted are left for the chain `forward` to refuse, so that the guest's `connect` fails.
    fn redirection(&self, ranges: &Ranges) -> (String, String) {
        if ranges.judged.is_empty() && !ranges.proxies_web && !ranges.proxies_all {
            return Default::default();
        }
        let to_proxy = format!("meta l4proto tcp dnat to {}:{PROXY_PORT}", GATEWAY.address);
        let open = bound_for(&self.config.opened, "goto reachable");
        let judged = bound_for(&ranges.judged, &to_proxy);
        let allow = bound_for(&ranges.allowed, "goto permitted");
        let deny = bound_for(&ranges.denied, "accept");
        let with_headers = bound_for(&ranges.with_headers, &to_proxy);
        let others = match (ranges.proxies_all, ranges.proxies_web) {
            (true, _) => to_proxy,
            (_, true) => format!("tcp dport {{ 80, 443 }} {to_proxy}"),
            _ => String::new(),
        };
        let chains = format!(
            "chain permitted {{
                {with_headers}
                {others}
            }}
            chain reachable {{
                {judged}
                {allow}
                {deny}
                goto permitted
            }}
            chain outgoing {{
                {open}
                ip daddr != {{ {CLOSED} }} goto reachable
            }}"
        );
        (format!("iifname {TAP} ip daddr != {} meta l4proto tcp goto outgoing", GATEWAY.address), chains)
    }

    /// The rules on the host for one server's interfaces, which form the device group `group`.
    /// The interfaces with the indexes `restricted` may forward only to guests.
    pub(crate) fn host_rules(&self, group: u32, restricted: &[u32]) -> String {
        let opened = &self.config.opened;
        let open = bound_for(opened, "accept");
        let open_untracked = each_port(opened, ["ip daddr", "th dport"], "accept");
        // A bridge may show the firewall what it passes between its own ports.
        let bridged = if_any(restricted.iter().map(|index| format!("{index} . {index}")), |pairs| {
            format!("iif . oif != {pairs}")
        });
        let restrict =
            if_any(restricted, |indexes| format!("iif {indexes} oifname != \"{PREFIX}*\" {bridged} drop"));
        let limits = self.limits.rules();
        let chains = format!(
            "{limits}
            chain {GATE} {{
                type filter hook prerouting priority raw - 10
                iifgroup != {group} accept
                {UNSEAL}
                {open_untracked}
                # This is checked so early because a flush may happen between this chain and the next.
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
                # Checked again, because the host may have rewritten the address, as for a container's published port.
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
}

pub(crate) fn host_table(group: u32) -> String {
    format!("{HOST_TABLE_PREFIX}{group}")
}

/// A sandbox's ruleset, as a script.
#[derive(Clone, Default, PartialEq)]
pub struct SandboxRules(String);

impl SandboxRules {
    pub fn install(&self, namespace: &Namespace) -> io::Result<()> {
        namespace.enter(|| apply(&self.0))
    }
}

/// The rules for connections made to `targets`.
fn bound_for(targets: &Targets, verdict: &str) -> String {
    each_port(targets, ["ct original ip daddr", "ct original proto-dst"], verdict)
}

/// `fields` are the expressions for the address and for the port.
fn each_port(targets: &Targets, [address, port]: [&str; 2], verdict: &str) -> String {
    let rule = |(number, ranges): &(Option<u16>, Vec<Ipv4Net>)| {
        let on_port =
            number.map(|number| format!("meta l4proto {{ tcp, udp }} {port} {number} ")).unwrap_or_default();
        if_any(ranges, |ranges| format!("{address} {ranges} {on_port}{verdict}\n"))
    };
    targets.by_port().iter().map(rule).collect()
}

/// Applies `rule` to the set of `members`. With no members there is no rule, because nftables has no empty set.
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

/// Whether the host's `table` exists and has its rules. This uses netlink, because it is called too often to run `nft`.
pub(crate) fn is_installed(table: &str) -> io::Result<bool> {
    const GET_RULE: u16 = 0xA07;
    const TABLE: u16 = 1;
    const CHAIN: u16 = 2;
    Ok(!list(GET_RULE, &[text(TABLE, table), text(CHAIN, GATE)].concat())?.is_empty())
}

/// How many packets the namespace has refused to each destination, written as `192.0.2.1:80/tcp`.
pub fn refused_packets(namespace: &Namespace) -> io::Result<Vec<(String, u64)>> {
    const GET_ELEMENTS: u16 = 0xA0D;
    const TABLE: u16 = 1;
    const SET: u16 = 2;
    const ELEMENTS: u16 = 3;
    const KEY_VALUE: [u16; 2] = [1, 1];
    const COUNTER_PACKETS: [u16; 3] = [7, 2, 2];
    let read = |(_, element)| {
        // Each part of the key is padded to four bytes.
        let &[a, b, c, d, protocol, _, _, _, high, low] = find(element, &KEY_VALUE)?.first_chunk()?;
        let protocol = if protocol == 6 { "tcp" } else { "udp" };
        let destination =
            format!("{}:{}/{protocol}", Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low]));
        Some((destination, u64::from_be_bytes(*find(element, &COUNTER_PACKETS)?.first_chunk()?)))
    };
    let replies =
        namespace.enter(|| list(GET_ELEMENTS, &[text(TABLE, SANDBOX_TABLE), text(SET, REFUSED)].concat()))?;
    let lists = replies.iter().filter_map(|reply| find(reply.get(NETFILTER_IPV4.len()..)?, &[ELEMENTS]));
    Ok(lists.flat_map(each).filter_map(read).collect())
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
    Netlink::netfilter()?.request(kind, DUMP, &[&NETFILTER_IPV4, filter].concat())
}
