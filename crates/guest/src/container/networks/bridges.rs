//! The bridges, and what routes their packets out of the sandbox.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::{fs, io};

use aenv_guest_protocol::link::Interface;
use aenv_guest_protocol::netlink::{Netlink, link};

use super::nat::masquerade;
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
