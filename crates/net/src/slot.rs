//! A slot is a guest's number on the host. It determines the name and the addresses of the guest's veth pair.
//!
//! The kernel picks the number when it names the host's end of the pair. So several servers can share a host without
//! coordinating, and a slot becomes free whenever its namespace is destroyed.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

/// The host's end of a pair is named with this prefix and the slot's number.
pub(crate) const PREFIX: &str = "aenv";
/// Link-local addresses clash with no routed network, and this quarter of them has no well-known service.
pub(crate) const RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 192, 0), 18);
pub(crate) const COUNT: u32 = 4096;

pub(crate) fn of_interface(name: &str) -> Option<u32> {
    name.strip_prefix(PREFIX)?.parse().ok()
}

pub(crate) fn of_address(address: Ipv4Addr) -> Option<u32> {
    RANGE.contains(&address).then(|| (address.to_bits() - RANGE.network().to_bits()) / 4)
}

/// The address at `offset` in the slot's /30 network.
pub(crate) fn address(slot: u32, offset: u32) -> Ipv4Addr {
    (RANGE.network().to_bits() + 4 * slot + offset).into()
}
