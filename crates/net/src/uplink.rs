//! The veth pair between a VM's namespace and the host.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use aenv_guest_protocol::link::{End, Interface};

use crate::namespace::{Namespace, TAP};
use crate::{conntrack, forwarding, slot};
use aenv_guest_protocol::netlink::{Netlink, attribute, link, text};

/// The name of the namespace's end.
pub(crate) const UPLINK: &str = "uplink";
const HOST_MAC: [u8; 6] = [0x02, 0xAE, 0, 0, 1, 1];
const UPLINK_MAC: [u8; 6] = [0x02, 0xAE, 0, 0, 1, 2];

/// Links `namespace` to the calling thread's, unless it has a link. The host's end joins the device group `group`.
pub(crate) fn join(namespace: &Namespace, group: u32) -> io::Result<()> {
    let netlink = namespace.enter(Netlink::route)?;
    if link::peer_index(&netlink, UPLINK).is_ok() {
        return Ok(());
    }
    create_pair(&netlink, group)?;
    let host_end = Interface::numbered(link::peer_index(&netlink, UPLINK)?)?;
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
        uplink.route_through(host.address)?;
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
        text(link::NAME, &format!("{}%d", slot::PREFIX)),
        // udev assigns its own address to a link that is created without one.
        attribute(link::ADDRESS, &HOST_MAC),
        attribute(link::GROUP, &group.to_ne_bytes()),
        attribute(link::NAMESPACE, &host.as_fd().as_raw_fd().to_ne_bytes()),
    ];
    link::add_veth(netlink, UPLINK, &host_end)
}

/// The bytes that a guest has sent to other hosts, and those that it has received. `process` is its VMM's `/proc/PID`.
pub fn traffic(process: &std::path::Path) -> io::Result<(u64, u64)> {
    let devices = std::fs::read_to_string(process.join("net/dev"))?;
    let counters = devices.split_once(&format!("{UPLINK}:")).map_or("", |(_, counters)| counters);
    let column = |index| counters.split_whitespace().nth(index).and_then(|count| count.parse().ok());
    column(8).zip(column(0)).ok_or(io::ErrorKind::InvalidData.into())
}
