//! The connections that the kernel tracks in the calling thread's namespace.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4};

use aenv_guest_protocol::link::GUEST;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::netlink::{DUMP, NETFILTER_IPV4, Netlink, attribute, find, nested};

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const GET_STATISTICS: u16 = 0x105;

const ORIGINAL: u16 = 1;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const FILTER_ORIGINAL: u16 = 1;
const FILTER_BY_SOURCE: u32 = 1;

// Within a tuple.
const SOURCE: [u16; 2] = [1, 1];
const DESTINATION: [u16; 2] = [1, 2];
const PROTOCOL: [u16; 2] = [2, 1];
const SOURCE_PORT: [u16; 2] = [2, 2];
const DESTINATION_PORT: [u16; 2] = [2, 3];

/// How many connections the table holds.
pub(crate) fn table_size() -> io::Result<u32> {
    const SETTING: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
    const USUAL: u32 = 262_144;
    let text = fs::read_to_string(SETTING).or_else(|_| {
        // The setting belongs to a module, which any request makes the kernel load.
        Netlink::open(Some(rustix::net::netlink::NETFILTER))?.ask(GET_STATISTICS, 0, &NETFILTER_IPV4)?;
        fs::read_to_string(SETTING)
    })?;
    // Zero is no limit.
    Ok(text.trim().parse().ok().filter(|size| *size > 0).unwrap_or(USUAL))
}

/// Of the connections from `source`, or from anywhere, forgets those whose source and destination are `doomed`.
/// Returns the two ends of those that were TCP.
pub(crate) fn forget(
    source: Option<Ipv4Addr>,
    doomed: impl Fn(Ipv4Addr, Ipv4Addr) -> bool,
) -> io::Result<Vec<(SocketAddrV4, SocketAddrV4)>> {
    let netlink = Netlink::open(Some(rustix::net::netlink::NETFILTER))?;
    let mut request = NETFILTER_IPV4.to_vec();
    if let Some(source) = source {
        request.extend(nested(ORIGINAL, &[nested(SOURCE[0], &[attribute(SOURCE[1], &source.octets())])]));
        request.extend(nested(FILTER, &[attribute(FILTER_ORIGINAL, &FILTER_BY_SOURCE.to_ne_bytes())]));
    }
    let mut streams = Vec::new();
    for entry in netlink.ask(GET, DUMP, &request)? {
        let attributes = entry.get(NETFILTER_IPV4.len()..).unwrap_or_default();
        let Some(tuple) = find(attributes, &[ORIGINAL]) else { continue };
        let address = |path: [u16; 2]| Some(Ipv4Addr::from(*find(tuple, &path)?.first_chunk::<4>()?));
        let end = |host, port: [u16; 2]| {
            Some(SocketAddrV4::new(address(host)?, u16::from_be_bytes(*find(tuple, &port)?.first_chunk()?)))
        };
        let Some((from, to)) = address(SOURCE).zip(address(DESTINATION)) else { continue };
        // Older kernels ignore the filter.
        if source.is_some_and(|source| source != from) || !doomed(from, to) {
            continue;
        }
        let zone = find(attributes, &[ZONE]).map(|zone| attribute(ZONE, zone)).unwrap_or_default();
        match netlink.ask(
            DELETE,
            0,
            &[NETFILTER_IPV4.to_vec(), nested(ORIGINAL, &[tuple.to_vec()]), zone].concat(),
        ) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        if find(tuple, &PROTOCOL) == Some(&[6]) {
            streams.extend(end(SOURCE, SOURCE_PORT).zip(end(DESTINATION, DESTINATION_PORT)));
        }
    }
    Ok(streams)
}

/// Ends the guest's connections to `doomed` addresses, so that even a process that only waits to read finds out.
///
/// Only the guest knows a connection's sequence numbers. A SYN in its peer's name makes it send an ACK that holds
/// them (RFC 5961, section 4), and the firewall answers that with a reset.
pub(crate) fn cut(doomed: impl Fn(Ipv4Addr) -> bool) -> io::Result<()> {
    for (guest, peer) in forget(Some(GUEST.address), |_, peer| doomed(peer))? {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;

        set_transparent(&socket)?;
        // The connection is cut already: this is a courtesy, and the call only starts it.
        let _ = rustix::net::bind(&socket, &peer).and_then(|()| rustix::net::connect(&socket, &guest));
    }
    Ok(())
}

/// Lets the socket send from an address that is not this namespace's.
fn set_transparent(socket: &impl std::os::fd::AsRawFd) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the option is an `int`, of four bytes, which outlives the call.
    match unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, libc::IP_TRANSPARENT, (&raw const on).cast(), 4)
    } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
