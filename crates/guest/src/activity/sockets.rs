//! What a network namespace's sockets say about its processes: which of them serve, and whether any expects a reply.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use aenv_guest_protocol::link::GATEWAY;

use crate::os::{children, read_text};

/// The sockets of one namespace.
#[derive(Default)]
pub(super) struct Sockets {
    /// The listening sockets, named as the links in `/proc/PID/fd` name them.
    listening: HashSet<PathBuf>,
    /// Whether there is a TCP connection to anything but the guest itself or the host's proxy.
    pub(super) has_remote_peer: bool,
}

impl Sockets {
    pub(super) fn of(process: &Path, services: &[IpAddr]) -> Self {
        let table = |name| read_text(process.join("net").join(name));
        Self::parse(&(table("tcp") + &table("tcp6")), &table("unix"), services)
    }

    fn parse(tcp: &str, unix: &str, services: &[IpAddr]) -> Self {
        const ESTABLISHED: &str = "01";
        const CONNECTING: &str = "02";
        const SENDING_LAST: &str = "04";
        const SENT_ALL: &str = "05";
        const LISTENING: &str = "0A";
        const ACCEPTS: &str = "00010000";
        let mut sockets = Self::default();
        for row in tcp.lines().chain(unix.lines()) {
            match row.split_whitespace().collect::<Vec<_>>()[..] {
                [_, _, _, LISTENING, _, _, _, _, _, inode, ..] | [_, _, _, ACCEPTS, _, _, inode, ..] => {
                    sockets.listening.insert(format!("socket:[{inode}]").into());
                }
                // Inode 0 means that the process has closed the socket, and only the kernel still holds it.
                [_, _, _, SENDING_LAST | SENT_ALL, _, _, _, _, _, "0", ..] => {}
                [_, own, peer, ESTABLISHED | CONNECTING | SENDING_LAST | SENT_ALL, ..] => {
                    let is_local = |ip: IpAddr| {
                        ip.is_loopback()
                            || ip == GATEWAY.address
                            || Some(ip) == address(own)
                            || services.contains(&ip)
                    };
                    sockets.has_remote_peer |= !address(peer).is_some_and(is_local);
                }
                _ => {}
            }
        }
        sockets
    }

    pub(super) fn is_served_by(&self, process: &Path) -> bool {
        children(process.join("fd")).flat_map(fs::read_link).any(|target| self.listening.contains(&target))
    }
}

/// Parses an address from `/proc/net/tcp`, which prints 32-bit words in the CPU's byte order and then the port.
fn address(text: &str) -> Option<IpAddr> {
    let mut bytes = hex::decode(text.split_once(':')?.0).ok()?;
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    match <[u8; 4]>::try_from(bytes) {
        Ok(four) => Some(Ipv4Addr::from(four).into()),
        Err(bytes) => Some(Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_connection_to_another_host_reaches_out() {
        let has_remote_peer = |peer: &str, state: &str| {
            Sockets::parse(
                &format!("0: 0500000A:9C40 {peer}:0050 {state} 0:0 0:0 0 0 0 77 1"),
                "",
                &[[172, 18, 0, 2].into()],
            )
            .has_remote_peer
        };
        let gateway = format!("{:08X}", GATEWAY.address.to_bits().swap_bytes());
        let mapped = |four: &str| format!("0000000000000000FFFF0000{four}");
        assert!(has_remote_peer("010200C0", "01") && has_remote_peer(&mapped("010200C0"), "02"));
        assert!(!has_remote_peer("010200C0", "06"));
        assert!(has_remote_peer("010200C0", "05"), "it has sent all, and waits for the reply");
        assert!(
            !Sockets::parse("0: 0500000A:9C40 010200C0:0050 05 0:0 0:0 0 0 0 0 1", "", &[]).has_remote_peer
        );
        for local in [
            "0100007F",
            "020012AC",
            "0500000A",
            &gateway,
            &mapped(&gateway),
            "00000000000000000000000001000000",
        ] {
            assert!(!has_remote_peer(local, "01"), "{local}");
        }
    }
}
