//! Sends a real connection along a guest's path, through the host and all of its firewalls.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use aenv_guest_protocol::link::{End, Interface};
use aenv_guest_protocol::netlink::{Netlink, attribute, link, text};
use aenv_types::Ranges;
use rustix::net::sockopt::set_socket_linger;

use crate::slot::PREFIX;
use crate::{Namespace, Network, NetworkConfig, other_firewalls};

/// These are set aside for benchmarks, so no real network has them, and guests' rules take them for the internet.
const HOST: End = End { address: Ipv4Addr::new(198, 19, 255, 253), mac: [0x02, 0xAE, 0, 0, 2, 1] };
const PEER: End = End { address: Ipv4Addr::new(198, 19, 255, 254), mac: [0x02, 0xAE, 0, 0, 2, 2] };
const PEER_LINK: &str = "peer";
/// Always the same, so that a probe removes the rules of one that was killed.
const SERVER: u32 = 0;
const TIMEOUT: Duration = Duration::from_secs(2);

/// For a moment, this sets the host up as a server does, with a guest's namespace and a peer in another.
pub fn check_forwarding() -> io::Result<()> {
    let (guest, peer) = (Namespace::create()?, Namespace::create()?);
    let listener = connect_peer(&peer)?;
    let network = Network::open(SERVER, NetworkConfig::default())?;
    let connect = || {
        let stream = TcpStream::connect_timeout(&listener.local_addr()?, TIMEOUT)?;
        // It closes with a reset. A socket that waited for the peer's FIN would keep the namespace for minutes.
        Ok(set_socket_linger(stream, Some(Duration::ZERO))?)
    };
    let reached = network.join(&guest, &Ranges::default()).map(|()| guest.enter(connect));
    network.close()?;
    // The kernel removes a namespace's links late, and until then this one would get the next probe's packets.
    link::delete(&peer.enter(Netlink::route)?, PEER_LINK)?;
    let Err(cause) = reached? else { return Ok(()) };
    Err(io::Error::other(format!(
        "a firewall keeps guests from all hosts ({cause}): add `iifname \"{PREFIX}*\" accept` and \
         `oifname \"{PREFIX}*\" accept` to the forward chain of the table that does, one of {:?}",
        other_firewalls::forwarding_tables()?
    )))
}

/// Like [`check_forwarding`], but only on a host with a firewall that the server cannot open by itself.
pub fn check_unknown_firewalls() -> io::Result<()> {
    let is_known = |table: &String| ["ip filter", "inet firewalld"].contains(&table.as_str());
    if other_firewalls::forwarding_tables()?.iter().all(is_known) { Ok(()) } else { check_forwarding() }
}

fn connect_peer(peer: &Namespace) -> io::Result<TcpListener> {
    let (host, netlink) = (Namespace::current()?, peer.enter(Netlink::route)?);
    // Its name must not pass for that of a guest's link.
    let host_end = [
        text(link::NAME, "doctor%d"),
        attribute(link::ADDRESS, &HOST.mac),
        attribute(link::NAMESPACE, &host.as_fd().as_raw_fd().to_ne_bytes()),
    ];
    link::add_veth(&netlink, PEER_LINK, &host_end)?;
    Interface::numbered(link::peer_index(&netlink, PEER_LINK)?)?.connect(HOST, PEER)?;
    peer.enter(|| {
        Interface::named(PEER_LINK)?.connect(PEER, HOST)?;
        TcpListener::bind((PEER.address, 0))
    })
}
