//! The guest's network. The task has its own `eth0` and may do anything to it, without cutting the agent off.
//!
//! ```text
//! the host ── eth0 ─┤ the agent's namespace ├─ task ── eth0 ─┤ the task's namespace
//! ```
//!
//! The agent's namespace has the real device and no address. It forwards every packet to or from the task, except those
//! that the host sends to the agent's port. So the host sees one guest with one address.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};

use aenv_guest_protocol::AGENT_PORT;
use aenv_guest_protocol::link::{GATEWAY, GUEST, Interface};
use aenv_guest_protocol::netlink::{CREATE_NEW, Netlink, attribute, link, text};
use rustix::thread::{self, UnshareFlags};
use socket2::{Domain, Socket, Type};

use crate::error::Context;

pub(crate) const DEVICE: &str = "eth0";
const TO_TASK: &str = "task";
const MAIN_TABLE: u8 = 254;
const AGENT_TABLE: u8 = 100;
const NEW_ROUTE: u16 = 24;

/// Returns the agent's listening socket, which is all that keeps its namespace alive.
pub(crate) fn configure() -> io::Result<TcpListener> {
    let task = File::open("/proc/self/ns/net")?;
    let task_netlink = Netlink::route()?;
    // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
    disable_ipv6("default");
    let agent = File::open("/proc/self/ns/net")?;
    link::change(&task_netlink, DEVICE, &[in_namespace(&agent)]).context("move the network device")?;
    let netlink = Netlink::route()?;
    link::add_veth(&netlink, TO_TASK, &[text(link::NAME, DEVICE), in_namespace(&task)])
        .context("add a veth pair (the kernel needs CONFIG_VETH)")?;
    forward(&netlink)?;
    let listener = listen(&netlink).context("listen (the kernel needs CONFIG_IP_MULTIPLE_TABLES)")?;

    thread::move_into_link_name_space(task.as_fd(), None)?;
    disable_ipv6(DEVICE);
    Interface::named("lo")?.bring_up()?;
    let device = Interface::named(DEVICE)?;
    device.connect(GUEST, GATEWAY)?;
    device.route_through(GATEWAY.address)?;
    // The replies to a connection from this port to the gateway would go to the agent.
    fs::write("/proc/sys/net/ipv4/ip_local_reserved_ports", AGENT_PORT.to_string())?;
    Ok(listener)
}

pub(crate) fn in_namespace(namespace: &File) -> Vec<u8> {
    attribute(link::NAMESPACE, &namespace.as_raw_fd().to_ne_bytes())
}

pub(crate) fn disable_ipv6(interface: &str) {
    // A kernel without IPv6 lacks this file.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{interface}/disable_ipv6"), "1");
}

fn forward(netlink: &Netlink) -> io::Result<()> {
    Interface::named("lo")?.bring_up()?;
    for (name, own, peer) in [(DEVICE, GUEST, GATEWAY), (TO_TASK, GATEWAY, GUEST)] {
        Interface::named(name)?.pair(own, peer)?;
        add_route(netlink, MAIN_TABLE, peer.address, name)?;
    }
    Interface::named(DEVICE)?.route_through(GATEWAY.address)?;
    // A task that takes its link down loses its entry for the gateway, and then has to ask for it.
    fs::write(format!("/proc/sys/net/ipv4/conf/{TO_TASK}/proxy_arp"), "1")?;
    fs::write(format!("/proc/sys/net/ipv4/neigh/{TO_TASK}/proxy_delay"), "0")?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")
}

/// Only what the gateway sends through the real device reaches this socket. That matters, because the agent runs
/// commands as anyone and checks no token.
fn listen(netlink: &Netlink) -> io::Result<TcpListener> {
    const SOURCE: u16 = 2;
    const IP_PROTOCOL: u16 = 22;
    const PORT_RANGE: u16 = 24;
    const TCP: u8 = 6;

    add_route(netlink, AGENT_TABLE, GUEST.address, "lo")?;
    let conditions = [
        attribute(SOURCE, &GATEWAY.address.octets()),
        attribute(IP_PROTOCOL, &[TCP]),
        attribute(PORT_RANGE, &[AGENT_PORT.to_ne_bytes(); 2].concat()),
    ];
    add_rule(netlink, DEVICE, AGENT_TABLE, 32, &conditions)?;

    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    // The address is the task's, so the socket needs leave to use it.
    socket.set_ip_transparent_v4(true)?;
    socket.bind(&SocketAddr::from((GUEST.address, AGENT_PORT)).into())?;
    socket.listen(1024)?;
    Ok(socket.into())
}

/// Has the packets that come from `interface` and meet `conditions` routed by `table`.
pub(crate) fn add_rule(
    netlink: &Netlink,
    interface: &str,
    table: u8,
    source_bits: u8,
    conditions: &[Vec<u8>],
) -> io::Result<()> {
    const NEW_RULE: u16 = 32;
    const LOOK_UP: u8 = 1;
    const INPUT_NAME: u16 = 3;
    // A `fib_rule_hdr` for IPv4.
    let header = vec![2, 0, source_bits, 0, table, 0, 0, LOOK_UP, 0, 0, 0, 0];
    netlink
        .request(NEW_RULE, CREATE_NEW, &[header, text(INPUT_NAME, interface), conditions.concat()].concat())
        .map(drop)
}

/// Routes one address to an interface. With `lo`, its packets are delivered here.
fn add_route(netlink: &Netlink, table: u8, address: Ipv4Addr, interface: &str) -> io::Result<()> {
    const DESTINATION: u16 = 1;
    const OUTPUT_INDEX: u16 = 4;
    let (scope, kind) = match interface {
        "lo" => (libc::RT_SCOPE_HOST, libc::RTN_LOCAL),
        _ => (libc::RT_SCOPE_LINK, libc::RTN_UNICAST),
    };
    let route = [
        route_header(32, table, scope, kind),
        attribute(DESTINATION, &address.octets()),
        attribute(OUTPUT_INDEX, &netlink.index_of(interface)?.to_ne_bytes()),
    ];
    netlink.request(NEW_ROUTE, CREATE_NEW, &route.concat()).map(drop)
}

/// Has `table` send everything to the host.
pub(crate) fn add_default_route(netlink: &Netlink, table: u8) -> io::Result<()> {
    const VIA: u16 = 5;
    let header = route_header(0, table, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST);
    netlink
        .request(NEW_ROUTE, CREATE_NEW, &[header, attribute(VIA, &GATEWAY.address.octets())].concat())
        .map(drop)
}

/// An `rtmsg` for IPv4.
fn route_header(destination_bits: u8, table: u8, scope: u8, kind: u8) -> Vec<u8> {
    vec![2, destination_bits, 0, 0, table, libc::RTPROT_BOOT, scope, kind, 0, 0, 0, 0]
}
