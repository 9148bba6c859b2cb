//! The connections that the kernel tracks in the calling thread's namespace.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4};

use aenv_guest_protocol::link::{GATEWAY, GUEST};
use socket2::{Domain, Socket, Type};

use crate::namespace::Namespace;
use aenv_guest_protocol::netlink::{DUMP, NETFILTER_IPV4, Netlink, attribute, find, nested};

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const GET_STATISTICS: u16 = 0x105;

const ORIGINAL: u16 = 1;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const FILTER_ORIGINAL: u16 = 1;
const FILTER_BY_SOURCE: u32 = 1;

// Paths to the attributes within a tuple.
const SOURCE: [u16; 2] = [1, 1];
const DESTINATION: [u16; 2] = [1, 2];
const PROTOCOL: [u16; 2] = [2, 1];
const SOURCE_PORT: [u16; 2] = [2, 2];
const DESTINATION_PORT: [u16; 2] = [2, 3];

/// The most connections that the kernel's table can hold.
pub(crate) fn table_size() -> io::Result<u32> {
    const SETTING: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
    const USUAL: u32 = 262_144;
    let text = fs::read_to_string(SETTING).or_else(|_| {
        // The setting exists only once the conntrack module is loaded. Any request makes the kernel load it.
        Netlink::netfilter()?.request(GET_STATISTICS, 0, &NETFILTER_IPV4)?;
        fs::read_to_string(SETTING)
    })?;
    // Zero means that there is no limit.
    Ok(text.trim().parse().ok().filter(|size| *size > 0).unwrap_or(USUAL))
}

/// Deletes the entries from `source`, or from any address, for which `matches(source, destination)` is true. A protocol
/// without ports has port 0. Returns both ends of each TCP connection among them.
pub(crate) fn delete(
    source: Option<Ipv4Addr>,
    matches: impl Fn(Ipv4Addr, SocketAddrV4) -> bool,
) -> io::Result<Vec<(SocketAddrV4, SocketAddrV4)>> {
    let netlink = Netlink::netfilter()?;
    let mut request = NETFILTER_IPV4.to_vec();
    if let Some(source) = source {
        request.extend(nested(ORIGINAL, &[nested(SOURCE[0], &[attribute(SOURCE[1], &source.octets())])]));
        request.extend(nested(FILTER, &[attribute(FILTER_ORIGINAL, &FILTER_BY_SOURCE.to_ne_bytes())]));
    }
    let mut streams = Vec::new();
    for entry in netlink.request(GET, DUMP, &request)? {
        let attributes = entry.get(NETFILTER_IPV4.len()..).unwrap_or_default();
        let Some(tuple) = find(attributes, &[ORIGINAL]) else { continue };
        let address = |path: [u16; 2]| Some(Ipv4Addr::from(*find(tuple, &path)?.first_chunk::<4>()?));
        let end = |host, port: [u16; 2]| {
            Some(SocketAddrV4::new(address(host)?, u16::from_be_bytes(*find(tuple, &port)?.first_chunk()?)))
        };
        let Some((from, to)) = address(SOURCE).zip(address(DESTINATION)) else { continue };
        let to = end(DESTINATION, DESTINATION_PORT).unwrap_or(SocketAddrV4::new(to, 0));
        // Older kernels ignore the filter.
        if source.is_some_and(|source| source != from) || !matches(from, to) {
            continue;
        }
        let zone = find(attributes, &[ZONE]).map(|zone| attribute(ZONE, zone)).unwrap_or_default();
        let key = [NETFILTER_IPV4.to_vec(), nested(ORIGINAL, &[tuple.to_vec()]), zone].concat();
        match netlink.request(DELETE, 0, &key) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        if find(tuple, &PROTOCOL) == Some(&[6]) {
            streams.extend(end(SOURCE, SOURCE_PORT).zip(end(DESTINATION, DESTINATION_PORT)));
        }
    }
    Ok(streams)
}

/// Forgets the guest's connections, as a restore into a new namespace does. Its next write to each gets a reset.
pub fn forget_connections(namespace: &Namespace) -> io::Result<()> {
    namespace.enter(|| delete(Some(GUEST.address), |_, _| true)).map(drop)
}

/// Resets the guest's connections to forbidden addresses, so that even a process that is blocked in a read notices.
///
/// Only the guest knows a connection's sequence numbers. A SYN in its peer's name makes it send an ACK that holds
/// them (RFC 5961, section 4), and the firewall answers that with a reset.
pub fn reset_connections(
    namespace: &Namespace,
    is_forbidden: impl Fn(SocketAddrV4) -> bool,
) -> io::Result<()> {
    let is_forbidden = |_, peer: SocketAddrV4| *peer.ip() != GATEWAY.address && is_forbidden(peer);
    for (guest, peer) in namespace.enter(|| delete(Some(GUEST.address), is_forbidden))? {
        let socket = namespace.enter(|| Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None))?;
        // This lets the socket send from an address that is not this namespace's.
        socket.set_ip_transparent_v4(true)?;
        // The firewall blocks the connection already, so a failure does no harm. Only the SYN needs to be sent.
        let _ = socket.bind(&peer.into()).and_then(|()| socket.connect(&guest.into()));
    }
    Ok(())
}
