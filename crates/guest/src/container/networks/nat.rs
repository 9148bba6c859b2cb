//! Rules for nftables, sent over netlink, because a guest may have no `nft`.
//!
//! Each attribute's number is its place in its enum in `linux/netfilter/nf_tables.h`.

use std::io;
use std::net::SocketAddrV4;

use aenv_guest_protocol::netlink::{Netlink, attribute, nested, text};

const REGISTER: u32 = 1;

/// In nft's words, `oif INTERFACE masquerade` at the hook `postrouting`.
pub(super) fn masquerade(interface: u32) -> io::Result<()> {
    const POSTROUTING: u32 = 4;
    const OUTPUT_INTERFACE: u32 = 5;
    let rule = vec![meta(OUTPUT_INTERFACE), equals(&interface.to_ne_bytes()), expression("masq", &[])];
    add_chain(POSTROUTING, 100, &[rule])
}

/// For each protocol and port, `ip daddr ADDRESS PROTOCOL dport OLD dnat to :PORT` at the hook `output`.
pub(super) fn redirect(old: SocketAddrV4, ports: [(u8, u16); 2]) -> io::Result<()> {
    const OUTPUT: u32 = 3;
    const PROTOCOL: u32 = 16;
    const DNAT: u32 = 1;
    const IPV4: u32 = 2;
    let payload = |header, offset, length| {
        expression("payload", &[number(1, REGISTER), number(2, header), number(3, offset), number(4, length)])
    };
    let rule = |(protocol, port): (u8, u16)| {
        vec![
            payload(1, 16, 4),
            equals(&old.ip().octets()),
            meta(PROTOCOL),
            equals(&[protocol]),
            payload(2, 2, 2),
            equals(&old.port().to_be_bytes()),
            expression("immediate", &[number(1, REGISTER), nested(2, &[attribute(1, &port.to_be_bytes())])]),
            expression("nat", &[number(1, DNAT), number(2, IPV4), number(5, REGISTER)]),
        ]
    };
    add_chain(OUTPUT, -100, &ports.map(rule))
}

/// The table's name is not `nat`, so that a service's `iptables` leaves it alone.
fn add_chain(hook: u32, priority: i32, rules: &[Vec<Vec<u8>>]) -> io::Result<()> {
    const NEW_TABLE: u16 = 0;
    const NEW_CHAIN: u16 = 3;
    const NEW_RULE: u16 = 6;
    let table = text(1, "aenv");
    let hook = nested(4, &[number(1, hook), number(2, priority.cast_unsigned())]);
    let chain = [table.clone(), text(3, "nat"), hook, text(7, "nat")].concat();
    let rules =
        rules.iter().map(|rule| (NEW_RULE, [table.clone(), text(2, "nat"), nested(4, rule)].concat()));
    let changes = [(NEW_TABLE, table.clone()), (NEW_CHAIN, chain)].into_iter().chain(rules);
    Netlink::netfilter()?.create_in_nftables(&Vec::from_iter(changes))
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn expression(name: &str, data: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, data)])
}

fn meta(key: u32) -> Vec<u8> {
    expression("meta", &[number(1, REGISTER), number(2, key)])
}

fn equals(value: &[u8]) -> Vec<u8> {
    expression("cmp", &[number(1, REGISTER), number(2, 0), nested(3, &[attribute(1, value)])])
}
