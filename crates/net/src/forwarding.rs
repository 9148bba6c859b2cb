//! Forwarding for guests, on a host that may not be a router.
//!
//! Linux forwards a packet if the interface on which it arrived has forwarding on, so guests' replies need it on the
//! host's other interfaces too. Where the operator has it off, the server turns it on and **restricts** that interface
//! to forwarding to guests. It never writes `ip_forward`, which would turn on all interfaces at once.
//!
//! A restriction is enforced twice. A rule in the host's ruleset applies however a packet is routed. A routing rule
//! just before the main table still applies after that ruleset has been flushed.
//!
//! The kernel holds all the state, so it outlives a server and is shared by the servers of a host.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::{fs, iter};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::io::unix::AsyncFd;

use crate::slot;
use aenv_guest_protocol::netlink::{CREATE_NEW, DUMP, Netlink, attribute, find, text};

const SETTINGS: &str = "/proc/sys/net/ipv4/conf";
const OFF: &str = "0";
const ON: &str = "1";
/// The kernel takes any number but zero for "on", so this one can mark the interfaces that a server turned on.
/// An operator who sets `ip_forward` later, as Docker does, overwrites it and thereby lifts the restriction.
const RESTRICTED: &str = "2";

const NEW_RULE: u16 = 32;
const DELETE_RULE: u16 = 33;
const GET_RULE: u16 = 34;
/// The length of `fib_rule_hdr`.
const RULE_HEADER: usize = 12;
const DESTINATION: u16 = 1;
const INPUT_NAME: u16 = 3;
const PRIORITY: u16 = 6;
const SUPPRESS_PREFIX: u16 = 14;
const PROTOCOL: u16 = 21;
const LOOK_UP: u8 = 1;
const BLACKHOLE: u8 = 6;
const MAIN_TABLE: u8 = 254;
/// systemd-networkd deletes the rules that it did not make, unless they have this protocol.
const BY_KERNEL: u8 = 2;
/// Just before the main table's rule, which has 32766.
const DISCARD_PRIORITY: u32 = 32_765;

/// The host's interfaces that the operator does not let forward.
pub(crate) struct Restricted {
    /// The index of each, by its name.
    interfaces: BTreeMap<String, u32>,
    /// The interfaces whose forwarding is still off.
    off: Vec<String>,
}

impl Restricted {
    pub(crate) fn find() -> io::Result<Self> {
        const LOOPBACK: u32 = 1;
        let mut found = Self { interfaces: BTreeMap::new(), off: Vec::new() };
        // The setting for "all" is `ip_forward`. On a router there is nothing to turn on.
        if read("all")? != OFF {
            return Ok(found);
        }
        let netlink = Netlink::route()?;
        for name in interfaces()?.into_iter().filter(|name| slot::of_interface(name).is_none()) {
            // The interface may have been removed since it was listed.
            let Ok(setting) = read(&name) else { continue };
            if [OFF, RESTRICTED].contains(&setting.as_str())
                && let Ok(index) = netlink.index_of(&name)
                && index != LOOPBACK
            {
                found.off.extend((setting == OFF).then(|| name.clone()));
                found.interfaces.insert(name, index);
            }
        }
        Ok(found)
    }

    pub(crate) fn indexes(&self) -> impl Iterator<Item = u32> {
        self.interfaces.values().copied()
    }

    /// Lets the interfaces forward to guests. The host's ruleset must restrict them already.
    pub(crate) fn enable(&self) -> io::Result<()> {
        set_routing_rules(&self.interfaces.keys().cloned().collect())?;
        if self.off.is_empty() {
            return Ok(());
        }
        // Whatever turned these off may have turned off the guests' links too.
        let mut links = interfaces()?.into_iter().filter(|name| slot::of_interface(name).is_some());
        links.try_for_each(|link| enable_on(&link))?;
        // The operator may have turned one on in the meantime.
        let mut still_off = self.off.iter().filter(|name| read(name).is_ok_and(|setting| setting == OFF));
        still_off.try_for_each(|name| write(name, RESTRICTED))
    }

    /// Turns their forwarding off again, as the operator had it.
    pub(crate) fn disable(&self) -> io::Result<()> {
        self.interfaces.keys().try_for_each(|name| write(name, OFF))?;
        set_routing_rules(&BTreeSet::new())
    }
}

/// Watches for new interfaces, and for changes to an interface's forwarding setting.
pub(crate) struct Changes(AsyncFd<OwnedFd>);

