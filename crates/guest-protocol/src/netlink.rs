//! A minimal netlink client, for links, routes, nftables, and tracked connections.

use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, socket_with};

pub const CREATE_NEW: u16 = 0x600;
pub const DUMP: u16 = 0x300;
/// The `nfgenmsg` that starts a request to netfilter.
pub const NETFILTER_IPV4: [u8; 4] = [2, 0, 0, 0];
const REQUEST: u16 = 0x1;
const ACKNOWLEDGE: u16 = 0x4;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const NESTED: u16 = 0x8000;
const HEADER: usize = 16;

/// A socket in the calling thread's namespace.
pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn route() -> io::Result<Self> {
        Self::open(None)
    }

    pub fn netfilter() -> io::Result<Self> {
        Self::open(Some(rustix::net::netlink::NETFILTER))
    }

    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    pub fn index_of(&self, interface: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, interface)?)
    }

    /// Sends one message, and returns the payloads of the replies.
    pub fn request(&self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(&message(kind, flags | ACKNOWLEDGE, payload))
    }

    /// Makes several changes to nftables at once. Each is a message's type and its attributes.
    pub fn create_in_nftables(&self, changes: &[(u16, Vec<u8>)]) -> io::Result<()> {
        const NFTABLES: u8 = 10;
        let [mut batch, end] = [0x10, 0x11].map(|kind| message(kind, 0, &[0, 0, 0, NFTABLES]));
        for (number, (kind, attributes)) in (1..).zip(changes) {
            // Every failure is reported, so only the last change needs an acknowledgement.
            let flags = CREATE_NEW | if number == changes.len() { ACKNOWLEDGE } else { 0 };
            batch.extend(message(
                u16::from(NFTABLES) << 8 | kind,
                flags,
                &[&NETFILTER_IPV4[..], attributes].concat(),
            ));
        }
        self.exchange(&[batch, end].concat()).map(drop)
    }

    fn exchange(&self, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        rustix::net::send(&self.0, request, SendFlags::empty())?;
        let mut replies = Vec::new();
        loop {
            let mut datagram = Vec::with_capacity(32 << 10);
            rustix::net::recv(&self.0, spare_capacity(&mut datagram), RecvFlags::empty())?;
            let mut rest = &datagram[..];
            while let Some(&[a, b, c, d, e, f, ..]) = rest.first_chunk::<HEADER>() {
                let length = u32::from_ne_bytes([a, b, c, d]) as usize;
                let payload = rest.get(HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
                if matches!(u16::from_ne_bytes([e, f]), ERROR | DONE) {
                    return match payload.first_chunk().map(|code| i32::from_ne_bytes(*code)) {
                        None | Some(0) => Ok(replies),
                        Some(code) => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                replies.push(payload.to_vec());
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn message(kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(HEADER + payload.len()).expect("messages are small").to_ne_bytes();
    [&length[..], &kind.to_ne_bytes(), &(flags | REQUEST).to_ne_bytes(), &[0; 8], payload].concat()
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("attributes are small");
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, format!("{value}\0").as_bytes())
}

pub fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &parts.concat())
}

/// Finds an attribute's value. `path` has its type, after the types of the attributes that it is nested in.
pub fn find<'a>(attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    let Some((wanted, deeper)) = path.split_first() else { return Some(attributes) };
    find(each(attributes).find(|(kind, _)| kind == wanted)?.1, deeper)
}

/// Gives the type and the value of each attribute.
pub fn each(mut attributes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        attributes = attributes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & !NESTED, value))
    })
}

/// Requests about network interfaces.
pub mod link {
    use std::io;

    use super::{CREATE_NEW, Netlink, attribute, find, nested, text};

    pub const ADDRESS: u16 = 1;
    pub const NAME: u16 = 3;
    pub const MASTER: u16 = 10;
    pub const GROUP: u16 = 27;
    pub const NAMESPACE: u16 = 28;
    const NEW_LINK: u16 = 16;
    const DELETE_LINK: u16 = 17;
    const GET_LINK: u16 = 18;
    /// An empty `ifinfomsg`.
    const ANY_LINK: [u8; 16] = [0; 16];
    const PEER_INDEX: u16 = 5;
    const INFO: u16 = 18;
    const INFO_KIND: u16 = 1;
    const INFO_DATA: u16 = 2;
    const VETH_PEER: u16 = 1;

    /// Adds a veth pair whose other end has the attributes `peer`.
    pub fn add_veth(netlink: &Netlink, name: &str, peer: &[Vec<u8>]) -> io::Result<()> {
        let peer = attribute(VETH_PEER, &[&ANY_LINK[..], &peer.concat()].concat());
        let info = nested(INFO, &[attribute(INFO_KIND, b"veth"), nested(INFO_DATA, &[peer])]);
        netlink.request(NEW_LINK, CREATE_NEW, &[named(name), info].concat()).map(drop)
    }

    pub fn add_bridge(netlink: &Netlink, name: &str, mac: [u8; 6]) -> io::Result<()> {
        let attributes =
            [named(name), attribute(ADDRESS, &mac), nested(INFO, &[attribute(INFO_KIND, b"bridge")])];
        netlink.request(NEW_LINK, CREATE_NEW, &attributes.concat()).map(drop)
    }

    pub fn bring_up(netlink: &Netlink, name: &str) -> io::Result<()> {
        // An `ifinfomsg` ends with the flags, and with which of them change.
        let header = [0u32, 0, 1, 1].map(u32::to_ne_bytes).concat();
        netlink.request(NEW_LINK, 0, &[header, text(NAME, name)].concat()).map(drop)
    }

    pub fn delete(netlink: &Netlink, name: &str) -> io::Result<()> {
        netlink.request(DELETE_LINK, 0, &named(name)).map(drop)
    }

    pub fn change(netlink: &Netlink, name: &str, attributes: &[Vec<u8>]) -> io::Result<()> {
        netlink.request(NEW_LINK, 0, &[named(name), attributes.concat()].concat()).map(drop)
    }

    /// The index of a veth's other end, in that end's namespace.
    pub fn peer_index(netlink: &Netlink, name: &str) -> io::Result<u32> {
        let links = netlink.request(GET_LINK, 0, &named(name))?;
        let index =
            links.first().and_then(|link| find(link.get(ANY_LINK.len()..)?, &[PEER_INDEX])?.first_chunk());
        Ok(u32::from_ne_bytes(*index.ok_or(io::ErrorKind::InvalidData)?))
    }

    pub fn has_carrier(netlink: &Netlink, name: &str) -> io::Result<bool> {
        const CARRIER: u16 = 33;
        let links = netlink.request(GET_LINK, 0, &named(name))?;
        Ok(links.first().and_then(|link| find(link.get(ANY_LINK.len()..)?, &[CARRIER])) == Some(&[1]))
    }

    fn named(name: &str) -> Vec<u8> {
        [ANY_LINK.to_vec(), text(NAME, name)].concat()
    }
}
