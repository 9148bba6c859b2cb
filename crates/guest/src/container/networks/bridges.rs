//! The bridges, and what routes their packets out of the sandbox.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::{fs, io};

use aenv_guest_protocol::link::Interface;
use aenv_guest_protocol::netlink::{Netlink, attribute, link, nested, text};

use crate::error::Context;
use crate::network::{DEVICE, add_default_route, add_rule, disable_ipv6};

/// Beside the default network. With it they fill 172.17.0.0 to 172.31.255.255, as Docker's do.
pub(super) const MAX_NETWORKS: u8 = 14;
pub(super) const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 0, 0);
/// This routing table knows only the way out, so that no packet goes from one bridge to another.
const OUTWARD_TABLE: u8 = 101;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Address {
    pub(super) network: u8,
    pub(super) host: u16,
}

impl Address {
    pub(super) fn ip(self) -> Ipv4Addr {
        let [high, low] = self.host.to_be_bytes();
        Ipv4Addr::new(172, 17 + self.network, high, low)
    }

    /// It follows from the address, so that no neighbour's ARP cache goes stale.
    pub(super) fn mac(self) -> [u8; 6] {
        let [a, b, c, d] = self.ip().octets();
        [0x02, 0x42, a, b, c, d]
    }

    pub(super) fn gateway(self) -> Self {
        Self { host: 1, ..self }
    }

    pub(super) fn bridge(self) -> String {
        format!("br{}", self.network)
    }
}

/// A bridge stays once it is made, for the next network that gets its number.
#[derive(Default)]
pub(super) struct Bridges {
    has_nat: bool,
    made: HashSet<u8>,
}

impl Bridges {
    pub(super) fn prepare(&mut self) -> io::Result<()> {
        self.ensure(Address { network: 1, host: 1 }, false)
    }

    /// Sets up the bridge that `address` is on.
    pub(super) fn ensure(&mut self, address: Address, is_internal: bool) -> io::Result<()> {
        let (name, gateway) = (address.bridge(), address.gateway());
        if !self.has_nat {
            set_up_nat().context("set up NAT (the kernel needs CONFIG_NFT_MASQ)")?;
            self.has_nat = true;
        }
        if !self.made.contains(&address.network) {
            let netlink = Netlink::route()?;
            link::add_bridge(&netlink, &name, gateway.mac())
                .context("add a bridge (the kernel needs CONFIG_BRIDGE)")?;
            let bridge = Interface::named(&name)?;
            bridge.set_address(gateway.ip(), NETMASK).and_then(|()| bridge.bring_up())?;
            add_rule(&netlink, &name, OUTWARD_TABLE, 0, &[])?;
            self.made.insert(address.network);
        }
        fs::write(format!("/proc/sys/net/ipv4/conf/{name}/forwarding"), if is_internal { "0" } else { "1" })
    }
}

fn set_up_nat() -> io::Result<()> {
    let netlink = Netlink::route()?;
    masquerade(netlink.index_of(DEVICE)?)?;
    disable_ipv6("default");
    add_default_route(&netlink, OUTWARD_TABLE)?;
    fs::write(format!("/proc/sys/net/ipv4/conf/{DEVICE}/forwarding"), "1")
}

/// In nft's words: `table ip nat { chain out { type nat hook postrouting priority 100; oif INTERFACE masquerade } }`.
/// Each attribute's number is its place in its enum in `linux/netfilter/nf_tables.h`.
fn masquerade(interface: u32) -> io::Result<()> {
    const NEW_TABLE: u16 = 0;
    const NEW_CHAIN: u16 = 3;
    const NEW_RULE: u16 = 6;
    const POSTROUTING: u32 = 4;
    const REGISTER: u32 = 1;
    const OUTPUT_INTERFACE: u32 = 5;
    const EQUAL: u32 = 0;
    let number = |kind, value: u32| attribute(kind, &value.to_be_bytes());
    let expression = |name, data: &[Vec<u8>]| nested(1, &[text(1, name), nested(2, data)]);
    let table = text(1, "nat");
    let chain =
        [table.clone(), text(3, "out"), nested(4, &[number(1, POSTROUTING), number(2, 100)]), text(7, "nat")];
    let expressions = [
        expression("meta", &[number(1, REGISTER), number(2, OUTPUT_INTERFACE)]),
        expression(
            "cmp",
            &[number(1, REGISTER), number(2, EQUAL), nested(3, &[attribute(1, &interface.to_ne_bytes())])],
        ),
        expression("masq", &[]),
    ];
    let rule = [table.clone(), text(2, "out"), nested(4, &expressions)];
    Netlink::netfilter()?.create_in_nftables(&[
        (NEW_TABLE, table),
        (NEW_CHAIN, chain.concat()),
        (NEW_RULE, rule.concat()),
    ])
}
