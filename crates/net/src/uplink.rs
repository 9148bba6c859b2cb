//! The veth pair between a VM's namespace and the host.
//!
//! Its slot is the number in the name of the host's end, which the kernel chooses. So servers share a host without
//! knowing of each other, and a slot is free again when its namespace is gone, however that came about.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use aenv_guest_protocol::link::{End, Interface};
use ipnet::Ipv4Net;

use crate::netlink::{CREATE_NEW, Netlink, attribute, find, nested, text};
use crate::{Namespace, TAP, conntrack, forwarding};

pub(crate) const UPLINK: &str = "uplink";
/// The host's ends are this and their slot's number.
pub(crate) const PREFIX: &str = "aenv";
/// Link-local addresses clash with no routed network. This quarter of them has no well-known service.
pub(crate) const SLOT_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 192, 0), 18);
const SLOTS: u32 = 4096;
const HOST_MAC: [u8; 6] = [0x02, 0xAE, 0, 0, 1, 1];
const UPLINK_MAC: [u8; 6] = [0x02, 0xAE, 0, 0, 1, 2];

const NEW_LINK: u16 = 16;
const GET_LINK: u16 = 18;
/// `ifinfomsg`
const ANY_LINK: [u8; 16] = [0; 16];
const ADDRESS: u16 = 1;
const NAME: u16 = 3;
const PEER_INDEX: u16 = 5;
const INFO: u16 = 18;
const GROUP: u16 = 27;
const NAMESPACE: u16 = 28;
const INFO_KIND: u16 = 1;
const INFO_DATA: u16 = 2;
const VETH_PEER: u16 = 1;

/// Joins `namespace` to the calling thread's, unless it is already. The host's end gets the device group `group`.
pub(crate) fn join(namespace: &Namespace, group: u32) -> io::Result<()> {
    let netlink = namespace.enter(|| Netlink::open(None))?;
    if peer_index(&netlink).is_ok() {
        return Ok(());
    }
    create_pair(&netlink, group)?;
    let host_end = Interface::numbered(peer_index(&netlink)?)?;
    let slot = slot_named(&host_end.name())
        .filter(|slot| *slot < SLOTS)
        .ok_or_else(|| io::Error::other(format!("all {SLOTS} network slots of this host are in use")))?;
    let end =
        |offset: u32, mac| End { address: (SLOT_RANGE.network().to_bits() + 4 * slot + offset).into(), mac };
    let (host, own) = (end(1, HOST_MAC), end(2, UPLINK_MAC));

    // The host would pass the replies to the slot's last user on to this one.
    conntrack::forget(Some(own.address), |_, _| true)?;
    forwarding::enable_on(&host_end.name())?;
    host_end.connect(host, own)?;
    namespace.enter(|| {
        let uplink = Interface::named(UPLINK)?;
        uplink.connect(own, host)?;
        uplink.route_through(host)?;
        [TAP, UPLINK].into_iter().try_for_each(forwarding::enable_on)
    })
}

/// The slot whose end on the host has this name.
pub(crate) fn slot_named(interface: &str) -> Option<u32> {
    interface.strip_prefix(PREFIX)?.parse().ok()
}

/// The slots that are in use, by any server.
pub(crate) fn slots() -> io::Result<BTreeSet<u32>> {
    Ok(forwarding::interfaces()?.iter().filter_map(|name| slot_named(name)).collect())
}

/// Forgets the connections of guests that are gone. They would count against the others' shares for days.
pub(crate) fn forget_free_slots() -> io::Result<()> {
    // Read only once the connections have been listed, so that those of a guest that has just started are spared.
    let used = LazyCell::new(slots);
    let is_of_free_slot = |source: Ipv4Addr, _| {
        let slot = || (source.to_bits() - SLOT_RANGE.network().to_bits()) / 4;
        SLOT_RANGE.contains(&source) && used.as_ref().is_ok_and(|used| !used.contains(&slot()))
    };
    conntrack::forget(None, is_of_free_slot).map(drop)
}

fn create_pair(netlink: &Netlink, group: u32) -> io::Result<()> {
    let host = Namespace::current()?;
    let host_end = [
        ANY_LINK.to_vec(),
        name(&format!("{PREFIX}%d")),
        // Given at birth, or udev would assign another.
        attribute(ADDRESS, &HOST_MAC),
        attribute(GROUP, &group.to_ne_bytes()),
        attribute(NAMESPACE, &host.handle.as_raw_fd().to_ne_bytes()),
    ];
    let veth =
        [attribute(INFO_KIND, b"veth"), nested(INFO_DATA, &[attribute(VETH_PEER, &host_end.concat())])];
    netlink
        .ask(NEW_LINK, CREATE_NEW, &[ANY_LINK.to_vec(), name(UPLINK), nested(INFO, &veth)].concat())
        .map(drop)
}

fn peer_index(netlink: &Netlink) -> io::Result<u32> {
    let links = netlink.ask(GET_LINK, 0, &[ANY_LINK.to_vec(), name(UPLINK)].concat())?;
    let index =
        links.first().and_then(|link| find(link.get(ANY_LINK.len()..)?, &[PEER_INDEX])?.first_chunk());
    Ok(u32::from_ne_bytes(*index.ok_or(io::ErrorKind::InvalidData)?))
}

fn name(name: &str) -> Vec<u8> {
    text(NAME, name)
}
