//! The veth pair between a VM's namespace and the host.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use aenv_guest_protocol::link::{End, Interface};

use crate::namespace::{Namespace, TAP};
use crate::netlink::{CREATE_NEW, Netlink, attribute, find, nested, text};
use crate::{conntrack, forwarding, slot};

/// The name of the namespace's end.
pub(crate) const UPLINK: &str = "uplink";
const HOST_MAC: [u8; 6] = [0x02, 0xAE, 0, 0, 1, 1];
const UPLINK_MAC: [u8; 6] = [0x02, 0xAE, 0, 0, 1, 2];

const NEW_LINK: u16 = 16;
const GET_LINK: u16 = 18;
/// An empty `ifinfomsg`.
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

/// Links `namespace` to the calling thread's, unless it has a link. The host's end joins the device group `group`.
pub(crate) fn join(namespace: &Namespace, group: u32) -> io::Result<()> {
    let netlink = namespace.enter(Netlink::route)?;
    if peer_index(&netlink).is_ok() {
        return Ok(());
    }
    create_pair(&netlink, group)?;
    let host_end = Interface::numbered(peer_index(&netlink)?)?;
    let slot = slot::of_interface(&host_end.name()).filter(|slot| *slot < slot::COUNT).ok_or_else(|| {
        io::Error::other(format!("all {} network slots of this host are in use", slot::COUNT))
    })?;
    let host = End { address: slot::address(slot, 1), mac: HOST_MAC };
    let own = End { address: slot::address(slot, 2), mac: UPLINK_MAC };

    // Otherwise the host would send this guest the replies that are meant for the slot's previous user.
    conntrack::delete(Some(own.address), |_, _| true)?;
    forwarding::enable_on(&host_end.name())?;
    host_end.connect(host, own)?;
    namespace.enter(|| {
        let uplink = Interface::named(UPLINK)?;
        uplink.connect(own, host)?;
        uplink.route_through(host)?;
        [TAP, UPLINK].into_iter().try_for_each(forwarding::enable_on)
    })
}

/// The slots that are in use, by any server.
pub(crate) fn slots() -> io::Result<BTreeSet<u32>> {
    Ok(forwarding::interfaces()?.iter().filter_map(|name| slot::of_interface(name)).collect())
}

/// Deletes the tracked connections of guests that are gone. They would count against the shared limits for days.
pub(crate) fn delete_stale_connections() -> io::Result<()> {
    // The slots are read after the connections are listed, so a guest that has just started keeps its connections.
    let used = LazyCell::new(slots);
    let is_free = |slot| used.as_ref().is_ok_and(|used| !used.contains(&slot));
    conntrack::delete(None, |source, _| slot::of_address(source).is_some_and(is_free)).map(drop)
}

fn create_pair(netlink: &Netlink, group: u32) -> io::Result<()> {
    let host = Namespace::current()?;
    let host_end = [
        ANY_LINK.to_vec(),
        text(NAME, &format!("{}%d", slot::PREFIX)),
        // udev assigns its own address to a link that is created without one.
        attribute(ADDRESS, &HOST_MAC),
        attribute(GROUP, &group.to_ne_bytes()),
        attribute(NAMESPACE, &host.as_fd().as_raw_fd().to_ne_bytes()),
    ];
    let veth =
        [attribute(INFO_KIND, b"veth"), nested(INFO_DATA, &[attribute(VETH_PEER, &host_end.concat())])];
    let link = [ANY_LINK.to_vec(), text(NAME, UPLINK), nested(INFO, &veth)];
    netlink.request(NEW_LINK, CREATE_NEW, &link.concat()).map(drop)
}

fn peer_index(netlink: &Netlink) -> io::Result<u32> {
    let links = netlink.request(GET_LINK, 0, &[ANY_LINK.to_vec(), text(NAME, UPLINK)].concat())?;
    let index =
        links.first().and_then(|link| find(link.get(ANY_LINK.len()..)?, &[PEER_INDEX])?.first_chunk());
    Ok(u32::from_ne_bytes(*index.ok_or(io::ErrorKind::InvalidData)?))
}
