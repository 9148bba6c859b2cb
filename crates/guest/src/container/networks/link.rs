//! The network namespace of one run of a service, and its interfaces.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;

use aenv_guest_protocol::container::Spec;
use aenv_guest_protocol::link::Interface;
use aenv_guest_protocol::netlink::{Netlink, attribute, link, text};
use aenv_guest_protocol::service::Endpoint;
use rustix::thread::{self, UnshareFlags};
use tokio::net::{TcpSocket, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::bridges::{Address, NETMASK};
use super::{Networks, has_resolver, resolver};
use crate::container::namespaces::set_up_network;
use crate::mount_namespace::on_own_thread;
use crate::network::{disable_ipv6, in_namespace};
use crate::tunnel::LOOPBACKS;

pub(in crate::container) struct Link {
    pub(in crate::container) namespace: File,
    address: Option<Ipv4Addr>,
    _resolver: Option<AbortOnDropHandle<()>>,
}

impl Link {
    pub(super) fn new(
        networks: &Arc<Networks>,
        spec: &Spec,
        endpoints: &[(Endpoint, Address)],
    ) -> io::Result<Self> {
        let outside = Netlink::route()?;
        let way_out =
            endpoints.iter().find(|(endpoint, _)| !endpoint.is_internal).map(|(_, address)| *address);
        on_own_thread(|| {
            // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
            unsafe { thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
            let namespace = File::open("/proc/thread-self/ns/net")?;
            disable_ipv6("default");
            set_up_network()?;
            for (number, (_, address)) in endpoints.iter().enumerate() {
                plug(&outside, &namespace, &format!("eth{number}"), *address)?;
            }
            way_out.iter().try_for_each(|it| Interface::named("lo")?.route_through(it.gateway().ip()))?;
            let resolver =
                has_resolver(spec).then(|| resolver::start(networks.clone(), spec, way_out.is_some()));
            let address = way_out.or(endpoints.first().map(|(_, address)| *address)).map(Address::ip);
            Ok(Self { namespace, address, _resolver: resolver.transpose()? })
        })
    }

    /// As with Docker's published ports, the connection comes from the service's gateway.
    pub(in crate::container) async fn connect(
        &self,
        port: u16,
        tries_loopback: bool,
    ) -> io::Result<TcpStream> {
        let mut outcome = match self.address {
            Some(address) => TcpStream::connect((address, port)).await,
            None => Err(io::ErrorKind::ConnectionRefused.into()),
        };
        for loopback in LOOPBACKS {
            if outcome.is_err() && tries_loopback {
                let socket = on_own_thread(|| {
                    thread::move_into_link_name_space(self.namespace.as_fd(), None)?;
                    if loopback.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
                });
                outcome = socket?.connect(SocketAddr::new(loopback, port)).await;
            }
        }
        outcome
    }
}

/// The name of the end that is on the bridge.
fn veth(Address { network, host }: Address) -> String {
    format!("veth{network}-{host}")
}

/// The calling thread is in `namespace`, and `outside` is a socket of the bridge's.
fn plug(outside: &Netlink, namespace: &File, name: &str, address: Address) -> io::Result<()> {
    let _ = link::delete(outside, &veth(address));
    let inner = [text(link::NAME, name), attribute(link::ADDRESS, &address.mac()), in_namespace(namespace)];
    link::add_veth(outside, &veth(address), &inner)?;
    let bridge = attribute(link::MASTER, &outside.index_of(&address.bridge())?.to_ne_bytes());
    link::change(outside, &veth(address), &[bridge])?;
    link::bring_up(outside, &veth(address))?;
    let interface = Interface::named(name)?;
    interface.set_address(address.ip(), NETMASK)?;
    interface.bring_up()?;
    // Asking for the link makes the kernel note its carrier now. It could otherwise take a second to.
    link::peer_index(outside, &veth(address)).map(drop)
}

/// Other services may keep the namespace alive, and with it the address that the next run needs.
pub(super) fn unplug(address: Address) {
    let _ = Netlink::route().and_then(|netlink| link::delete(&netlink, &veth(address)));
}