impl Changes {
    pub(crate) fn watch() -> io::Result<Self> {
        /// `RTNLGRP_IPV4_NETCONF`, as a bit.
        const GROUPS: u32 = 1 << 23;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS))?;
        // SAFETY: an `OwnedFd` stays open and the same until it is dropped.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    /// Waits for a change. Returns at once if there has been one since the last call.
    pub(crate) async fn next(&self) {
        let Ok(mut ready) = self.0.readable().await else { return std::future::pending().await };
        // The messages are dropped unread. ENOBUFS says that the kernel has dropped some already.
        while let Ok(_) | Err(Errno::NOBUFS) = rustix::io::read(&self.0, &mut [0]) {}
        ready.clear_ready();
    }
}

/// Turns forwarding on, unrestricted, for one of the server's own interfaces in the calling thread's namespace.
pub(crate) fn enable_on(interface: &str) -> io::Result<()> {
    write(interface, ON)
}

/// The names of the interfaces in the calling thread's namespace.
pub(crate) fn interfaces() -> io::Result<Vec<String>> {
    let names = fs::read_dir(SETTINGS)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| name != "all" && name != "default").collect())
}

fn read(interface: &str) -> io::Result<String> {
    Ok(fs::read_to_string(Path::new(SETTINGS).join(interface).join("forwarding"))?.trim().into())
}

fn write(interface: &str, setting: &str) -> io::Result<()> {
    match fs::write(Path::new(SETTINGS).join(interface).join("forwarding"), setting) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        written => written,
    }
}

/// Makes exactly the `wanted` interfaces discard the packets that are neither for the host nor for a guest.
fn set_routing_rules(wanted: &BTreeSet<String>) -> io::Result<()> {
    let netlink = Netlink::route()?;
    let rules = netlink.request(GET_RULE, DUMP, &rule_header(0, 0, 0))?;
    let present: BTreeSet<_> = rules.iter().filter_map(|rule| discarded_interface(rule)).collect();
    if wanted.is_empty() && present.is_empty() {
        return Ok(());
    }
    // Another server may be making the same change.
    let change = |kind, flags, rule: Vec<u8>| match netlink.request(kind, flags, &rule) {
        Err(error) if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => Ok(()),
        outcome => outcome.map(drop),
    };
    let mut stale: Vec<_> = present.difference(wanted).map(|name| discard_rule(name)).collect();
    if wanted.is_empty() {
        stale.push(guests_rule());
    } else {
        let missing = wanted.difference(&present).map(|name| discard_rule(name));
        iter::once(guests_rule()).chain(missing).try_for_each(|rule| change(NEW_RULE, CREATE_NEW, rule))?;
    }
    stale.into_iter().try_for_each(|rule| change(DELETE_RULE, 0, rule))
}

/// `to 169.254.192.0/18 lookup main suppress_prefixlength 29`, which finds a slot's route but no default route.
fn guests_rule() -> Vec<u8> {
    [
        rule_header(slot::RANGE.prefix_len(), MAIN_TABLE, LOOK_UP),
        attribute(DESTINATION, &slot::RANGE.network().octets()),
        attribute(SUPPRESS_PREFIX, &29u32.to_ne_bytes()),
        attribute(PRIORITY, &(DISCARD_PRIORITY - 1).to_ne_bytes()),
        attribute(PROTOCOL, &[BY_KERNEL]),
    ]
    .concat()
}

/// `iif INTERFACE blackhole`. Packets for the host itself match the local table first.
fn discard_rule(interface: &str) -> Vec<u8> {
    let priority = attribute(PRIORITY, &DISCARD_PRIORITY.to_ne_bytes());
    let protocol = attribute(PROTOCOL, &[BY_KERNEL]);
    [rule_header(0, 0, BLACKHOLE), text(INPUT_NAME, interface), priority, protocol].concat()
}

/// The interface that `rule` names, if it is a [`discard_rule`].
fn discarded_interface(rule: &[u8]) -> Option<String> {
    let (&[.., action, _, _, _, _], attributes) = rule.split_first_chunk::<RULE_HEADER>()?;
    let is_ours = action == BLACKHOLE
        && find(attributes, &[PRIORITY])? == DISCARD_PRIORITY.to_ne_bytes()
        && find(attributes, &[PROTOCOL])? == [BY_KERNEL];
    let name = find(attributes, &[INPUT_NAME])?.strip_suffix(b"\0")?;
    is_ours.then(|| String::from_utf8_lossy(name).into())
}

fn rule_header(destination_bits: u8, table: u8, action: u8) -> Vec<u8> {
    const IPV4: u8 = 2;
    vec![IPV4, destination_bits, 0, 0, table, 0, 0, action, 0, 0, 0, 0]
}
